// What the runner needs from the machine under it.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace tw_platform {

enum Stream { input, output, log };

// Both move at most `bytes` bytes and return how many they did. Zero is the end of the input, or a failure.
size_t read(void* data, size_t bytes);
size_t write(Stream stream, const void* data, size_t bytes);

// The packets or instructions executed so far, modulo 2^32. Always zero where nothing counts them.
// WebAssembly runs at its real speed, so there it is the time, in steps of 10 ns.
uint32_t counter();

int run();  // the program

}  // namespace tw_platform
