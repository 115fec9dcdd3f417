// The platform of a static Linux program without a C library: three system calls.
#include "platform.h"

namespace {

enum Call { call_read = 63, call_write = 64, call_exit = 94 };

#if defined(__hexagon__)
#define NUMBER "r6"
#define ARGUMENT(n) "r" #n
#define TRAP "trap0(#1)"
#elif defined(__aarch64__)
#define NUMBER "x8"
#define ARGUMENT(n) "x" #n
#define TRAP "svc #0"
#elif defined(__riscv)
#define NUMBER "a7"
#define ARGUMENT(n) "a" #n
#define TRAP "ecall"
#else
#error "There is no runtime for this architecture: name a compiler that has a C library in the target file."
#endif

size_t system_call(Call call, long a, const void* b, size_t c) {
  register long number __asm__(NUMBER) = call;
  register long first __asm__(ARGUMENT(0)) = a;
  register const void* second __asm__(ARGUMENT(1)) = b;
  register size_t third __asm__(ARGUMENT(2)) = c;
  __asm__ volatile(TRAP : "+r"(first) : "r"(number), "r"(second), "r"(third) : "memory");
  return first > 0 ? first : 0;
}

}  // namespace

namespace tw_platform {

size_t read(void* data, size_t bytes) { return system_call(call_read, input, data, bytes); }

size_t write(Stream stream, const void* data, size_t bytes) { return system_call(call_write, stream, data, bytes); }

uint32_t counter() {
#if defined(__hexagon__)
  // QEMU counts packets in control register 20, which is reserved on a chip and so has no name in the assembler.
  register uint32_t packets __asm__("r0");
  __asm__ volatile(".word 0x6a14c000" : "=r"(packets) : : "memory");
  return packets;
#else
  return 0;
#endif
}

}  // namespace tw_platform

extern "C" void _start() { system_call(call_exit, tw_platform::run(), nullptr, 0); }
