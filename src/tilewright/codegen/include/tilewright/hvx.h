// Hexagon's HVX, for the operations on short vectors that compilers translate badly.
//
// A register has 128 bytes, and memory is accessed in aligned lines of that size. A shorter vector lives in the first
// bytes of a register, and moving one touches only the one or two lines that hold its bytes.
#pragma once

#include <hvx_hexagon_protos.h>
#include <stddef.h>
#include <stdint.h>

#define TW_HVX_INLINE inline __attribute__((always_inline))

namespace tw {
namespace {
namespace hvx {

constexpr int bytes = 128;
typedef long Register __attribute__((vector_size(bytes), aligned(bytes), may_alias));
typedef long Pair __attribute__((vector_size(2 * bytes), aligned(bytes)));

// Compilers keep still shorter vectors in scalar registers.
template <class V>
constexpr bool holds = sizeof(V) >= 16 && sizeof(V) <= bytes;

template <class T, int Count>
struct Lanes {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
template <class V>
using Lane = __remove_cvref(decltype(V{}[0]));
template <class T, int... Indices>
struct Sequence {};

// The first lanes of `value`, and unspecified ones after those that it has.
template <class V, int... Indices>
TW_HVX_INLINE auto resized(V value, Sequence<int, Indices...>) {
  constexpr int count = sizeof(V) / sizeof(Lane<V>);
  return __builtin_shufflevector(value, value, (Indices < count ? Indices : -1)...);
}

template <class V>
TW_HVX_INLINE Register whole(V value) {
  return (Register)resized(value, __make_integer_seq<Sequence, int, bytes / sizeof(Lane<V>)>{});
}

template <class V>
TW_HVX_INLINE V first_part(Register value) {
  using Whole = typename Lanes<Lane<V>, bytes / sizeof(Lane<V>)>::Type;
  return resized((Whole)value, __make_integer_seq<Sequence, int, sizeof(V) / sizeof(Lane<V>)>{});
}

TW_HVX_INLINE Register* line(const void* address, int offset = 0) {
  return (Register*)__builtin_align_down(static_cast<const char*>(address) + offset, bytes);
}

TW_HVX_INLINE int place(const void* address) { return reinterpret_cast<uintptr_t>(address) % bytes; }

// `count` bytes, from 1 to 128, and unspecified ones after them.
TW_HVX_INLINE Register load(const void* address, int count) {
  return Q6_V_valign_VVR(*line(address, count - 1), *line(address), place(address));
}

TW_HVX_INLINE Register zero_from(Register value, int count) { return Q6_V_vand_QV(Q6_Q_vsetq2_R(count), value); }

// The first `count` bytes, from 1 to 128.
TW_HVX_INLINE void store(void* address, Register value, int count) {
  const Register mask = Q6_V_vand_QR(Q6_Q_vsetq2_R(count), -1), zero = Q6_V_vzero();
  const Register turned = Q6_V_vlalign_VVR(value, value, place(address));
  Q6_vmem_QRIV(Q6_V_vlalign_VVR(mask, zero, place(address)), line(address), turned);
  Q6_vmem_QRIV(Q6_V_vlalign_VVR(zero, mask, place(address)), line(address, count - 1), turned);
}

// The upper halves of the 64-bit products.
template <class V>
TW_HVX_INLINE V mul_high(V a, V b) {
  const Pair even = Q6_W_vmpye_VwVuh(whole(a), whole(b));
  return first_part<V>(Q6_V_hi_W(Q6_W_vmpyoacc_WVwVh(even, whole(a), whole(b))));
}

}  // namespace hvx
}  // namespace
}  // namespace tw
