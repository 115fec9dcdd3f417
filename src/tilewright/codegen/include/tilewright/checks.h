// The checks of a loop nest, for what Python refuses or 64 bits cannot hold.
#pragma once

#include "arithmetic.h"

#define TW_RARELY(condition) __builtin_expect(condition, 0)
// Compilers do not unroll a loop that has a way out or a run-time stride, though a short one gains as much as any.
#if defined(__clang__)
#define TW_IN_FOURS _Pragma("clang loop unroll_count(4)")
#else
#define TW_IN_FOURS _Pragma("GCC unroll 4")
#endif

namespace tw {
namespace {

// The status of a check that failed in one of several threads. That thread stops, and the others finish their shares.
class Checks {
 public:
  void fail(int status) { __atomic_store_n(&failed, status, __ATOMIC_RELAXED); }
  int status() const { return failed; }

 private:
  int failed = 0;
};

// Whether the first `count` lanes of a mask are true.
template <class V>
TW_INLINE bool all(V mask, int count = lanes<V>) {
  return reduce(blend(V(~mask), V{}, count), [](auto a, auto b) -> decltype(a) { return a | b; }) == 0;
}

// A negative subscript counts from the end. Both functions start with one test, which compilers then make only once.
TW_INLINE bool is_subscript(int64_t index, int64_t extent) {
  return !TW_RARELY(uint64_t(index) >= uint64_t(extent)) || uint64_t(index) + uint64_t(extent) < uint64_t(extent);
}

TW_INLINE int64_t from_either_end(int64_t index, int64_t extent) {
  return TW_RARELY(uint64_t(index) >= uint64_t(extent)) ? index + extent : index;
}

// A loop's bound, limited to -limit..limit.
TW_INLINE int64_t within(int64_t bound, int64_t limit) {
  return TW_RARELY(uint64_t(bound) >= uint64_t(limit)) ? min(max(bound, -limit), limit) : bound;
}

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
