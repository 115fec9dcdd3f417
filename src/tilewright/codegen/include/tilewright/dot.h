// Integer dot products into 32-bit lanes. All are exact: nothing saturates, and the sums wrap.
//
// With G the size of a group, each computes   sum[l] += x[0] * w[G * l] + ... + x[G - 1] * w[G * l + G - 1]
// for every lane l. `x` and `w` name the first elements. The caller pads `w` to whole vectors.
#pragma once

#include "vector.h"

#if defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>
#endif

namespace tw {
namespace {

template <int G, class V, class X, class W>
TW_INLINE void dot_portable(V& sum, const X& x, const W& w) {
  const X* group = &x;
  const W* weights = &w;
  TW_UNROLL for (int g = 0; g < G; ++g) {
    sum += int32_t{group[g]} * gather<lanes<V>>([=](int l) { return int32_t{weights[G * l + g]}; });
  }
}

// The four bytes at `x` in every lane.
template <class V, class X>
TW_INLINE V spread_group(const X& x) {
  int32_t group;
  __builtin_memcpy(&group, &x, sizeof group);
  return spread<V>(group);
}

// Compilers give the builtins of these instructions different names and operand types from version to version.
#define TW_ACCUMULATE(instruction, constraint, sum, a, b) \
  __asm__(instruction " %2, %1, %0" : "+" constraint(sum) : constraint(a), constraint(b))

template <class V>
TW_INLINE void dot_u8_i8(V& sum, const uint8_t& x, const int8_t& w) {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  if constexpr (sizeof(V) >= 16) {
    const V group = spread_group<V>(x), weights = (V)load<4 * lanes<V>>(w);
    V total = sum;
#if defined(__AVX512VNNI__)
    TW_ACCUMULATE("vpdpbusd", "v", total, group, weights);
#else
    TW_ACCUMULATE("%{vex%} vpdpbusd", "x", total, group, weights);
#endif
    sum = total;
    return;
  }
#endif
  dot_portable<4>(sum, x, w);
}

template <class V>
TW_INLINE void dot_i8_i8(V& sum, const int8_t& x, const int8_t& w) {
#if defined(__ARM_FEATURE_DOTPROD)
  if constexpr (sizeof(V) == 16) {
    sum = (V)vdotq_s32((int32x4_t)sum, (int8x16_t)load<16>(w), (int8x16_t)spread_group<V>(x));
    return;
  }
#elif defined(TW_HVX_INLINE)
  if constexpr (hvx::holds<V>) {
    const hvx::Register weights = hvx::whole(load<4 * lanes<V>>(w)), group = hvx::whole(spread_group<V>(x));
    sum = hvx::first_part<V>(Q6_Vw_vrmpyacc_VwVbVb(hvx::whole(sum), weights, group));
    return;
  }
#endif
  dot_portable<4>(sum, x, w);
}

// The same for NEON without that instruction. The shuffles are of the operands, so a tile does each of them once.
template <class V>
TW_INLINE void dot_i8_i8_pairs(V& sum, const int8_t& x, const int8_t& w) {
#if defined(__aarch64__) && defined(__ARM_NEON)
  if constexpr (sizeof(V) == 16) {
    using Pairs = Vec<int16_t, 8>;
    const auto halves = [](Pairs pairs) { return (int8x16_t)shuffled<0, 2, 4, 6, 1, 3, 5, 7>(pairs, pairs); };
    const int8x16_t weights = halves((Pairs)load<16>(w)), group = halves((Pairs)spread_group<V>(x));
    const int32x4_t half = vpadalq_s16((int32x4_t)sum, vmull_s8(vget_low_s8(weights), vget_low_s8(group)));
    sum = (V)vpadalq_s16(half, vmull_high_s8(weights, group));
    return;
  }
#endif
  dot_portable<4>(sum, x, w);
}

#if defined(__AVX512BW__)
constexpr size_t widest_pairs = 64;
#elif defined(__AVX2__)
constexpr size_t widest_pairs = 32;
#elif defined(__SSE2__) || defined(__wasm_simd128__)
constexpr size_t widest_pairs = 16;
#else
constexpr size_t widest_pairs = 0;
#endif
template <class V>
constexpr bool multiplies_pairs = sizeof(V) >= 16 && sizeof(V) <= widest_pairs;

// Each lane of `a` and `b` is two int16_t. Adds both of their products.
template <class V>
TW_INLINE void add_pair_products(V& sum, V a, V b) {
  V total = sum;
#if defined(__AVX512VNNI__)
  TW_ACCUMULATE("vpdpwssd", "v", total, a, b);
#elif defined(__AVXVNNI__)
  TW_ACCUMULATE("%{vex%} vpdpwssd", "x", total, a, b);
#elif defined(__SSE2__)
  using Pairs [[maybe_unused]] = Vec<int16_t, 2 * lanes<V>>;
  if constexpr (sizeof(V) == 16) total += (V)__builtin_ia32_pmaddwd128((Pairs)a, (Pairs)b);
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32) total += (V)__builtin_ia32_pmaddwd256((Pairs)a, (Pairs)b);
#endif
#if defined(__AVX512BW__)
  if constexpr (sizeof(V) == 64) {
    __asm__("vpmaddwd %2, %1, %0" : "=v"(total) : "v"(a), "v"(b));
    total += sum;
  }
#endif
#elif defined(__wasm_simd128__)
  total += (V)__builtin_wasm_dot_s_i32x4_i16x8((Vec<int16_t, 8>)a, (Vec<int16_t, 8>)b);
#else
  total += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
  sum = total;
}

// W is int16_t, or a byte that is widened as it is loaded.
template <class V, class W>
TW_INLINE void dot_i16_i16(V& sum, const int16_t& x, const W& w) {
  if constexpr (multiplies_pairs<V>) {
    add_pair_products(sum, spread_group<V>(x), (V)convert<int16_t>(load<2 * lanes<V>>(w)));
  } else {
    dot_portable<2>(sum, x, w);
  }
}

// sum += a * b, where every lane of `a` and `b` fits 16 bits. Either may be a scalar.
template <class V, class A, class B>
TW_INLINE void multiply_add_i16(V& sum, A first, B second) {
  const V a = spread<V>(first), b = spread<V>(second);
#if defined(TW_GCC_MVE)
  if constexpr (sizeof(V) == 16 && lanes<A> == 1) return void(sum = (V)vmlaq_n_s32((int32x4_t)sum, (int32x4_t)b, first));
  if constexpr (sizeof(V) == 16 && lanes<B> == 1) return void(sum = (V)vmlaq_n_s32((int32x4_t)sum, (int32x4_t)a, second));
#endif
#ifdef TW_HVX_INLINE
  if constexpr (hvx::holds<V>) {
    sum = hvx::first_part<V>(Q6_Vw_vmpyieacc_VwVwVh(hvx::whole(sum), hvx::whole(a), hvx::whole(b)));
    return;
  }
#endif
  if constexpr (multiplies_pairs<V>) {
    add_pair_products(sum, a, b & 0xffff);
  } else {
    sum += a * b;
  }
}

#undef TW_ACCUMULATE

}  // namespace
}  // namespace tw
