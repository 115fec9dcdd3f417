// float16 for scalars and vectors. The bits are kept in uint16_t, and arithmetic is done in float.
#pragma once

#include "arithmetic.h"

namespace tw {
namespace {

// The most lanes that one instruction converts.
#if defined(__AVX512F__)
constexpr int half_lanes = 16;
#elif defined(__F16C__)
constexpr int half_lanes = 8;
#elif defined(__aarch64__)
constexpr int half_lanes = 4;
#else
constexpr int half_lanes = 0;
#endif

// Compilers give the builtins of these instructions different names and operand types from version to version.
// A register holds at least 16 bytes, of which the halves may fill only the first.
template <int Lanes>
TW_INLINE Vec<float, Lanes> widen_halves(Vec<uint16_t, Lanes> halves) {
  Vec<float, Lanes> result{};
#if defined(__F16C__)
  if constexpr (Lanes == 4) {
    __asm__("vcvtph2ps %1, %0" : "=x"(result) : "x"(Vec<uint64_t, 2>{bits<uint64_t>(halves), 0}));
  } else {
    __asm__("vcvtph2ps %1, %0" : "=x"(result) : "x"(halves));
  }
#elif defined(__aarch64__)
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(result) : "w"(halves));
#endif
  return (void)halves, result;
}

template <int Lanes>
TW_INLINE Vec<uint16_t, Lanes> narrow_to_halves(Vec<float, Lanes> values) {
  Vec<uint16_t, Lanes> result{};
#if defined(__F16C__)
  if constexpr (Lanes == 4) {
    Vec<uint64_t, 2> whole;
    __asm__("vcvtps2ph $0, %1, %0" : "=x"(whole) : "x"(values));
    result = bits<Vec<uint16_t, Lanes>>(uint64_t{whole[0]});
  } else {
    __asm__("vcvtps2ph $0, %1, %0" : "=x"(result) : "x"(values));
  }
#elif defined(__aarch64__)
  __asm__("fcvtn %0.4h, %1.4s" : "=w"(result) : "w"(values));
#endif
  return (void)values, result;
}

// Applies a conversion of exactly four lanes to a scalar or a pair.
template <class T, class V, class Conversion>
TW_INLINE Like<T, V> in_four_lanes(V value, Conversion conversion) {
  if constexpr (lanes<V> == 1) {
    return conversion(Vec<V, 4>{value})[0];
  } else {
    const auto four = conversion(Vec<Lane<V>, 4>{value[0], value[1]});
    return Like<T, V>{four[0], four[1]};
  }
}

template <class V>
TW_INLINE Like<float, V> from_half(V half) {
  using Result = Like<float, V>;
  using Bits = Like<int32_t, V>;
  if constexpr (half_lanes && lanes<V> < 4) {
    return in_four_lanes<float>(half, widen_halves<4>);
  } else if constexpr (lanes<V> <= half_lanes) {
    return widen_halves<lanes<V>>(half);
  } else {
    const Bits all = convert<int32_t>(half), size = all & 0x7fff;
    const Bits subnormal = bits<Bits>(convert<float>(size) * 0x1p-24f), normal = (size << 13) + (112 << 23);
    const Bits result = size >= 0x7c00 ? (size << 13) | 0x7f800000 : size >= 0x0400 ? normal : subnormal;
    return bits<Result>(all >= 0x8000 ? result | lowest<int32_t> : result);
  }
}

// Rounds to nearest, ties to even.
template <class V>
TW_INLINE Like<uint16_t, V> to_half(V value) {
  using Bits = Like<int32_t, V>;
  if constexpr (half_lanes && lanes<V> < 4) {
    return in_four_lanes<uint16_t>(value, narrow_to_halves<4>);
  } else if constexpr (lanes<V> <= half_lanes) {
    return narrow_to_halves<lanes<V>>(value);
  } else {
    const Bits all = bits<Bits>(value), size = all & 0x7fffffff;
    // Adding 1/2 leaves the multiple of 2^-24, rounded, in the low bits.
    const Bits subnormal = bits<Bits>(abs(value) + 0.5f) - 0x3f000000;
    const Bits normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    const Bits beyond = size > 0x7f800000 ? spread<Bits>(0x7e00) : spread<Bits>(0x7c00);
    const Bits result = size >= 143 << 23 ? beyond : size >= 113 << 23 ? normal : subnormal;
    return convert<uint16_t>(result | ((all >> 16) & 0x8000));
  }
}

// Going through a float would round twice.
inline uint16_t to_half(double value) {
  const uint64_t all = bits<uint64_t>(value);
  const uint16_t sign = (all >> 48) & 0x8000;
  const int exponent = static_cast<int>((all >> 52) & 0x7ff) - 1023;
  if (value != value) return sign | 0x7e00;
  if (exponent > 15) return sign | 0x7c00;
  if (exponent < -25) return sign;
  const uint64_t significand = (all & ((uint64_t{1} << 52) - 1)) | uint64_t{1} << 52;
  const int dropped = 42 + max(0, -14 - exponent);
  const uint64_t rounded = (significand + (uint64_t{1} << (dropped - 1)) - 1 + ((significand >> dropped) & 1)) >> dropped;
  // The significand's leading one, and any carry out of it, add to the exponent.
  return static_cast<uint16_t>(sign | ((max(0, exponent + 14) << 10) + rounded));
}

}  // namespace
}  // namespace tw
