// The dot products of Cortex-M processors, which have one scalar accumulator. Elsewhere they are portable loops.
//
// With G the size of a group, each computes   sum += x[0] * w[0] + ... + x[G - 1] * w[G - 1].
#pragma once

#include "vector.h"

#if defined(__ARM_FEATURE_MVE)
#include <arm_mve.h>
#endif
#if defined(__ARM_FEATURE_SIMD32)
#include <arm_acle.h>
#endif

namespace tw {
namespace {

template <int G>
TW_INLINE void dot_one_by_one(int32_t& sum, const int8_t* x, const int8_t* w) {
  TW_UNROLL for (int g = 0; g < G; ++g) sum += x[g] * w[g];
}

#if defined(__ARM_FEATURE_SIMD32)
TW_INLINE int32_t odd_bytes(uint32_t word) {
#if defined(__clang__)
  return __sxtb16(static_cast<int32_t>(word >> 8 | word << 24));
#else
  __asm__("sxtb16 %0, %1, ror #8" : "=r"(word) : "r"(word));  // GCC would rotate by an instruction of its own
  return static_cast<int32_t>(word);
#endif
}
#endif

// G is 4. The even bytes and the odd ones are each widened to a pair of halfwords.
TW_INLINE void dot_i8_i8_scalar(int32_t& sum, const int8_t& x, const int8_t& w) {
#if defined(__ARM_FEATURE_SIMD32)
  const int32_t inputs = bits<int32_t>(load<4>(x)), weights = bits<int32_t>(load<4>(w));
  sum = __smlad(odd_bytes(inputs), odd_bytes(weights), __smlad(__sxtb16(inputs), __sxtb16(weights), sum));
#else
  dot_one_by_one<4>(sum, &x, &w);
#endif
}

// G is 16.
TW_INLINE void dot_i8_i8_across(int32_t& sum, const int8_t& x, const int8_t& w) {
#if defined(__ARM_FEATURE_MVE)
  sum = vmladavaq_s8(sum, vld1q_s8(&x), vld1q_s8(&w));
#else
  dot_one_by_one<16>(sum, &x, &w);
#endif
}

}  // namespace
}  // namespace tw
