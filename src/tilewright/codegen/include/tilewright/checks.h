// The checks of a loop nest, for what Python refuses or 64 bits cannot hold.
#pragma once

#include "arithmetic.h"

namespace tw {
namespace {

// The status of the first check that failed. The loops run on to their end, which is safe because no arithmetic traps
// and no subscript depends on data. Threads may share it: whichever fails first had only right values to work on.
class Checks {
 public:
  // `valid` is a bool or a mask, of which the first `count` lanes are in use.
  template <class V>
  TW_INLINE void require(V valid, int status, int count = lanes<V>) {
    if (__builtin_expect(any_false(valid, count), 0) && !__atomic_load_n(&first, __ATOMIC_RELAXED)) {
      __atomic_store_n(&first, status, __ATOMIC_RELAXED);
    }
  }

  int status() const { return first; }

 private:
  template <class V>
  TW_INLINE static bool any_false(V valid, int count) {
    if constexpr (lanes<V> == 1) {
      return !valid && count > 0;
    } else {
      return reduce(blend(V(~valid), V{}, count), [](auto a, auto b) -> decltype(a) { return a | b; }) != 0;
    }
  }

  int first = 0;
};

template <class T>
TW_INLINE bool add_fits(T a, T b) {
  return !__builtin_add_overflow(a, b, &a);
}

template <class T>
TW_INLINE bool sub_fits(T a, T b) {
  return !__builtin_sub_overflow(a, b, &a);
}

template <class T>
TW_INLINE bool mul_fits(T a, T b) {
  return !__builtin_mul_overflow(a, b, &a);
}

template <class T>
TW_INLINE bool shift_left_fits(T x, T count) {
  return count < 0 || shift_right(shift_left(x, count), count) == x;
}

template <class T>
inline bool pow_fits(T base, T exponent) {
  if (-1 <= base && base <= 1) return true;
  for (T power = 1; exponent > 0; --exponent) {
    if (__builtin_mul_overflow(power, base, &power)) return false;
  }
  return true;
}

}  // namespace
}  // namespace tw
