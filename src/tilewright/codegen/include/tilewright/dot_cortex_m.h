// The dot products of Cortex-M processors, whose accumulators are scalars. Elsewhere they are portable loops.
//
// Each computes a register tile over a run of groups of G bytes. For g < Groups, i < Rows, j < Columns and q < G:
//
//   sum[i * SumRow + j * SumColumn] += x[g * XGroup + i * XRow + q] * w[g * WGroup + j * G + q]
//
// The weights are constants, so each of their groups is aligned to a word. The loops and the addresses are spelled
// out, so that GCC and Clang make the same instructions of them.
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

// Stands for a vector of sums while each of its lanes is in a scalar register.
template <int Lanes>
struct ScalarLanes {
  using Vector = Vec<int32_t, Lanes>;
  int32_t lane[Lanes];

  TW_INLINE int32_t& operator[](int l) { return lane[l]; }
  TW_INLINE void operator=(Vector value) {
    TW_UNROLL for (int l = 0; l < Lanes; ++l) lane[l] = value[l];
  }
  TW_INLINE void operator+=(Vector value) { *this = joined() + value; }
  TW_INLINE Vector joined() const {
#if defined(TW_GCC_MVE)
    if constexpr (Lanes == 4) {
      Vector result;
      __asm__("vmov %e0, %1, %2\n\tvmov %f0, %3, %4"
              : "=w"(result) : "r"(lane[0]), "r"(lane[1]), "r"(lane[2]), "r"(lane[3]));
      return result;
    }
#endif
    return gather<Lanes>([&](int l) { return lane[l]; });
  }
};

// Keeps the compiler from knowing a value. It would give each address a register of its own, and unroll short loops.
template <class T>
TW_INLINE void hide([[maybe_unused]] T& value) {
#if defined(__ARM_FEATURE_SIMD32)
  __asm__("" : "+r"(value));
#endif
}

// Calls `body(size<i>)` for each i from First up to Stop.
template <int First, int Stop, class Body>
TW_INLINE void unrolled(const Body& body) {
  if constexpr (First < Stop) {
    body(size<First>);
    unrolled<First + 1, Stop>(body);
  }
}

// Calls `add(x, w, size<g>)` for each group, up to `Most` times before the pointers move on.
template <int Groups, int Most, int XGroup, int WGroup, class Add>
TW_INLINE void for_each_group(const int8_t* x, const int8_t* w, const Add& add) {
  if constexpr (Most > 2 && Groups % Most && Groups > Most + 1) {
    for_each_group<Groups, Most - 1, XGroup, WGroup>(x, w, add);
  } else {
    constexpr int step = Groups > Most + 1 ? Most : Groups;
    int left = Groups / step;
    if constexpr (Groups > step) hide(left);
    do {
      hide(x), hide(w);
      unrolled<0, step>([&](auto g) TW_TILE { add(x, w, g); });
      x += step * XGroup, w += step * WGroup;
    } while (--left);
    if constexpr (Groups % step) add(x, w, size<0>);
  }
}

template <int G>
TW_INLINE void dot_one_by_one(int32_t& sum, const int8_t* x, const int8_t* w) {
  TW_UNROLL for (int q = 0; q < G; ++q) sum += x[q] * w[q];
}

#if defined(__ARM_FEATURE_SIMD32)
TW_INLINE int32_t word_at(const void* address) {
  int32_t word;
  __builtin_memcpy(&word, address, sizeof word);
  return word;
}

TW_INLINE int32_t odd_bytes(uint32_t word) {
#if defined(__clang__)
  return __sxtb16(static_cast<int32_t>(word >> 8 | word << 24));
#else
  __asm__("sxtb16 %0, %1, ror #8" : "=r"(word) : "r"(word));  // GCC would rotate by an instruction of its own
  return static_cast<int32_t>(word);
#endif
}

// The even bytes and the odd ones are each widened to a pair of halfwords.
TW_INLINE void add_word_products(int32_t& sum, int32_t a, int32_t b) {
  sum = __smlad(odd_bytes(a), odd_bytes(b), __smlad(__sxtb16(a), __sxtb16(b), sum));
  __asm__ volatile("" : "+r"(sum));  // The products stay in their order, which needs the fewest registers.
}
#endif

// G is 4.
template <int Groups, int Rows, int Columns, int XGroup, int XRow, int WGroup, int SumRow, int SumColumn>
TW_INLINE void dot_i8_i8_scalar(int32_t& sum, const int8_t& inputs, const int8_t& weights) {
  for_each_group<Groups, 2, XGroup, WGroup>(&inputs, &weights, [&](auto x, auto w, auto group) TW_TILE {
    constexpr int g = decltype(group){}[0];
#if defined(__ARM_FEATURE_SIMD32)
    int32_t words[Columns], rows[Rows];
    unrolled<0, Rows * Columns>([&](auto place) TW_TILE {
      constexpr int i = place[0] / Columns, j = place[0] % Columns, offset = g * WGroup + 4 * j;
      if constexpr (j == 0) rows[i] = word_at(x + g * XGroup + i * XRow);
      if constexpr (i == 0 && j % 2 == 0 && j + 1 < Columns && offset >= 0 && offset <= 1020) {
        __asm__ volatile("ldrd %0, %1, [%2, %3]" : "=&r"(words[j]), "=&r"(words[j + 1]) : "r"(w), "i"(offset));
      } else if constexpr (i == 0 && j % 2 == 0) {
        words[j] = word_at(w + offset);
        if constexpr (j + 1 < Columns) words[j + 1] = word_at(w + offset + 4);
      }
      add_word_products((&sum)[i * SumRow + j * SumColumn], rows[i], words[j]);
    });
#else
    TW_UNROLL for (int i = 0; i < Rows; ++i) {
      TW_UNROLL for (int j = 0; j < Columns; ++j) {
        dot_one_by_one<4>((&sum)[i * SumRow + j * SumColumn], x + g * XGroup + i * XRow, w + g * WGroup + 4 * j);
      }
    }
#endif
  });
}

#if defined(__ARM_FEATURE_MVE)
// The G bytes at `base + Offset`, in lanes that fill a vector. With `Aligned`, the address is that of a word.
template <int G, int Offset, bool Aligned>
TW_INLINE int32x4_t load_group(const int8_t* base) {
#if defined(__clang__)
  if constexpr (G == 8) return (int32x4_t)vldrbq_s16(base + Offset);
  return Aligned ? vld1q_s32(reinterpret_cast<const int32_t*>(base + Offset)) : (int32x4_t)vld1q_s8(base + Offset);
#else
  if constexpr (Offset < 0 || Offset > (G == 16 && Aligned ? 508 : 127)) {  // the most that the instruction can add
    return load_group<G, 0, Aligned>(base + Offset);
  } else {
    int32x4_t group;
    const auto& bytes = *reinterpret_cast<const int8_t(*)[1024]>(base);
#define TW_LOAD(name, registers) __asm__(name " %q0, [%1, %2]" : "=w"(group) : registers(base), "i"(Offset), "m"(bytes))
    if constexpr (G == 8) TW_LOAD("vldrb.s16", "l");  // A load that widens takes only the first eight.
    if constexpr (G == 16 && Aligned) TW_LOAD("vldrw.32", "r");
    if constexpr (G == 16 && !Aligned) TW_LOAD("vldrb.8", "r");
#undef TW_LOAD
    return group;
  }
#endif
}

template <int G>
TW_INLINE void add_across(int32_t& sum, int32x4_t a, int32x4_t b) {
  const bool is_first = __builtin_constant_p(sum) && sum == 0;
  if constexpr (G == 8) {
    sum = is_first ? vmladavq_s16((int16x8_t)a, (int16x8_t)b) : vmladavaq_s16(sum, (int16x8_t)a, (int16x8_t)b);
  } else {
    sum = is_first ? vmladavq_s8((int8x16_t)a, (int8x16_t)b) : vmladavaq_s8(sum, (int8x16_t)a, (int8x16_t)b);
  }
}
#endif

template <int G, int Groups, int Rows, int Columns, int XGroup, int XRow, int WGroup, int SumRow, int SumColumn>
TW_INLINE void dot_across(int32_t& sum, const int8_t& inputs, const int8_t& weights) {
  for_each_group<Groups, 8, XGroup, WGroup>(&inputs, &weights, [&](const int8_t* x, const int8_t* w, auto group) TW_TILE {
#if defined(__ARM_FEATURE_MVE)
    int32x4_t row{};
#endif
    unrolled<0, Rows * Columns>([&](auto place) TW_TILE {
      constexpr int g = decltype(group){}[0], i = place[0] / Columns, j = place[0] % Columns;
      constexpr int x_offset = g * XGroup + i * XRow, w_offset = g * WGroup + j * G;
      int32_t& total = (&sum)[i * SumRow + j * SumColumn];
#if defined(__ARM_FEATURE_MVE)
      if constexpr (j == 0) row = load_group<G, x_offset, false>(x);
      add_across<G>(total, row, load_group<G, w_offset, true>(w));
#else
      dot_one_by_one<G>(total, x + x_offset, w + w_offset);
#endif
    });
  });
}

// G is 16.
template <int... Shape>
TW_INLINE void dot_i8_i8_across(int32_t& sum, const int8_t& x, const int8_t& w) {
  dot_across<16, Shape...>(sum, x, w);
}

// G is 8, for short sums.
template <int... Shape>
TW_INLINE void dot_i8_i8_across_8(int32_t& sum, const int8_t& x, const int8_t& w) {
  dot_across<8, Shape...>(sum, x, w);
}

}  // namespace
}  // namespace tw
