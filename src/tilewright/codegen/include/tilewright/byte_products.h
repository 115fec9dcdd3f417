// Dot products of the bytes or nibbles within each 32-bit lane, added to `total`. All are exact. No input is -128.
#pragma once

#include "vector.h"

#if defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace tw {
namespace {

template <class V>
TW_INLINE V dot_bytes_portable(V total, V weights, V inputs) {
  using Bits = Like<uint32_t, V>;
  TW_UNROLL for (int shift = 0; shift < 32; shift += 8) {
    total += ((V)((Bits)weights << shift) >> 24) * ((V)((Bits)inputs << shift) >> 24);
  }
  return total;
}

#if defined(__AVX2__)
// Compilers give the builtins of these instructions different names and operand types from version to version.
#if defined(__AVX512VL__) && defined(__AVX512BW__)
#define TW_REGISTER "v"
#else
#define TW_REGISTER "x"
#endif
#define TW_BINARY(name, instruction)                                                          \
  template <class V>                                                                          \
  TW_INLINE V name(V a, V b) {                                                                \
    V result;                                                                                 \
    __asm__(instruction " %2, %1, %0" : "=" TW_REGISTER(result) : TW_REGISTER(a), TW_REGISTER(b)); \
    return result;                                                                            \
  }
TW_BINARY(byte_pair_sums, "vpmaddubsw")  // unsigned times signed
TW_BINARY(short_pair_sums, "vpmaddwd")
TW_BINARY(add_shorts, "vpaddw")
#undef TW_BINARY

#if defined(__AVX512BW__)
template <class V>
constexpr bool multiplies_bytes = sizeof(V) >= 16 && sizeof(V) <= 64;
#else
template <class V>
constexpr bool multiplies_bytes = sizeof(V) == 16 || sizeof(V) == 32;
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define TW_VNNI
template <class V>
TW_INLINE V add_byte_products(V total, V unsigned_bytes, V signed_bytes) {
#if defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
  return total;
}
#endif
#undef TW_REGISTER
#endif

template <class V>
TW_INLINE V dot_bytes(V total, V weights, V inputs) {
#if defined(TW_VNNI)
  if constexpr (multiplies_bytes<V>) {
    // The excess depends only on the weights, so the rows of a tile share it.
    const V offset = spread<V>(static_cast<int32_t>(0x80808080));
    return add_byte_products(total, inputs ^ offset, weights) - add_byte_products(V{}, offset, weights);
  }
#elif defined(__AVX2__)
  if constexpr (multiplies_bytes<V>) {
    // The weights' signs move to the inputs. A pair of products is then at most 2 * 128 * 127, and never saturates.
    using Bytes = Vec<int8_t, sizeof(V)>;
    V magnitudes, moved;
    if constexpr (sizeof(V) == 64) {
      __asm__("vpabsb %1, %0" : "=v"(magnitudes) : "v"(weights));
      moved = (V)((Bytes)weights < 0 ? -(Bytes)inputs : (Bytes)inputs);
    } else {
      __asm__("vpabsb %1, %0" : "=x"(magnitudes) : "x"(weights));
      __asm__("vpsignb %2, %1, %0" : "=x"(moved) : "x"(inputs), "x"(weights));
    }
    return total + short_pair_sums(byte_pair_sums(magnitudes, moved), spread<V>(0x00010001));
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  if constexpr (sizeof(V) == 16) return (V)vdotq_s32((int32x4_t)total, (int8x16_t)weights, (int8x16_t)inputs);
#endif
  return dot_bytes_portable(total, weights, inputs);
}

// The low nibble of each byte of `weights` multiplies `low_inputs`, and the high one `high_inputs`. Up to four calls
// may add to a `total` that starts at zero, and `nibble_total` then gives its value. Until then it may be in two halves.
template <class V>
TW_INLINE V dot_nibbles(V total, V weights, V low_inputs, V high_inputs) {
  const V low = weights & 0x0f0f0f0f, high = (weights >> 4) & 0x0f0f0f0f;
#if defined(TW_VNNI)
  if constexpr (multiplies_bytes<V>) {
    return add_byte_products(add_byte_products(total, low, low_inputs), high, high_inputs);
  }
#elif defined(__AVX2__)
  if constexpr (multiplies_bytes<V>) {
    return add_shorts(add_shorts(total, byte_pair_sums(low, low_inputs)), byte_pair_sums(high, high_inputs));
  }
#endif
  return dot_bytes(dot_bytes(total, low, low_inputs), high, high_inputs);
}

template <class V>
TW_INLINE V nibble_total(V total) {
#if defined(__AVX2__) && !defined(TW_VNNI)
  if constexpr (multiplies_bytes<V>) return short_pair_sums(total, spread<V>(0x00010001));
#endif
  return total;
}

#undef TW_VNNI

}  // namespace
}  // namespace tw
