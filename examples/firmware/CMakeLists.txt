cmake_minimum_required(VERSION 3.16)
project(firmware CXX)

set(MODEL "${CMAKE_BINARY_DIR}/kws" CACHE PATH "What `tilewright compile` wrote")
set(CLIP "" CACHE FILEPATH "A WAV file with one channel of 16-bit samples at 16 kHz")
if(NOT EXISTS "${CLIP}")
  message(FATAL_ERROR "Name the clip to classify with -DCLIP=FILE.wav.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(KWS_WEIGHTS_SECTION .weights)  # board.ld places it
add_subdirectory("${MODEL}" compiled)

# The clip is linked into the flash. On a board, a microphone would fill a buffer instead.
configure_file("${CLIP}" clip.wav COPYONLY)
set_source_files_properties(main.cpp PROPERTIES OBJECT_DEPENDS "${CMAKE_CURRENT_BINARY_DIR}/clip.wav")

add_executable(firmware main.cpp board.cpp)
set_target_properties(firmware PROPERTIES SUFFIX .elf LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/board.ld")
target_compile_features(firmware PRIVATE cxx_std_17)
target_compile_options(firmware PRIVATE -Wall -Wextra -fno-exceptions -fno-rtti)
target_link_options(firmware PRIVATE -T "${CMAKE_CURRENT_SOURCE_DIR}/board.ld" -nostdlib -Wl,--print-memory-usage)
target_link_libraries(firmware PRIVATE kws m c_nano gcc)
