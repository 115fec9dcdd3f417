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

template <class T, int Count>
struct Lanes {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
template <class V>
using Lane = __remove_cvref(decltype(V{}[0]));
template <class V>
constexpr int count_of = sizeof(V) / sizeof(Lane<V>);

// Whether V belongs in a register. Those have neither floats nor 64-bit lanes, and a few bytes are better off scalar.
template <class V>
constexpr bool holds = __is_integral(Lane<V>) && sizeof(Lane<V>) <= 4 && sizeof(V) >= 8 && sizeof(V) <= bytes;

template <class T, int... Indices>
struct Sequence {};

template <class V, int... Indices>
TW_HVX_INLINE auto picked(V value, Sequence<int, Indices...>) {
  return __builtin_shufflevector(value, value, (Indices < count_of<V> ? Indices : -1)...);
}

// The first `Count` lanes of `value`, which are unspecified where it has fewer.
template <int Count, class V>
TW_HVX_INLINE auto resized(V value) {
  return picked(value, __make_integer_seq<Sequence, int, Count>{});
}

template <class V>
TW_HVX_INLINE Register whole(V value) {
  return (Register)resized<bytes / sizeof(Lane<V>)>(value);
}

template <class V>
TW_HVX_INLINE V first_part(Register value) {
  return resized<count_of<V>>((typename Lanes<Lane<V>, bytes / sizeof(Lane<V>)>::Type)value);
}

// Compilers would convert fewer than 16 bytes through scalar registers.
template <class To, class V>
TW_HVX_INLINE To convert_few(V value) {
  return resized<count_of<V>>(__builtin_convertvector(resized<16>(value), typename Lanes<Lane<To>, 16>::Type));
}

TW_HVX_INLINE Register* line(const void* address, int offset = 0) {
  return (Register*)__builtin_align_down(static_cast<const char*>(address) + offset, bytes);
}

TW_HVX_INLINE int place(const void* address) { return reinterpret_cast<uintptr_t>(address) % bytes; }

// Whether the compiler can see that a vector of `size` bytes here lies in one line.
TW_HVX_INLINE bool in_one_line(const void* address, int size) {
  const bool aligned = reinterpret_cast<uintptr_t>(address) % size == 0;
  return __builtin_constant_p(aligned) && aligned;
}

// The first `count` bytes of a V, one at least. The others are unspecified.
template <class V>
TW_HVX_INLINE V load(const void* address, int count = sizeof(V)) {
  if (in_one_line(address, bytes)) return first_part<V>(*line(address));
  if (in_one_line(address, sizeof(V))) return first_part<V>(Q6_V_vror_VR(*line(address), place(address)));
  return first_part<V>(Q6_V_valign_VVR(*line(address, count - 1), *line(address), place(address)));
}

template <class V>
TW_HVX_INLINE V zero_from(V value, int count) {
  return first_part<V>(Q6_V_vand_QV(Q6_Q_vsetq2_R(count), whole(value)));
}

// The first `count` bytes, one at least.
template <class V>
TW_HVX_INLINE void store(void* address, V value, int count = sizeof(V)) {
  const Register mask = Q6_V_vand_QR(Q6_Q_vsetq2_R(count), -1), zero = Q6_V_vzero();
  if (in_one_line(address, bytes)) return Q6_vmem_QRIV(mask, line(address), whole(value));
  const Register turned = Q6_V_vlalign_VVR(whole(value), whole(value), place(address));
  Q6_vmem_QRIV(Q6_V_vlalign_VVR(mask, zero, place(address)), line(address), turned);
  if (in_one_line(address, sizeof(V))) return;
  Q6_vmem_QRIV(Q6_V_vlalign_VVR(zero, mask, place(address)), line(address, count - 1), turned);
}

// The upper halves of the 64-bit products.
template <class V>
TW_HVX_INLINE V mul_high(V a, V b) {
  const Pair even = Q6_W_vmpye_VwVuh(whole(a), whole(b));
  return first_part<V>(Q6_V_hi_W(Q6_W_vmpyoacc_WVwVh(even, whole(a), whole(b))));
}

// a * b / 2^31, rounded. Clang also takes a product that wraps, and is then shifted right, for one that does not wrap.
template <class V>
TW_HVX_INLINE V rounded_product(V a, V b) {
  const Register even = Q6_Vw_vmpye_VwVuh(whole(a), whole(b));
  return first_part<V>(Q6_Vw_vmpyoacc_VwVwVh_s1_rnd_sat_shift(even, whole(a), whole(b)));
}

}  // namespace hvx
}  // namespace
}  // namespace tw
