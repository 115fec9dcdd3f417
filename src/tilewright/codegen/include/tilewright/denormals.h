// The mode in which the processor reads and writes subnormal floats as zero. Without it, a product with a subnormal
// can take a hundred times longer. Only x86 and AArch64 are switched.
#pragma once

#include "array.h"

namespace tw {
namespace {

#if defined(__SSE__)
using FloatControl = uint32_t;
constexpr FloatControl flush_bits = 0x8040;  // FTZ for results, and DAZ for operands

TW_INLINE FloatControl float_control() {
  FloatControl control;
  __asm__ volatile("stmxcsr %0" : "=m"(control)::"memory");
  return control;
}
TW_INLINE void set_float_control(FloatControl control) { __asm__ volatile("ldmxcsr %0" ::"m"(control) : "memory"); }
#elif defined(__aarch64__)
using FloatControl = uint64_t;
constexpr FloatControl flush_bits = 1 << 24;  // FZ

TW_INLINE FloatControl float_control() {
  FloatControl control;
  __asm__ volatile("mrs %0, fpcr" : "=r"(control)::"memory");
  return control;
}
TW_INLINE void set_float_control(FloatControl control) { __asm__ volatile("msr fpcr, %0" ::"r"(control) : "memory"); }
#else
using FloatControl = uint32_t;
constexpr FloatControl flush_bits = 0;

TW_INLINE FloatControl float_control() { return 0; }
TW_INLINE void set_float_control(FloatControl) {}
#endif

// Switches the mode of this thread, and at its end restores what it found. Compilers may move arithmetic across a
// switch, so switch only between calls that are not inlined.
class Denormals {
 public:
  TW_INLINE Denormals() : found(float_control()), current(found) {}
  TW_INLINE ~Denormals() { keep(); }
  Denormals(const Denormals&) = delete;

  TW_INLINE void flush() { switch_to(found | flush_bits); }
  // Goes back to the thread's own mode.
  TW_INLINE void keep() { switch_to(found); }
  // Takes over the mode of another thread, whose `float_control()` is given.
  TW_INLINE void follow(FloatControl other) { switch_to((found & ~flush_bits) | (other & flush_bits)); }

 private:
  TW_INLINE void switch_to(FloatControl control) {
    if (control != current) set_float_control(current = control);
  }

  const FloatControl found;
  FloatControl current;
};

}  // namespace
}  // namespace tw
