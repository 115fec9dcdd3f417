// Scalar functions that come from the C library, and their integer forms.
#pragma once

#include "arithmetic.h"

namespace tw {
namespace {

#define TW_UNARY(name)                                            \
  TW_INLINE float name(float x) { return __builtin_##name##f(x); } \
  TW_INLINE double name(double x) { return __builtin_##name(x); }
#define TW_BINARY(name)                                                       \
  TW_INLINE float name(float a, float b) { return __builtin_##name##f(a, b); } \
  TW_INLINE double name(double a, double b) { return __builtin_##name(a, b); }
TW_UNARY(log2)
TW_UNARY(log10)
TW_BINARY(atan2)
TW_BINARY(hypot)
TW_BINARY(copysign)
TW_BINARY(fmod)
#undef TW_UNARY
#undef TW_BINARY

// Python's `**`: the C library's pow even for a square, which compilers would round differently as a product.
template <class T>
TW_INLINE T python_pow(T base, T exponent) {
  const volatile T unknown = exponent;
  return sizeof(T) == 4 ? T(__builtin_powf(base, unknown)) : T(__builtin_pow(base, unknown));
}

// The remainder with the dividend's sign. By zero it is zero.
template <class T>
TW_INLINE T fmod(T a, T b) {
  return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}

// The remainder with the divisor's sign.
template <class T>
TW_INLINE T mod(T a, T b) {
  const T rest = fmod(a, b);
  if constexpr (is_float<T>) {
    if (rest == 0) return copysign(T(0), b);
  }
  if constexpr (is_signed<T>) {
    if (rest != 0 && (rest < 0) != (b < 0)) return T(rest + b);
  }
  return rest;
}

}  // namespace
}  // namespace tw
