// exp and the activations built on it, for scalars and vectors.
//
// In float they are minimax polynomials, without branches or library calls. Each states its largest error against the
// exact function. In double they call the C library.
#pragma once

#include "arithmetic.h"

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__)
#error "-ffast-math and -Ofast remove the rounding that exp relies on. Compile the model with -fno-fast-math."
#endif

namespace tw {
namespace {

template <class V, class... Rest>
TW_INLINE V polynomial(V x, float leading, Rest... rest) {
  V result = spread<V>(leading);
  ((result = result * x + rest), ...);
  return result;
}

// Adding this to a float under 2^22 rounds it to an integer, which is left in the low bits.
constexpr float rounding_shift = 12582912.0f;

// `x * 2^n`, where `shifted` is `n + rounding_shift` and the result is a normal number.
template <class V>
TW_INLINE V scale_by_power_of_two(V x, V shifted) {
  using Bits = Like<uint32_t, V>;
  return bits<V>(bits<Bits>(x) + (bits<Bits>(shifted) << 23));
}

template <class V>
TW_INLINE V with_sign_of(V magnitude, V sign) {
  using Bits = Like<uint32_t, V>;
  return bits<V>(bits<Bits>(magnitude) | (bits<Bits>(sign) & 0x80000000u));
}

// `e^x / 2^n * scale`, where the integer `n` leaves about 1, and `scale` is a power of two.
template <class V>
TW_INLINE V exp_of_rest(V x, V n, float scale) {
  const V r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first of which multiplies exactly
  return polynomial(r, 0.0013814613f * scale, 0.00836871f * scale, 0.04166839f * scale, 0.16666521f * scale,
                    0.49999994f * scale, scale, scale);
}

// `e^x * 2^lift` for floats, or zero where `x` is under `least`. From there on the result must be a normal number.
template <class V>
TW_INLINE V lifted_exp(V x, V lift, float least) {
  const V shifted = x * 1.44269504f + rounding_shift, power = exp_of_rest(x, shifted - rounding_shift, 1.0f);
  return compared(x) < least ? V{} : compared(x) <= 88.72283f ? scale_by_power_of_two(power, shifted + lift)
      : x * infinity;
}

// Relative error 2e-7, before a subnormal result is rounded. A logarithm or a quotient that follows needs those.
template <class V>
TW_INLINE V exp(V x) {
  if constexpr (sizeof(Lane<V>) == 8) {
    return each_lane([](double v) { return __builtin_exp(v); }, x);
  } else {
    const auto tiny = compared(x) < -87.0f;
    return lifted_exp(x, tiny ? spread<V>(32.0f) : V{}, -104.0f) * (tiny ? spread<V>(0x1p-32f) : spread<V>(1.0f));
  }
}

// exp for an `x` that is not positive, as in a softmax. It has the same error, and half the instructions.
template <class V>
TW_INLINE V exp_to_one(V x) {
  if constexpr (sizeof(Lane<V>) == 8) {
    return exp(x);
  } else {
    // The power of two is lifted by 24, so that the last product rounds a subnormal. At the lower limit its bits are 0.
    constexpr float least = -104.7f, shift = rounding_shift + 127 + 24, down = 0x1p-24f;
    const V limited = compared(x) < least ? spread<V>(least) : x, shifted = limited * 1.44269504f + shift;
    return exp_of_rest(limited, shifted - shift, down) * bits<V>(bits<Like<uint32_t, V>>(shifted) << 23);
  }
}

// exp for a result that is added to one, where a subnormal would be lost anyway. This gives zero instead, and is faster.
template <class V>
TW_INLINE V exp_beside_one(V x) {
  if constexpr (sizeof(Lane<V>) == 8) {
    return exp(x);
  } else {
    return lifted_exp(x, -V{}, -87.33f);  // Adding minus zero takes no instruction.
  }
}

// `(e^x - 1) * scale` for floats, where `scale` is a power of two and `e^x * scale` is a normal number.
template <class V>
TW_INLINE V scaled_expm1(V x, float scale) {
  const V shifted = x * 1.44269504f + rounding_shift, n = shifted - rounding_shift;
  const V r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const V curve = polynomial(r, 0.00019914492f, 0.0013941061f, 0.008333273f, 0.041666355f, 0.16666667f, 0.5f);
  const V power = scale_by_power_of_two(spread<V>(scale), shifted);
  return power * (r + r * r * curve) + (power - scale);
}

// Relative error 3e-7.
template <class V>
TW_INLINE V tanh(V x) {
  if constexpr (sizeof(Lane<V>) == 8) {
    return each_lane([](double v) { return __builtin_tanh(v); }, x);
  } else {
    const V grown = scaled_expm1(2.0f * min(abs(x), 10.0f), 1.0f);
    return with_sign_of(grown / (grown + 2.0f), x);
  }
}

// Relative error 3e-7.
template <class V>
TW_INLINE V erf(V x) {
  if constexpr (sizeof(Lane<V>) == 8) {
    return each_lane([](double v) { return __builtin_erf(v); }, x);
  } else {
    const V a = min(abs(x), 4.0f);
    const V near = a * polynomial(a * a, 7.889123e-5f, -8.020842e-4f, 0.0051895357f, -0.026854444f, 0.112836f,
                                  -0.37612626f, 1.1283791f);
    const V log_complement = polynomial(a, 1.5423461e-4f, -0.0026390336f, 0.020630995f, -0.10064288f, -0.6409159f,
                                        -1.1254593f, -7.336008e-4f);
    return with_sign_of(compared(a) < 1.0f ? near : 1.0f - exp_beside_one(log_complement), x);
  }
}

// Relative error 3e-7, before a subnormal result is rounded.
template <class V>
TW_INLINE V sigmoid(V x) {
  const V power = exp_to_one(-abs(x)), one = spread<V>(Lane<V>(1));
  return (compared(x) < Lane<V>(0) ? power : one) / (power + one);
}

// Relative error 3e-7, down to results of 1e-35.
template <class V>
TW_INLINE V silu(V x) {
  return x / (exp_beside_one(-x) + Lane<V>(1));
}

// x * P(X < x) for a standard normal X. Absolute error 5e-7 * max(1, |x|).
template <class V>
TW_INLINE V gelu(V x) {
  if constexpr (sizeof(Lane<V>) == 8) {
    return each_lane([](double v) { return 0.5 * v * __builtin_erfc(v * -0.70710678118654752); }, x);
  } else {
    const V a = abs(x);
    const V log2_tail = polynomial(a, 3.056776e-5f, -7.3397125e-4f, 0.007923559f, -0.053114116f, -0.45902088f,
                                   -1.1511186f, -1.0000006f);
    const V shifted = log2_tail + rounding_shift;
    const V fraction = log2_tail - (shifted - rounding_shift);
    const V power = polynomial(fraction, 0.0013264727f, 0.009671513f, 0.055507336f, 0.24022242f, 0.693147f, 1.0f);
    const V tail = compared(a) < 6.0f ? scale_by_power_of_two(power, shifted) : V{};
    return x * (compared(x) < 0.0f ? tail : 1.0f - tail);
  }
}

// The approximation of GELU by tanh. Absolute error 5e-7 * max(1, |x|) against that formula.
template <class V>
TW_INLINE V gelu_tanh(V x) {
  using T = Lane<V>;
  return x / (exp_beside_one(x * (x * x * T(-0.071354816272600250) - T(1.5957691216057308))) + T(1));
}

template <class V>
TW_INLINE V hard_swish(V x) {
  using T = Lane<V>;
  return x * min(max(x * T(1.0 / 6) + T(0.5), T(0)), T(1));
}

}  // namespace
}  // namespace tw
