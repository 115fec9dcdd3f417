// Copies a row of bytes with its padding. All layers of a microcontroller share this one routine, which saves flash.
//
// It does not call memcpy or memset, since small C libraries move one byte at a time.
#pragma once

#include "array.h"

namespace tw {
namespace {

// Copies `bytes` bytes, or with `Fills` sets them to those of `word`.
template <bool Fills>
TW_INLINE void move_bytes(char* to, const char* from, int bytes, uint32_t word) {
#if defined(__ARM_FEATURE_MVE)
  if constexpr (Fills) {
    __asm__ volatile("vdup.8 q0, %2\n\twlstp.8 lr, %1, 2f\n1:\tvstrb.8 q0, [%0], #16\n\tletp lr, 1b\n2:"
                     : "+r"(to) : "r"(bytes), "r"(word) : "lr", "d0", "d1", "memory");
  } else {
    __asm__ volatile("wlstp.8 lr, %2, 2f\n1:\tvldrb.8 q0, [%1], #16\n\tvstrb.8 q0, [%0], #16\n\tletp lr, 1b\n2:"
                     : "+r"(to), "+r"(from) : "r"(bytes) : "lr", "d0", "d1", "memory");
  }
#else
#if defined(__arm__) && !defined(__ARM_FEATURE_UNALIGNED)
  typedef uint32_t Word __attribute__((may_alias));
  const bool by_words = (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 4 == 0;
#else
  typedef uint32_t Word __attribute__((may_alias, aligned(1)));
  const bool by_words = true;
#endif
  const auto advance = [&](int count) TW_TILE {
    to += count;
    if constexpr (!Fills) from += count;
    __asm__("" : "+r"(to));  // or the compiler would make the loop a call
  };
  char* const end = to + bytes;
  if (by_words) {
    TW_ROLLED for (char* const stop = end - bytes % 16u; to != stop; advance(16)) {
      TW_UNROLL for (int i = 0; i < 4; ++i) ((Word*)to)[i] = Fills ? word : ((const Word*)from)[i];
    }
    TW_ROLLED for (char* const stop = end - bytes % 4u; to != stop; advance(4)) {
      *(Word*)to = Fills ? word : *(const Word*)from;
    }
  }
  TW_ROLLED for (; to != end; advance(1)) *to = Fills ? static_cast<char>(word) : *from;
#endif
}

// Sets `length` bytes: the `count` from `before` on to those at `from`, and the others to `fill`. Without `from`, all.
[[maybe_unused]] TW_LAYER void pad_row(void* row, int length, const void* from, int before, int count, uint8_t fill) {
  char* const to = static_cast<char*>(row);
  const uint32_t word = fill * 0x01010101u;
  if (from) {
    move_bytes<false>(to + before, static_cast<const char*>(from), count, 0);
    move_bytes<true>(to + before + count, nullptr, length - before - count, word);
  }
  move_bytes<true>(to, nullptr, from ? before : length, word);
}

}  // namespace
}  // namespace tw
