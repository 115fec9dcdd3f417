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
TW_UNARY(erfc)
TW_UNARY(tgamma)
TW_UNARY(lgamma)
TW_BINARY(atan2)
TW_BINARY(hypot)
TW_BINARY(copysign)
TW_BINARY(fmod)
#undef TW_UNARY
#undef TW_BINARY

// A nest that is written in C gets the C library's own results, where a model gets polynomials.
#define TW_C(name)                                          \
  template <class T, class... Rest>                         \
  TW_INLINE T c_##name(T x, Rest... rest) {                 \
    if constexpr (sizeof(T) == 4) {                         \
      return __builtin_##name##f(x, rest...);               \
    } else {                                                \
      return __builtin_##name(x, rest...);                  \
    }                                                       \
  }
TW_C(exp) TW_C(exp2) TW_C(expm1) TW_C(log) TW_C(log1p) TW_C(cbrt) TW_C(pow) TW_C(erf) TW_C(erfc)
TW_C(sin) TW_C(cos) TW_C(tan) TW_C(sinh) TW_C(cosh) TW_C(tanh)
TW_C(asin) TW_C(acos) TW_C(atan) TW_C(asinh) TW_C(acosh) TW_C(atanh)
TW_C(fmin) TW_C(fmax) TW_C(trunc) TW_C(round)
#undef TW_C

// For a `limit` whose square is far from overflow and underflow. Only near it is the slow hypot needed.
template <class T>
TW_INLINE T hypot_against(T x, T y, T limit) {
  const T square = x * x + y * y;
  if (square < limit * limit * T(0.99999)) return 0;
  return square > limit * limit * T(1.00001) ? 2 * limit : hypot(x, y);
}

// Python's `**`: the C library's pow even for a square, which compilers would round differently as a product.
template <class T>
TW_INLINE T python_pow(T base, T exponent) {
#if defined(__GLIBC__) && (defined(__FMA__) || defined(__aarch64__))
  // In this range the error of glibc's pow is so small that it rounds a square correctly, unless that is nearly a tie.
  if constexpr (sizeof(T) == 8) {
    const T square = base * base, error = __builtin_fma(base, base, -square);
    const bool is_clear = __builtin_fma(error, 1.04, square) == square && square < 1e30 && (square > 1e-30 || base == 0);
    if (exponent == 2 && __builtin_expect(is_clear, 1)) return square;
  }
#endif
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
