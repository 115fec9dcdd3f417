// The platform of a Cortex-M without an operating system. A debugger or simulator serves its streams by semihosting.
#include "platform.h"

extern "C" {
extern char tw_stack_top[], tw_data_start[], tw_data_end[], tw_data_image[], tw_bss_start[], tw_bss_end[];
void _start();
}

namespace {

enum Request { request_open = 0x01, request_write = 0x05, request_read = 0x06, request_exit = 0x20 };
constexpr int fault_status = 255;

struct SysTick {
  uint32_t control, reload, value;
};
volatile SysTick& systick() { return *reinterpret_cast<volatile SysTick*>(0xe000e010); }
constexpr uint32_t systick_period = 1 << 24;

uintptr_t handles[3];
volatile uint32_t periods;
uint32_t instructions_per_tick;  // with 8 fraction bits

uintptr_t semihost(Request request, uintptr_t a, uintptr_t b, uintptr_t c = 0) {
  const uintptr_t arguments[] = {a, b, c};
  register uintptr_t result __asm__("r0") = request;
  register const uintptr_t* block __asm__("r1") = arguments;
  __asm__ volatile("bkpt #0xab" : "+r"(result) : "r"(block) : "memory");
  return result;
}

size_t transfer(Request request, tw_platform::Stream stream, const void* data, size_t bytes) {
  const size_t left = semihost(request, handles[stream], reinterpret_cast<uintptr_t>(data), bytes);
  return left < bytes ? bytes - left : 0;
}

void stop(int status) {
  constexpr uintptr_t application_exit = 0x20026;
  for (;;) semihost(request_exit, application_exit, status);
}

void on_fault() { stop(fault_status); }
void on_systick() { periods = periods + 1; }

uint64_t ticks() {
  for (;;) {
    const uint32_t whole = periods, value = systick().value;
    if (whole == periods) return uint64_t{whole} * systick_period + (-value & (systick_period - 1));
  }
}

// With `-icount`, QEMU's clock advances by the same amount for each instruction. A loop of known length finds it.
void start_counter() {
  constexpr uint32_t instructions = 1 << 20;
  systick().reload = systick_period - 1;
  systick().value = 0;
  systick().control = 7;
  uint32_t trips = instructions / 2;
  const uint64_t before = ticks();
  __asm__ volatile(".syntax unified\n1: subs %0, #1\n bne 1b" : "+l"(trips) : : "cc");
  const uint32_t taken = static_cast<uint32_t>(ticks() - before);
  instructions_per_tick = taken ? (instructions * 256 + taken / 2) / taken : 0;
}

// Not inlined, so that no floating-point register is touched before the unit is on.
__attribute__((noinline)) void start_program() {
  __builtin_memcpy(tw_data_start, tw_data_image, tw_data_end - tw_data_start);
  __builtin_memset(tw_bss_start, 0, tw_bss_end - tw_bss_start);
  // The console opens as the input, the output or the log according to its mode.
  for (int stream = 0; stream < 3; ++stream) {
    handles[stream] = semihost(request_open, reinterpret_cast<uintptr_t>(":tt"), 4 * stream + 1, 3);
  }
  start_counter();
  stop(tw_platform::run());
}

struct Vectors {
  const void* stack;
  void (*handlers[15])();
};

__attribute__((section(".vectors"), used)) const Vectors vectors = {
    tw_stack_top,
    {_start, on_fault, on_fault, on_fault, on_fault, on_fault, on_fault, nullptr, nullptr, nullptr, on_fault, on_fault,
     nullptr, on_fault, on_systick}};

}  // namespace

namespace tw_platform {

size_t read(void* data, size_t bytes) { return transfer(request_read, input, data, bytes); }

size_t write(Stream stream, const void* data, size_t bytes) { return transfer(request_write, stream, data, bytes); }

uint32_t counter() { return static_cast<uint32_t>(ticks() * instructions_per_tick >> 8); }

}  // namespace tw_platform

void _start() {
#if defined(__ARM_FP) || defined(__ARM_FEATURE_MVE)
  *reinterpret_cast<volatile uint32_t*>(0xe000ed88) = 0xf << 20;  // full access to the floating-point and vector unit
  __asm__ volatile("dsb\n isb" : : : "memory");
#endif
  start_program();
}
