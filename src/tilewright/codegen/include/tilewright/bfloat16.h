// bfloat16, the upper half of a float, for scalars and vectors. The bits are kept in uint16_t.
#pragma once

#include "arithmetic.h"

namespace tw {
namespace {

template <class V>
TW_INLINE Like<float, V> from_bfloat16(V value) {
  return bits<Like<float, V>>(convert<uint32_t>(value) << 16);
}

// Rounds to nearest, ties to even.
template <class V>
TW_INLINE Like<uint16_t, V> to_bfloat16(V value) {
  using Bits = Like<uint32_t, V>;
  const Bits all = bits<Bits>(value), rounded = all + 0x7fffu + ((all >> 16) & 1u);
  return convert<uint16_t>((compared(value) == value ? rounded : all | 0x400000u) >> 16);
}

// sum[l] += x[0] * w[2 * l] + x[1] * w[2 * l + 1] for every lane l. The caller pads `w` to whole vectors.
// Both instructions read and write subnormals as zero. Arm's rounds each step to odd, and x86's to nearest.
template <class V>
TW_INLINE void dot_bf16(V& sum, const uint16_t& x, const uint16_t& w) {
  using Pairs = Like<uint32_t, V>;
  uint32_t pair;
  __builtin_memcpy(&pair, &x, sizeof pair);
  const Pairs inputs = spread<Pairs>(pair), weights = (Pairs)load<2 * lanes<V>>(w);
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  if constexpr (sizeof(V) >= 16) {
    V total = sum;
#if defined(__AVX512BF16__)
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(inputs), "v"(weights));
#else
    __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(total) : "w"(inputs), "w"(weights));
#endif
    sum = total;
    return;
  }
#endif
  sum += bits<V>(inputs << 16) * bits<V>(weights << 16);
  sum += bits<V>(inputs & 0xffff0000u) * bits<V>(weights & 0xffff0000u);
}

}  // namespace
}  // namespace tw
