// Transposes tiles of bytes: between up to `Short` long rows and up to 128 short ones. `Short` is a power of two.
//
// Both compute   to[j * to_stride + i] = from[i * from_stride + j]   for i < rows and j < columns.
#pragma once

#include "vector.h"

namespace tw {
namespace {

#ifdef TW_HVX_INLINE
namespace hvx {

// Each pass shuffles pairs of registers together, which moves one bit of the register's number into the byte's.
template <bool Together, int Short>
TW_INLINE void shuffle_pass(Register (&tile)[Short], int distance) {
  for (int pair = 0; pair < Short / 2; ++pair) {
    const int i = pair + (pair & -distance);
    const Register low = tile[i], high = tile[i + distance];
    const Pair both = Together ? Q6_W_vshuff_VVR(high, low, -1) : Q6_W_vdeal_VVR(high, low, -1);
    tile[i] = Q6_V_lo_W(both);
    tile[i + distance] = Q6_V_hi_W(both);
  }
}

TW_INLINE void copy_rows(void* to, int to_stride, const void* from, int from_stride, int rows, int count) {
  char* target = static_cast<char*>(to);
  const char* source = static_cast<const char*>(from);
  if (count < bytes && to_stride == count && from_stride == count) {  // they are one run
    const int all = rows * count, whole = all / bytes * bytes;
    for (int i = 0; i < whole; i += bytes) store(target + i, load<Register>(source + i));
    if (whole < all) store(target + whole, load<Register>(source + whole, all - whole), all - whole);
    return;
  }
  for (int i = 0; i < rows; ++i) store(target + i * to_stride, load<Register>(source + i * from_stride, count), count);
}

}  // namespace hvx
#endif

template <class T>
TW_INLINE void transpose_one_by_one(T* to, int to_stride, const T* from, int from_stride, int rows, int columns) {
  for (int j = 0; j < columns; ++j) {
    for (int i = 0; i < rows; ++i) to[j * to_stride + i] = from[i * from_stride + j];
  }
}

// From long rows to short ones, as from planes to pixels.
template <int Short, class T>
TW_INLINE void interleave(T& to, int to_stride, const T& from, int from_stride, int rows, int columns) {
#ifdef TW_HVX_INLINE
  if (rows <= 0 || columns <= 0) return;
  hvx::Register tile[Short];
  for (int i = 0; i < rows; ++i) tile[i] = hvx::load<hvx::Register>(&from + i * from_stride, columns);
  for (int distance = Short / 2; distance; distance /= 2) hvx::shuffle_pass<true>(tile, distance);
  hvx::copy_rows(&to, to_stride, tile, Short, columns, rows);
#else
  transpose_one_by_one(&to, to_stride, &from, from_stride, rows, columns);
#endif
}

// From short rows to long ones.
template <int Short, class T>
TW_INLINE void deinterleave(T& to, int to_stride, const T& from, int from_stride, int rows, int columns) {
#ifdef TW_HVX_INLINE
  if (rows <= 0 || columns <= 0) return;
  hvx::Register tile[Short];
  hvx::copy_rows(tile, Short, &from, from_stride, rows, columns);
  for (int distance = 1; distance < Short; distance *= 2) hvx::shuffle_pass<false>(tile, distance);
  for (int j = 0; j < columns; ++j) hvx::store(&to + j * to_stride, tile[j], rows);
#else
  transpose_one_by_one(&to, to_stride, &from, from_stride, rows, columns);
#endif
}

}  // namespace
}  // namespace tw
