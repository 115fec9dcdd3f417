// Starts a bare Cortex-M, and counts its cycles. A vendor's SDK has its own startup code, which also sets the clocks.
#include "board.h"

#include <string.h>

extern "C" {
extern char stack_top[], data_start[], data_end[], data_image[], bss_start[], bss_end[];
void on_reset();
}

namespace {

volatile uint32_t& at(uintptr_t address) { return *reinterpret_cast<volatile uint32_t*>(address); }

// These registers are at the same addresses on every Cortex-M.
constexpr uintptr_t CPACR = 0xe000ed88, DEMCR = 0xe000edfc;
constexpr uintptr_t DWT_CTRL = 0xe0001000, DWT_CYCCNT = 0xe0001004, DWT_LAR = 0xe0001fb0;
constexpr uintptr_t SYST_CSR = 0xe000e010, SYST_RVR = 0xe000e014, SYST_CVR = 0xe000e018;
constexpr uint32_t systick_period = 1 << 24;

bool has_cycle_counter;
volatile uint32_t systick_periods;

void start_counting() {
#if defined(__thumb2__)
  at(DEMCR) = at(DEMCR) | 1 << 24;  // turns the trace unit on
  at(DWT_LAR) = 0xc5acce55;         // unlocks it, which a Cortex-M7 needs
  at(DWT_CTRL) = at(DWT_CTRL) | 1;  // starts its counter of cycles
  has_cycle_counter = at(DWT_CYCCNT) != at(DWT_CYCCNT);
#endif
  // A Cortex-M0+ has no such counter, and nor has QEMU. SysTick then counts the processor's clock downward.
  if (!has_cycle_counter) {
    at(SYST_RVR) = systick_period - 1;
    at(SYST_CVR) = 0;
    at(SYST_CSR) = 7;
  }
}

void semihost(uintptr_t request, const void* argument) {
  register uintptr_t r0 __asm__("r0") = request;
  register const void* r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt #0xab" : "+r"(r0) : "r"(r1) : "memory");
}

[[noreturn]] void stop(uintptr_t status) {
  const uintptr_t arguments[] = {0x20026, status};  // The application has ended.
  for (;;) semihost(0x20, arguments);
}

void on_fault() { stop(255); }
void on_systick() { systick_periods = systick_periods + 1; }

__attribute__((section(".vectors"), used)) const struct {
  const void* stack;
  void (*handlers[15])();
} vectors = {stack_top,
             {on_reset, on_fault, on_fault, on_fault, on_fault, on_fault, on_fault, nullptr, nullptr, nullptr, on_fault,
              on_fault, nullptr, on_fault, on_systick}};

}  // namespace

uint32_t cycles() {
  if (has_cycle_counter) return at(DWT_CYCCNT);
  for (;;) {
    const uint32_t periods = systick_periods, left = at(SYST_CVR);
    if (periods == systick_periods) return periods * systick_period + (-left & (systick_period - 1));
  }
}

void print(const char* text) { semihost(0x04, text); }

void print(int32_t number) {
  char text[12] = {}, *first = text + 11;
  uint32_t rest = number < 0 ? 0u - number : number;
  do *--first = '0' + rest % 10;
  while (rest /= 10);
  if (number < 0) *--first = '-';
  print(first);
}

void on_reset() {
#if defined(__ARM_FP)
  at(CPACR) = 0xf << 20;  // turns the floating-point unit on
  __asm__ volatile("dsb\n isb" : : : "memory");
#endif
  memcpy(data_start, data_image, data_end - data_start);
  memset(bss_start, 0, bss_end - bss_start);
  start_counting();
  stop(application());
}
