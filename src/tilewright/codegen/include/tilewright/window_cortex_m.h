// The register tiles of depthwise convolutions on Cortex-M processors. Elsewhere they are portable loops.
#pragma once

#include "dot_cortex_m.h"

namespace tw {
namespace {

// An element, and with `Paired` the one `next` elements after it too, as the halfwords of a word.
template <bool Paired>
TW_INLINE int32_t halfwords(const int8_t* first, int next) {
  int32_t word = *first;
  if constexpr (Paired) {
#if defined(__ARM_FEATURE_SIMD32) && !defined(__clang__)
    __asm__("pkhbt %0, %1, %2, lsl #16" : "=r"(word) : "r"(word), "r"(int32_t{first[next]}));
#else
    word = static_cast<int32_t>((word & 0xffff) | static_cast<uint32_t>(first[next]) << 16);
#endif
  }
  return word;
}

template <bool Paired>
TW_INLINE void add_halfword_products(int32_t& sum, int32_t a, int32_t b) {
#if defined(__ARM_FEATURE_SIMD32)
  // These stay in their order, which needs the fewest registers.
  if constexpr (Paired) __asm__ volatile("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b));
  if constexpr (!Paired) __asm__ volatile("mla %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b));
#else
  sum += Paired ? int16_t(a) * int16_t(b) + (a >> 16) * (b >> 16) : a * b;
#endif
}

// One row of `window_i8`, or with `Paired` two. Each column of the inputs is loaded once, for all results that read it.
template <bool Paired, int Taps, int Count, int XRow, int XTap, int Step, int WRow, int WTap>
TW_INLINE void add_window_rows(int32_t* sum, const int8_t* x, const int8_t* w) {
  int32_t weights[Taps];
  TW_UNROLL for (int s = 0; s < Taps; ++s) weights[s] = halfwords<Paired>(w + s * WTap, WRow);
  TW_UNROLL for (int column = 0; column < (Count - 1) * Step + Taps; ++column) {
    const int32_t inputs = halfwords<Paired>(x + column * XTap, XRow);
    TW_UNROLL for (int s = 0; s < Taps; ++s) {
      const int start = column - s;
      if (start >= 0 && start % Step == 0 && start / Step < Count) {
        add_halfword_products<Paired>(sum[start / Step], inputs, weights[s]);
      }
    }
  }
}

// The bytes at `address`, widened to the lanes of V. The address then moves on by `Step`.
template <class V, int Step>
TW_INLINE V next_lanes(const int8_t*& address) {
  V result;
#if defined(__ARM_FEATURE_MVE)
  if constexpr (sizeof(V) == 16 && Step != 0 && Step >= -127 && Step <= 127) {
    __asm__ volatile("vldrb.s32 %q0, [%1], %2" : "=w"(result), "+l"(address) : "i"(Step));
    return result;
  } else if constexpr (sizeof(V) == 16) {
    __asm__ volatile("vldrb.s32 %q0, [%1]" : "=w"(result) : "l"(address));
    if constexpr (Step != 0) hide(address += Step);
    return result;
  }
#endif
  result = load_as<int32_t, lanes<V>>(*address);
  address += Step;
  return result;
}

template <class V>
TW_INLINE void add_lane_products(V& sum, V a, V b) {
  sum += a * b;
#if defined(__ARM_FEATURE_MVE)
  if constexpr (sizeof(V) == 16) __asm__ volatile("" : "+w"(sum));  // before the next load, which needs the register
#endif
}

// Neighbouring results of one channel of a depthwise convolution. `smlad` takes two rows of the window at once.
//
//   sum[i] += x[r * XRow + (i * Step + s) * XTap] * w[r * WRow + s * WTap]   for r < Rows, s < Taps and i < Count
template <int Rows, int Taps, int Count, int XRow, int XTap, int Step, int WRow, int WTap>
TW_INLINE void window_i8(int32_t& sum, const int8_t& x, const int8_t& w) {
  TW_ROLLED for (int r = 0; r + 1 < Rows; r += 2) {
    add_window_rows<true, Taps, Count, XRow, XTap, Step, WRow, WTap>(&sum, &x + r * XRow, &w + r * WRow);
  }
  if constexpr (constexpr int r = Rows - 1; Rows % 2) {
    add_window_rows<false, Taps, Count, XRow, XTap, Step, WRow, WTap>(&sum, &x + r * XRow, &w + r * WRow);
  }
}

// The same for a vector of neighbouring channels, which are contiguous in `x` and in `w`.
template <int Rows, int Taps, int Count, int XRow, int XTap, int Step, int WRow, int WTap, class V, IfVector<V> = 0>
TW_INLINE void window_i8(V& first_sum, const int8_t& first_x, const int8_t& first_w) {
  V* const sum = &first_sum;
  const int8_t *row = &first_x, *w = &first_w;
  const auto add_row = [&]() TW_TILE {
    constexpr int last_step = WRow - (Taps - 1) * WTap;
    V weights[Taps];
    if constexpr (Count + Taps + 2 <= 8 && Step < Taps) {  // Helium's registers hold the weights of a row.
      unrolled<0, Taps>([&](auto s) TW_TILE { weights[s[0]] = next_lanes<V, s[0] + 1 < Taps ? WTap : last_step>(w); });
      const int8_t* x = row;
      constexpr int columns = (Count - 1) * Step + Taps;
      unrolled<0, columns>([&](auto column) TW_TILE {
        const V inputs = next_lanes<V, column[0] + 1 < columns ? XTap : 0>(x);
        TW_UNROLL for (int s = 0; s < Taps; ++s) {
          const int start = column[0] - s;
          if (start >= 0 && start % Step == 0 && start / Step < Count) {
            add_lane_products(sum[start / Step], inputs, weights[s]);
          }
        }
      });
    } else {
      unrolled<0, Taps>([&](auto s) TW_TILE {
        const V weight = next_lanes<V, s[0] + 1 < Taps ? WTap : last_step>(w);
        const int8_t* x = row + s[0] * XTap;
        unrolled<0, Count>([&](auto i) TW_TILE {
          add_lane_products(sum[i[0]], next_lanes<V, i[0] + 1 < Count ? Step * XTap : 0>(x), weight);
        });
      });
    }
    row += XRow;
  };
  __asm__ volatile("" : : : "memory");  // The compiler does not see the loads, and must move no store across them.
  if constexpr (Rows * Taps <= 9) {
    TW_UNROLL for (int r = 0; r < Rows; ++r) add_row();
  } else {
    TW_ROLLED for (int r = 0; r < Rows; ++r) add_row();
  }
  __asm__ volatile("" : : : "memory");
}

}  // namespace
}  // namespace tw
