# Builds the same program from the installed tree alone. It needs neither Python nor Tilewright.
cmake_minimum_required(VERSION 3.16)
project(user LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(reader REQUIRED)
add_executable(user ../read_digit.cpp)
target_link_libraries(user PRIVATE reader::shrink reader::digits)
