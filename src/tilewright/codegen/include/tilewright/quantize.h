// Quantizes floats with integer vectors, for processors whose vectors hold no floats.
//
// The result has the bits of truncate<T>(round(x / scale) + zero_point), with both of its roundings.
#pragma once

#include "fixed_point.h"

namespace tw {
namespace {

// round(|x| / scale) for the bits of floats, with ties to even. From 512 on, it only gives some number that large.
template <class V>
TW_INLINE V rounded_quotient(V magnitude, int32_t scale_bits) {
  constexpr int32_t leading = 1 << 23;
  const int32_t divisor = (scale_bits & (leading - 1)) | leading;
  const V dividend = (magnitude & (leading - 1)) | leading;
  // The quotient is dividend / divisor * 2^power. With a lower power it rounds to 0, and with a higher it saturates.
  const V power = fixed::within((magnitude >> 23) - (scale_bits >> 23), -2, 10);
  const V reciprocal = fixed::all<V>(static_cast<int32_t>((int64_t{1} << 53) / divisor));
  const V whole = mul_high(dividend << 7, reciprocal) >> (28 - power);
  // This is (quotient - whole - 1/2) * 4 * divisor. It is small, so it is exact although its terms wrap.
  using Unsigned = Like<uint32_t, V>;
  const Unsigned half = (Unsigned)(2 * whole + 1) * static_cast<uint32_t>(2 * divisor);
  const V excess = (V)(((Unsigned)dividend << (Unsigned)(power + 2)) - half);
  // Within half a unit of its last place, the float quotient is exactly whole + 1/2, which then goes to the even side.
  const V tie = fixed::all<V>(divisor) >> (dividend < divisor ? 23 - power : 22 - power);
  return excess > (tie ^ -(whole & 1)) ? whole + 1 : whole;
}

// Quantizes `count` neighbours to the byte type T. The scale is positive, and far from the limits of its type.
template <int Lanes, class T>
TW_INLINE void quantize_run(T& to, const float& from, int count, float scale, int32_t zero_point) {
  using V = Vec<int32_t, Lanes>;
  constexpr int32_t infinity_bits = 0x7f800000, low = is_signed<T> ? -128 : 0;
  const auto quantized = [=](V x) __attribute__((always_inline)) {
    const V magnitude = x & INT32_MAX, steps = rounded_quotient(magnitude, bits<int32_t>(scale));
    const V shifted = fixed::within((x < 0 ? -steps : steps) + zero_point, low, low + 255);
    return convert<T>(magnitude > infinity_bits ? V{} : shifted);
  };
  int done = 0;
  for (V x; done + Lanes <= count; done += Lanes) {
    __builtin_memcpy(&x, &from + done, sizeof x);
    store((&to)[done], quantized(x));
  }
  if (done < count) {
    V x{};
    __builtin_memcpy(&x, &from + done, (count - done) * sizeof(float));
    store((&to)[done], quantized(x), count - done);
  }
}

}  // namespace
}  // namespace tw
