cmake_minimum_required(VERSION 3.18)
project(chat CXX)

set(MODEL "${CMAKE_BINARY_DIR}" CACHE PATH "What export.py wrote, with the compiled model in decoder/")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_subdirectory("${MODEL}/decoder" compiled EXCLUDE_FROM_ALL)

# Only its tokenizer is used.
find_path(LLAMA_HEADERS llama.h REQUIRED)
find_library(LLAMA_LIBRARY llama REQUIRED)

add_executable(chat chat.cpp)
target_compile_features(chat PRIVATE cxx_std_17)
target_compile_definitions(chat PRIVATE "MODEL_FOLDER=\"${MODEL}\"")
target_include_directories(chat PRIVATE "${MODEL}" "${LLAMA_HEADERS}")
target_link_libraries(chat PRIVATE decoder "${LLAMA_LIBRARY}")
