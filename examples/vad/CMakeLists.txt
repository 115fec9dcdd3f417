cmake_minimum_required(VERSION 3.16)
project(speech CXX)

set(MODEL "${CMAKE_BINARY_DIR}/silero" CACHE PATH "What `tilewright compile` wrote")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_subdirectory("${MODEL}" compiled EXCLUDE_FROM_ALL)
add_executable(speech speech.cpp)
target_compile_features(speech PRIVATE cxx_std_17)
target_link_libraries(speech PRIVATE silero)
