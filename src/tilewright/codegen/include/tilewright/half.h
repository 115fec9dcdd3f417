// float16 as a storage format: the bits are kept in a uint16_t, and arithmetic is done in float.
#pragma once

#include "arithmetic.h"

namespace tw {
namespace {

inline float from_half(uint16_t half) {
  const uint32_t sign = uint32_t{half & 0x8000u} << 16, magnitude = half & 0x7fffu;
  if (magnitude >= 0x7c00) return bits<float>(sign | 0x7f800000u | magnitude << 13);
  if (magnitude >= 0x0400) return bits<float>(sign | ((magnitude << 13) + (112u << 23)));
  return bits<float>(sign | bits<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f));
}

// Rounds to nearest, ties to even. Taking a double avoids rounding twice.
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
