// Random numbers from a key and a counter. They use only integers, and so have the same bits on every target.
//
// T is int32_t or a vector of it. "Qn" is a number with n fraction bits.
#pragma once

#include "context.h"
#include "fixed_point.h"

namespace tw {
namespace {

inline void read_seed(int32_t* key, const tw_context& context) {
  key[0] = static_cast<int32_t>(static_cast<uint32_t>(context.seed));
  key[1] = static_cast<int32_t>(static_cast<uint32_t>(context.seed >> 32));
}

// The first word of Threefry-2x32 with 20 rounds (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3").
template <class T>
inline T threefry(T counter, T stream, T low_key, T high_key) {
  using Word = Like<uint32_t, T>;
  constexpr int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const Word keys[3] = {bits<Word>(low_key), bits<Word>(high_key), bits<Word>(low_key ^ high_key ^ 0x1BD11BDA)};
  Word first = bits<Word>(counter) + keys[0], second = bits<Word>(stream) + keys[1];
  TW_UNROLL for (uint32_t group = 1; group <= 5; ++group) {
    TW_UNROLL for (int round = 0; round < 4; ++round) {
      const int rotation = rotations[(group - 1) % 2][round];
      first += second;
      second = (second << rotation | second >> (32 - rotation)) ^ first;
    }
    first += keys[group % 3];
    second += keys[(group + 1) % 3] + group;
  }
  return bits<T>(first);
}

// A standard normal number in Q26, from two random words: sqrt(-2 ln u) sin(pi t), with t from -1/2 to 1/2.
template <class T>
inline T box_muller(T radius_bits, T angle) {
  const T radius = fixed_sqrt<T>((31 << 26) - fixed_log2<T>((radius_bits & INT32_MAX) | 1), fixed::all<T>(15));
  const T sine = fixed::polynomial(mul_high(angle, angle), 24617063, -189127857, 805978453, -1633299391, 992927361);
  return mul_high(radius, T(mul_high(sine, angle) * 4));
}

}  // namespace
}  // namespace tw
