// The rounding steps of TensorFlow Lite's integer kernels. They give its bits on every target.
//
// T is int32_t or a vector of it. "Qn" is a number with n fraction bits.
#pragma once

#include "fixed_point.h"

namespace tw {
namespace {

#if defined(__thumb__) && !defined(__thumb2__)
constexpr bool multiplies_wide = false;
#else
constexpr bool multiplies_wide = true;
#endif

// a * b / 2^31, rounded to nearest with ties upward. The operands must not both be INT32_MIN.
template <class T>
TW_INLINE T rounded_product(T a, T b) {
#ifdef TW_HVX_INLINE
  if constexpr (lanes<T> > 1) {
    if constexpr (hvx::holds<T>) return hvx::rounded_product(a, b);
  }
#endif
#if defined(__ARM_FEATURE_MVE)
  if constexpr (sizeof(T) == 16) {
    __asm__("vqrdmulh.s32 %q0, %q1, %q2" : "=w"(a) : "w"(a), "w"(b));
    return a;
  }
#endif
#if defined(__thumb2__)
  if constexpr (lanes<T> == 1) {
    int32_t low, high;  // The shift leaves bit 30 of the product in the carry.
    __asm__("smull %0, %1, %2, %3\n\tlsrs %0, %0, #31\n\tadc %0, %0, %1, lsl #1"
            : "=r"(low), "=r"(high) : "r"(a), "r"(b) : "cc");
    return low;
  }
#endif
  if constexpr (lanes<T> == 1 && multiplies_wide) {
    return static_cast<int32_t>((int64_t{a} * b + (1 << 30)) >> 31);
  } else {
    using Unsigned = Like<uint32_t, T>;
    const Unsigned top_of_low_half = (Unsigned)a * (Unsigned)b >> 30;
    return (T)(((Unsigned)mul_high(a, b) << 1) + ((top_of_low_half + 1) >> 1));
  }
}

// x / 2^shift for a shift from 0 to 31, rounded to nearest with ties upward.
template <class T>
TW_INLINE T rounded_shift(T x, T shift) {
#if defined(__ARM_FEATURE_MVE)
  if constexpr (sizeof(T) == 16) {
    __asm__("vrshl.s32 %q0, %q1, %q2" : "=w"(x) : "w"(x), "w"(-shift));
    return x;
  }
#endif
#if defined(__thumb2__)
  if constexpr (lanes<T> == 1) {
    // The carry is cleared, and is then the last bit that is shifted out.
    __asm__("cmn %0, #0\n\tasrs %0, %0, %1\n\tadc %0, %0, #0" : "+&r"(x) : "r"(shift) : "cc");
    return x;
  }
#endif
  using Unsigned = Like<uint32_t, T>;
  return (x >> shift) + (T)((Unsigned)x << 1 >> (Unsigned)shift & 1);
}

// x * multiplier / 2^(31 + shift), rounded twice: first with ties upward, and then with ties away from zero.
template <class T>
TW_INLINE T rescale_in_place(T x, T multiplier, T shift) {
  const T product = rounded_product(x, multiplier), count = shift & 31;
  return rounded_shift<T>(product + ((product & -count) >> 31), count);
}

[[maybe_unused]] __attribute__((noinline, const)) int32_t rescale_by_call(int32_t x, int32_t multiplier, int32_t shift) {
  return rescale_in_place(x, multiplier, shift);
}

template <class T>
TW_INLINE T rescale(T x, T multiplier, T shift) {
#if defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'
  // A copy for each result of a register tile would take more flash than it saves time.
  if constexpr (lanes<T> == 1) {
    if (!__builtin_constant_p(shift)) return rescale_by_call(x, multiplier, shift);
  }
#endif
  return rescale_in_place(x, multiplier, shift);
}

// The same where x is not negative, and never above zero where it is. That is enough before a ReLU.
template <class T>
TW_INLINE T rescale_ties_up(T x, T multiplier, T shift) {
  return rounded_shift<T>(rounded_product(x, multiplier), shift & 31);
}

// How far x can be shifted left without overflow.
template <class T>
TW_INLINE T sign_bits(T x) {
  const T magnitude = x ^ (x >> 31);
  if constexpr (lanes<T> == 1) {
    return magnitude ? fixed::headroom(magnitude) : 31;
  } else {
    return fixed::headroom(magnitude);
  }
}

// 1 / (1 + x) for x from 0 to 1, both in Q31, by three steps of Newton's iteration in Q29.
template <class T>
inline T reciprocal_of_one_plus(T x) {
  const T half = ((x & fixed::highest) >> 1) + fixed::one;
  T estimate = 1515870810 + rounded_product(half, fixed::all<T>(-1010580540));
  for (int i = 0; i < 3; ++i) estimate += 4 * rounded_product<T>(estimate, (1 << 29) - rounded_product(half, estimate));
  return estimate >= fixed::one ? fixed::all<T>(fixed::highest) : 2 * fixed::at_most(estimate, fixed::one - 1);
}

}  // namespace
}  // namespace tw
