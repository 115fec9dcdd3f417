// Hexagon's sums of products. Elsewhere they are portable loops.
//
// `Alignment` is what the address of `x` is a multiple of: the processor has no unaligned scalar loads.
#pragma once

#include "dot.h"

namespace tw {
namespace {

template <class Word, int Alignment>
TW_INLINE Word aligned_word(const int8_t* first) {
  Word word;
  __builtin_memcpy(&word, __builtin_assume_aligned(first, Alignment), sizeof word);
  return word;
}

// Out of line: a register tile of vectors this long, unrolled lane by lane, takes GCC a minute to build.
template <class V>
__attribute__((noinline)) inline void dot_lane_by_lane(V& sum, const int8_t* x, const uint8_t* w) {
  for (int l = 0; l < lanes<V>; ++l, w += 4) sum[l] += x[0] * w[0] + x[1] * w[1] + x[2] * w[2] + x[3] * w[3];
}

// As the functions of dot.h. Each vector of weights is aligned to its size.
template <int Alignment, class V>
TW_INLINE void dot_i8_u8(V& sum, const int8_t& x, const uint8_t& w) {
#ifdef TW_HVX_INLINE
  if constexpr (hvx::holds<V>) {
    const hvx::Register weights =
        sizeof(V) == hvx::bytes ? *(const hvx::Register*)&w : Q6_V_vror_VR(*hvx::line(&w), hvx::place(&w));
    const int32_t group = aligned_word<int32_t, Alignment>(&x);
    sum = hvx::first_part<V>(Q6_Vw_vrmpyacc_VwVubRb(hvx::whole(sum), weights, group));
    return;
  }
#endif
  dot_lane_by_lane(sum, &x, &w);
}

// sum += x[0] + ... + x[Count - 1], where Count is a multiple of 4.
template <int Count, int Alignment>
TW_INLINE void sum_bytes(int32_t& sum, const int8_t& x) {
  const int8_t* bytes = &x;
#if defined(__hexagon__)
  constexpr int step = Count % 8 == 0 && Alignment >= 8 ? 8 : 4;
  int64_t chains[2] = {};  // each holds two sums
  TW_UNROLL for (int i = 0; i < Count; i += step) {
    const int64_t word =
        step == 8 ? aligned_word<int64_t, Alignment>(bytes + i) : aligned_word<uint32_t, Alignment>(bytes + i);
    int64_t& halves = chains[Count > 16 && i / step % 2];
    halves = __builtin_HEXAGON_M5_vrmacbsu(halves, word, 0x0101010101010101);
  }
  const auto both = [](int64_t halves) { return int32_t(halves) + (step == 8 ? int32_t(halves >> 32) : 0); };
  sum += both(chains[0]) + both(chains[1]);
#else
  for (int i = 0; i < Count; ++i) sum += bytes[i];
#endif
}

}  // namespace
}  // namespace tw
