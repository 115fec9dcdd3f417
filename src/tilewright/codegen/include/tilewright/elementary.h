// Logarithms, powers, and the circular and hyperbolic functions, for scalars and vectors.
//
// In float they are minimax polynomials. Each states its largest error against the exact function, and treats zeros,
// infinities and NaN as the C library does. In double they call the C library.
#pragma once

#include "activations.h"

// Begins a function of `x` whose double form is the C library's function of the same name.
#define TW_UNLESS_DOUBLE(name)                                           \
  if constexpr (sizeof(Lane<V>) == 8) {                                  \
    return each_lane([](double v) { return __builtin_##name(v); }, x); \
  } else

namespace tw {
namespace {

constexpr float half_pi = 1.57079633f, ln_2 = 0.693147181f;

// A positive float as `mantissa * 2^exponent`, with the mantissa from sqrt(1/2) to sqrt(2).
template <class V>
struct Normalized {
  V mantissa, exponent;
};

template <class V>
TW_INLINE Normalized<V> normalized(V x) {
  using Bits = Like<int32_t, V>;
  const auto subnormal = compared(x) < 0x1p-126f;
  const Bits all = bits<Bits>(x * (subnormal ? spread<V>(0x1p23f) : spread<V>(1.0f))) & 0x7fffffff;
  const Bits above_root = all - 0x3f3504f3;  // the bits of sqrt(1/2)
  const V exponent = convert<float>(above_root >> 23) - (subnormal ? spread<V>(23.0f) : V{});
  return {bits<V>((above_root & 0x007fffff) + 0x3f3504f3), exponent};
}

// Relative error 2e-7.
template <class V>
TW_INLINE V log(V x) {
  TW_UNLESS_DOUBLE(log) {
    const Normalized<V> parts = normalized(x);
    const V f = parts.mantissa - 1.0f;
    const V curve = f * f * polynomial(f, -0.07821121f, 0.13004223f, -0.13209344f, 0.14163584f, -0.16611104f,
                                       0.20003009f, -0.25001523f, 0.33333308f, -0.49999988f);
    const V result = curve - parts.exponent * 2.12194440e-4f + f + parts.exponent * 0.693359375f;  // ln 2 in two parts
    return compared(x) > 0.0f ? (compared(x) < infinity ? result : x) : compared(x) == 0.0f ? spread<V>(-infinity)
        : spread<V>(not_a_number);
  }
}

// Relative error 3e-7.
template <class V>
TW_INLINE V log1p(V x) {
  TW_UNLESS_DOUBLE(log1p) {
    const V sum = x + 1.0f, lost = (x - (sum - 1.0f)) / sum;
    return compared(sum) == 1.0f ? x : log(sum) + (compared(abs(lost)) < 1.0f ? lost : V{});
  }
}

// Relative error 3e-7.
template <class V>
TW_INLINE V expm1(V x) {
  TW_UNLESS_DOUBLE(expm1) {
    // Half the result is computed first, since 2^128 is not a float.
    return compared(abs(x)) > 0x1p-25f ? scaled_expm1(min(max(x, -18.0f), 89.0f), 0.5f) * 2.0f : x;
  }
}

// Relative error 7e-8, before a subnormal result is rounded. A result that a float can hold is exact.
// Integers wrap, and a negative power of one truncates to zero, unless the base is 1 or -1.
template <class V>
TW_INLINE V pow(V x, V y) {
  if constexpr (!is_float<Lane<V>>) {
    if constexpr (is_signed<V>) {
      if (y < 0) return x == 1 || x == -1 ? (y & 1 ? x : V(1)) : V(0);
    }
    uint64_t result = 1, square = static_cast<uint64_t>(x);
    for (; y; y >>= 1, square *= square) {
      if (y & 1) result *= square;
    }
    return static_cast<V>(result);
  } else if constexpr (sizeof(Lane<V>) == 8) {
    return each_lane([](double base, double exponent) { return __builtin_pow(base, exponent); }, x, y);
  } else {
    // The exponent magnifies the logarithm's error, so both steps are taken in double.
    using Wide = Like<double, V>;
    using Bits = Like<int32_t, V>;
    const V a = abs(x), one = spread<V>(1.0f);
    const Normalized<V> parts = normalized(a);
    const V exponent = compared(a) == 0.0f ? spread<V>(-infinity) : compared(a) < infinity ? parts.exponent : a;
    const Wide m = convert<double>(parts.mantissa), s = (m - 1.0) / (m + 1.0), z = s * s;
    const Wide series = (((0.3407400130688953 * z + 0.41167213536984226) * z + 0.5770835957229039) * z +
                         0.9617966732780389) * z + 2.8853900817901477;
    const Wide log2_result = convert<double>(y) * (convert<double>(exponent) + s * series);
    const V rough = convert<float>(log2_result);
    const V n = (compared(abs(rough)) < 200.0f ? rough : V{}) + rounding_shift - rounding_shift;
    const Wide r = log2_result - convert<double>(n);
    const Wide high = ((1.5315026373636814e-5 * r + 1.5467137111557783e-4) * r + 0.0013333430487260031) * r;
    const Wide power = ((((high + 0.009618036833242494) * r + 0.05550410962879297) * r + 0.24022651076333018) * r +
                        0.6931471805415853) * r + 1.0;
    const Bits whole = convert<int32_t>(n), half = whole >> 1;
    const V scaled = convert<float>(power) * bits<V>((half + 127) << 23) * bits<V>((whole - half + 127) << 23);
    const V size = compared(a) == 1.0f && compared(y) == y ? one : compared(rough) >= 200.0f ? one * infinity
        : compared(rough) <= -200.0f ? V{} : scaled;

    const V small = compared(abs(y)) < 0x1p24f ? y : V{};  // Every larger float is an even integer.
    const Bits integer = convert<int32_t>(small);
    const V result = bits<V>(bits<Bits>(size) | (bits<Bits>(x) & -(integer & 1) & lowest<int32_t>));
    const V fractional = compared(x) < 0.0f && compared(a) < infinity ? spread<V>(not_a_number) : size;
    return compared(y) == 0.0f || compared(x) == 1.0f ? one : compared(convert<float>(integer)) == small ? result
        : fractional;
  }
}

// The C library reduces arguments of any size. It is called only for a vector that has one this large.
constexpr float largest_reduced_angle = 0x1p21f;

template <bool Cosine>
TW_COLD void replace_large_angles(float* results, const float* angles, int count) {
  for (int i = 0; i < count; ++i) {
    const float angle = angles[i];
    if (abs(angle) > largest_reduced_angle) results[i] = Cosine ? __builtin_cosf(angle) : __builtin_sinf(angle);
  }
}

// With `x = (n + 1/2) * pi + r` for a cosine and `x = n * pi + r` for a sine, both are `sin(r)` but for their sign.
template <bool Cosine, class V>
TW_INLINE V sine_or_cosine(V x) {
  using Bits = Like<uint32_t, V>;
  using Wide = Like<double, V>;
  constexpr double phase = Cosine ? 0.5 : 0.0, shift = 0x1.8p52;
  const Wide angle = convert<double>(x), n = angle * 0.3183098861837907 - phase + shift - shift, turns = n + phase;
  const V r = convert<float>(angle - turns * 0x1.921fb544p+1 - turns * 1.2154201013012384e-10);  // pi in two parts
  const V z = r * r;
  const V size = r + r * z * polynomial(z, -2.3909552e-8f, 2.7526637e-6f, -1.9840895e-4f, 0.008333331f, -0.16666667f);
  const Bits sign = bits<Bits>(convert<float>(n) + (rounding_shift + Cosine)) << 31;
  const V result = !Cosine && compared(x) == 0.0f ? x : min(max(bits<V>(bits<Bits>(size) ^ sign), -1.0f), 1.0f);
  if (__builtin_expect(!any(compared(abs(x)) > largest_reduced_angle), true)) return result;
  float results[lanes<V>], angles[lanes<V>];
  __builtin_memcpy(results, &result, sizeof results);
  __builtin_memcpy(angles, &x, sizeof angles);
  replace_large_angles<Cosine>(results, angles, lanes<V>);
  V replaced;
  __builtin_memcpy(&replaced, results, sizeof replaced);
  return replaced;
}

// Relative error 2e-7.
template <class V>
TW_INLINE V sin(V x) {
  TW_UNLESS_DOUBLE(sin) { return sine_or_cosine<false>(x); }
}

// Relative error 2e-7.
template <class V>
TW_INLINE V cos(V x) {
  TW_UNLESS_DOUBLE(cos) { return sine_or_cosine<true>(x); }
}

// Relative error 4e-7.
template <class V>
TW_INLINE V tan(V x) {
  TW_UNLESS_DOUBLE(tan) { return sin(x) / cos(x); }
}

// Relative error 3e-7.
template <class V>
TW_INLINE V atan(V x) {
  TW_UNLESS_DOUBLE(atan) {
    const V a = abs(x), t = compared(a) > 1.0f ? 1.0f / a : a, z = t * t;
    const V angle = t + t * z * polynomial(z, 0.002974543f, -0.016580997f, 0.04355324f, -0.07580553f, 0.10678929f,
                                           -0.14214206f, 0.19994137f, -0.33333167f);
    return with_sign_of(compared(a) > 1.0f ? half_pi - angle : angle, x);
  }
}

// The functions from here on have a relative error of 4e-7.
template <class V>
TW_INLINE V asin(V x) {
  TW_UNLESS_DOUBLE(asin) { return atan(x / sqrt((1.0f - x) * (1.0f + x))); }
}

template <class V>
TW_INLINE V acos(V x) {
  TW_UNLESS_DOUBLE(acos) { return 2.0f * atan(sqrt((1.0f - x) / (1.0f + x))); }
}

// `e^a` overflows before `e^a / 2` does, so for a large `a` these two compute `e^(a - 1) * (e / 2)`.
template <class V>
TW_INLINE V sinh(V x) {
  TW_UNLESS_DOUBLE(sinh) {
    const V a = abs(x), grown = expm1(compared(a) > 80.0f ? a - 1.0f : a);
    return with_sign_of(compared(a) > 80.0f ? grown * 1.35914091f : 0.5f * (grown + grown / (grown + 1.0f)), x);
  }
}

template <class V>
TW_INLINE V cosh(V x) {
  TW_UNLESS_DOUBLE(cosh) {
    const V a = abs(x), power = exp_beside_one(compared(a) > 80.0f ? a - 1.0f : a);
    return compared(a) > 80.0f ? power * 1.35914091f : 0.5f * power + 0.5f / power;
  }
}

// The square of a large argument would overflow. There, these two are `log(x) + log(2)`.
template <class V>
TW_INLINE V asinh(V x) {
  TW_UNLESS_DOUBLE(asinh) {
    const V a = abs(x), size = log1p(compared(a) > 0x1p26f ? a : a + a * a / (1.0f + sqrt(1.0f + a * a)));
    return with_sign_of(compared(a) > 0x1p26f ? size + ln_2 : size, x);
  }
}

template <class V>
TW_INLINE V acosh(V x) {
  TW_UNLESS_DOUBLE(acosh) {
    const V t = x - 1.0f, size = log1p(compared(x) > 0x1p26f ? x : t + sqrt(t * (t + 2.0f)));
    return compared(x) > 0x1p26f ? size + ln_2 : compared(x) < 1.0f ? spread<V>(not_a_number) : size;
  }
}

template <class V>
TW_INLINE V atanh(V x) {
  TW_UNLESS_DOUBLE(atanh) {
    const V a = abs(x);
    return with_sign_of(0.5f * log1p((a + a) / (1.0f - a)), x);
  }
}

}  // namespace
}  // namespace tw

#undef TW_UNLESS_DOUBLE
