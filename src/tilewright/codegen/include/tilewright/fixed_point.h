// Integer routines for quantized models. They give the same bits on every target.
//
// T is int32_t or a vector of it. "Qn" is a number with n fraction bits.
#pragma once

#include "vector.h"

namespace tw {

// floor(a * b / 2^32)
inline int32_t mul_high(int32_t a, int32_t b) {
#if defined(__thumb__) && !defined(__thumb2__)
  // These processors multiply only to 32 bits, and the compiler's routine for 64 takes twice as long.
  const uint32_t a_low = a & 0xffff, b_low = b & 0xffff;
  const int32_t a_high = a >> 16, b_high = b >> 16;
  const int32_t first = a_high * static_cast<int32_t>(b_low) + static_cast<int32_t>(a_low * b_low >> 16);
  const int32_t second = b_high * static_cast<int32_t>(a_low) + (first & 0xffff);
  return a_high * b_high + (first >> 16) + (second >> 16);
#else
  return static_cast<int32_t>(int64_t{a} * b >> 32);
#endif
}

template <class T, IfVector<T> = 0>
__attribute__((always_inline)) inline T mul_high(T a, T b) {
  // x86 multiplies only the even lanes to 64 bits, and compilers do not find that form by themselves.
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 32) {
    const T even = (T)__builtin_ia32_pmuldq256(a, b);
    const T odd = (T)__builtin_ia32_pmuldq256(shuffled<1, 1, 3, 3, 5, 5, 7, 7>(a, a),
                                              shuffled<1, 1, 3, 3, 5, 5, 7, 7>(b, b));
    return shuffled<1, 9, 3, 11, 5, 13, 7, 15>(even, odd);
  }
#endif
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 64) {
    const auto widening = [](T x, T y) {
#if defined(__clang__)
      return (T)__builtin_ia32_pmuldq512(x, y);
#else
      typedef long long Pairs __attribute__((vector_size(64)));
      return (T)__builtin_ia32_pmuldq512_mask(x, y, Pairs{}, 0xff);
#endif
    };
    const T even = widening(a, b);
    const T odd = widening(shuffled<1, 1, 3, 3, 5, 5, 7, 7, 9, 9, 11, 11, 13, 13, 15, 15>(a, a),
                           shuffled<1, 1, 3, 3, 5, 5, 7, 7, 9, 9, 11, 11, 13, 13, 15, 15>(b, b));
    return shuffled<1, 17, 3, 19, 5, 21, 7, 23, 9, 25, 11, 27, 13, 29, 15, 31>(even, odd);
  }
#endif
#ifdef TW_GCC_MVE
  if constexpr (sizeof(T) == 16) return (T)vmulhq_s32((int32x4_t)a, (int32x4_t)b);
#endif
#ifdef TW_HVX_INLINE
  if constexpr (hvx::holds<T>) return hvx::mul_high(a, b);
#endif
  typedef int64_t Wide __attribute__((vector_size(2 * sizeof(T))));
  return __builtin_convertvector(__builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide) >> 32, T);
}

// floor((x * multiplier / 2^(32 - lift) + offset) / 2^shift): a sum of products, at the scale of the next tensor.
// The offset holds the bias, the zero points, any residual, and the half that rounds to nearest.
inline int32_t requantize(int32_t x, int32_t lift, int32_t multiplier, int32_t offset, int32_t shift) {
  x = static_cast<int32_t>(static_cast<uint32_t>(x) << (lift & 31));
#if defined(__ARM_FEATURE_SIMD32)
  __asm__("smmla %0, %1, %2, %3" : "=r"(x) : "r"(x), "r"(multiplier), "r"(offset));
#else
  x = static_cast<int32_t>(static_cast<uint32_t>(mul_high(x, multiplier)) + static_cast<uint32_t>(offset));
#endif
  return x >> (shift & 31);
}

// Every operand after the first may be a vector or a scalar.
template <class T, class Lift, class Multiplier, class Offset, class Shift, IfVector<T> = 0>
__attribute__((always_inline)) inline T requantize(T x, Lift lift, Multiplier multiplier, Offset offset, Shift shift) {
  typedef uint32_t Unsigned __attribute__((vector_size(sizeof(T))));
  const T product = mul_high(x << (spread<T>(lift) & 31), spread<T>(multiplier));
  return (T)((Unsigned)product + (Unsigned)spread<T>(offset)) >> (spread<T>(shift) & 31);
}

namespace fixed {

constexpr int32_t one = 1 << 30;  // Q30
constexpr int32_t highest = INT32_MAX;

template <class T>
inline T all(int32_t value) { return T{} + value; }

template <class T>
inline T at_least(T x, int32_t low) { return x < low ? all<T>(low) : x; }

template <class T>
inline T at_most(T x, int32_t high) { return x > high ? all<T>(high) : x; }

template <class T>
inline T within(T x, int32_t low, int32_t high) { return at_most(at_least(x, low), high); }

template <class T>
inline T magnitude(T x) { return x < 0 ? -at_least(x, -highest) : x; }

// t is Q32, so the result has the format of the coefficients. The highest power comes first.
template <class T, class... Rest>
inline T polynomial(T t, int32_t first, Rest... rest) {
  T total = all<T>(first);
  ((total = mul_high(total, t) + static_cast<int32_t>(rest)), ...);
  return total;
}

// The left shift that brings a positive x to at least 2^30.
inline int32_t headroom(int32_t x) { return __builtin_clz(static_cast<uint32_t>(x)) - 1; }

template <class T, IfVector<T> = 0>
inline T headroom(T x) {
  T shift{};
  for (int step = 16; step > 0; step /= 2) {
    const T taken = (x < int32_t{1} << (31 - step)) & step;
    x <<= taken;
    shift += taken;
  }
  return shift;
}

// x * 2^exponent for 0 <= x < 2^30, rounded and saturated.
template <class T>
inline T scale(T x, T exponent) {
  const T up = within(exponent, 0, 31);
  const T rounded = ((2 * x >> within(-exponent, 0, 31)) + 1) >> 1;
  return rounded > all<T>(highest) >> up ? all<T>(highest) : rounded << up;
}

// Of a Q30 number from 1 to 2, by Newton's iteration.
template <class T>
inline T reciprocal(T m) {
  T estimate = 1515870810 - mul_high(m, all<T>(2021161080));
  for (int i = 0; i < 3; ++i) estimate += mul_high(estimate, ((1 << 28) - mul_high(m, estimate)) * 16);
  return estimate;
}

// Of a Q30 number from 1/2 to 2, by Newton's iteration.
template <class T>
inline T inverse_root(T m) {
  T estimate = 1619416950 - mul_high(m, all<T>(1850848416));
  for (int i = 0; i < 4; ++i) {
    const T error = (1 << 28) - mul_high(mul_high(m, estimate) * 4, estimate);
    estimate += mul_high(estimate, error * 8);
  }
  return estimate;
}

}  // namespace fixed

// 2^x in Q30, for x in Q26. A positive x counts as 0.
template <class T>
inline T fixed_exp2(T x) {
  x = fixed::within(x, -(31 << 26), 0);
  const T whole = (x + (1 << 25)) >> 26;
  const T fraction = (x - whole * (1 << 26)) * 64;
  return fixed::polynomial(fraction, 164856, 1438694, 10327718, 59596241, 257941218, 744261142, fixed::one) >> -whole;
}

// log2(x) in Q26. An x below 1 counts as 1.
template <class T>
inline T fixed_log2(T x) {
  x = fixed::at_least(x, 1);
  const T shift = fixed::headroom(x);
  const T fraction = fixed::polynomial(((x << shift) - (3 << 29)) * 4, -9759197, 15868755, -22096238, 40225433,
                                       -76557524, 153036535, -344238224, 1032720561, 628098689);
  return ((30 - shift) << 26) + ((fraction + 8) >> 4);
}

// 1 / (1 + e^-x) in Q30, for x in Q26.
template <class T>
inline T fixed_sigmoid(T x) {
  const T log2_of_e = fixed::all<T>(1549082005);
  const T power = fixed_exp2(mul_high(fixed::at_most(fixed::magnitude(x), 21 << 26), log2_of_e) * -4);
  const T upper = fixed::at_most(fixed::reciprocal(fixed::one + fixed::at_most(power, fixed::one - 1)), fixed::one);
  return x < 0 ? fixed::one - upper : upper;
}

// The standard normal distribution function in Q30, for x in Q26. The polynomial is log2 of its tail, in Q24.
template <class T>
inline T fixed_normal_cdf(T x) {
  const T exponent = fixed::polynomial((fixed::at_most(fixed::magnitude(x), 6 << 26) - (3 << 26)) * 8, 84346918,
                                       -172302097, 31895753, -75866388, -721056250, -635769340, -159936010);
  const T tail = fixed_exp2(fixed::at_least(exponent, -(31 << 24)) * 4);
  return x < 0 ? tail : fixed::one - tail;
}

// a / b * 2^bits, saturated. A b of 0 counts as 1.
template <class T>
inline T fixed_divide(T a, T b, T bits) {
  const T dividend = fixed::magnitude(a), divisor = fixed::at_least(fixed::magnitude(b), 1);
  const T above = fixed::headroom(fixed::at_least(dividend, 1)), below = fixed::headroom(divisor);
  const T quotient = mul_high(dividend << above, fixed::reciprocal(divisor << below));
  const T size = fixed::scale(quotient, fixed::within(bits, -128, 128) + below - above - 28);
  return (a ^ b) < 0 ? -size : size;
}

// 2^bits / sqrt(x), saturated. An x below 1 counts as 1.
template <class T>
inline T fixed_rsqrt(T x, T bits) {
  x = fixed::at_least(x, 1);
  const T half = fixed::headroom(x) >> 1;
  return fixed::scale(fixed::inverse_root(x << 2 * half) >> 1, fixed::within(bits, -128, 128) + half - 44);
}

// sqrt(x) * 2^bits, saturated. A negative x counts as 0.
template <class T>
inline T fixed_sqrt(T x, T bits) {
  const T positive = fixed::at_least(x, 1);
  const T half = fixed::headroom(positive) >> 1;
  const T root = mul_high(fixed::at_least(x, 0) << 2 * half, fixed::inverse_root(positive << 2 * half));
  return fixed::scale(root, fixed::within(bits, -128, 128) - half - 13);
}

}  // namespace tw
