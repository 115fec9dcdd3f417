// Transposes blocks of 4-byte elements, a square of vector registers at a time.
#pragma once

#include "vector.h"

namespace tw {
namespace {

#if defined(__AVX__)
constexpr int widest_square = 8;
#else
constexpr int widest_square = 4;
#endif

constexpr ptrdiff_t far_stride = 512;  // elements

// Transposes four rows of four lanes. Rows of eight lanes hold two such squares side by side.
template <class V>
TW_INLINE void transpose_fours(V& a, V& b, V& c, V& d) {
  const auto low = [](V x, V y) TW_TILE {
    if constexpr (lanes<V> == 4) return shuffled<0, 4, 1, 5>(x, y);
    else return shuffled<0, 8, 1, 9, 4, 12, 5, 13>(x, y);
  };
  const auto high = [](V x, V y) TW_TILE {
    if constexpr (lanes<V> == 4) return shuffled<2, 6, 3, 7>(x, y);
    else return shuffled<2, 10, 3, 11, 6, 14, 7, 15>(x, y);
  };
  const V ac_low = low(a, c), ac_high = high(a, c), bd_low = low(b, d), bd_high = high(b, d);
  a = low(ac_low, bd_low), b = high(ac_low, bd_low), c = low(ac_high, bd_high), d = high(ac_high, bd_high);
}

template <int Side, class T>
TW_INLINE void transpose_square(T* to, ptrdiff_t to_stride, const T* from, ptrdiff_t from_stride) {
  Vec<T, Side> rows[Side];
  TW_UNROLL for (int i = 0; i < Side; ++i) rows[i] = load<Side>(from[i * from_stride]);
  TW_UNROLL for (int i = 0; i < Side; i += 4) transpose_fours(rows[i], rows[i + 1], rows[i + 2], rows[i + 3]);
  TW_UNROLL for (int j = 0; j < 4; ++j) {
    if constexpr (Side == 4) {
      store(to[j * to_stride], rows[j]);
    } else {
      store(to[j * to_stride], shuffled<0, 1, 2, 3, 8, 9, 10, 11>(rows[j], rows[j + 4]));
      store(to[(j + 4) * to_stride], shuffled<4, 5, 6, 7, 12, 13, 14, 15>(rows[j], rows[j + 4]));
    }
  }
}

// to[j * to_stride + i] = from[i * from_stride + j]   for i < rows and j < columns.
// The last square along each side is moved back to fit, and so repeats a part of the one before it.
template <int Side = widest_square, class T>
TW_INLINE void transpose(T& to, ptrdiff_t to_stride, const T& from, ptrdiff_t from_stride, int rows, int columns) {
  static_assert(sizeof(T) == 4);
  T* const target = &to;
  const T* const source = &from;
  if (rows >= Side && columns >= Side) {
    TW_ROLLED for (int column = 0; column < columns; column += Side) {
      const int j = column + Side <= columns ? column : columns - Side;
      TW_ROLLED for (int row = 0; row < rows; row += Side) {
        const int i = row + Side <= rows ? row : rows - Side;
        TW_UNROLL for (int n = 0; n < Side; n += 2) {
          // Each square has its own rows, too many for the processor to follow. Two squares share a line.
          if (from_stride > far_stride) prefetch(source[(i + n + column / Side % 2) * from_stride + j], columns);
          if (to_stride > far_stride) prefetch(target[(j + n + row / Side % 2) * to_stride + i], rows);
        }
        transpose_square<Side>(target + j * to_stride + i, to_stride, source + i * from_stride + j, from_stride);
      }
    }
  } else if constexpr (Side > 4) {
    transpose<Side / 2>(to, to_stride, from, from_stride, rows, columns);
  } else {
    TW_ROLLED for (int j = 0; j < columns; ++j) {
      TW_ROLLED for (int i = 0; i < rows; ++i) target[j * to_stride + i] = source[i * from_stride + j];
    }
  }
}

}  // namespace
}  // namespace tw
