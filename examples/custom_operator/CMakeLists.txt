cmake_minimum_required(VERSION 3.16)
project(dial CXX)

add_subdirectory(keypad)  # what `tilewright compile keypad.onnx -o keypad` wrote
add_executable(dial main.cpp)
target_link_libraries(dial PRIVATE keypad)
