// Every comparison that may be of float vectors is written `compared(a) < b`. For Helium, GCC 12 compares only their
// first lanes, so there `compared` gives a type with its own operators.
#pragma once

#include "vector.h"

namespace tw {
namespace {

template <class V>
TW_INLINE constexpr V compared(V value) {
  return value;
}

#if defined(TW_GCC_MVE)
struct ComparedFloats {
  using Floats = Vec<float, 4>;
  using Mask = Vec<int32_t, 4>;
  Floats value;

  TW_INLINE ComparedFloats(Floats all) : value(all) {}
  TW_INLINE ComparedFloats(float each) : value{each, each, each, each} {}
};

#if __ARM_FEATURE_MVE & 2
// Helium's `lt` and `le` hold for NaN, so their operands are exchanged.
#define TW_COMPARE(condition, symbol, a, b)                                       \
  __asm__("vcmp.f32 " condition ", %q1, %q2\n\tvpsel %q0, %q3, %q4"               \
          : "=w"(mask) : "w"(a), "w"(b), "w"(~ComparedFloats::Mask{}), "w"(ComparedFloats::Mask{}) : "p0")
#else
#define TW_COMPARE(condition, symbol, a, b) \
  for (int i = 0; i < 4; ++i) mask[i] = a[i] symbol b[i] ? -1 : 0
#endif
#define TW_COMPARISON(name, condition, symbol, first, second)                             \
  TW_INLINE ComparedFloats::Mask operator name(ComparedFloats left, ComparedFloats right) { \
    ComparedFloats::Mask mask{};                                                          \
    TW_COMPARE(condition, symbol, first.value, second.value);                             \
    return mask;                                                                          \
  }
TW_COMPARISON(==, "eq", ==, left, right)
TW_COMPARISON(!=, "ne", !=, left, right)
TW_COMPARISON(>, "gt", >, left, right)
TW_COMPARISON(>=, "ge", >=, left, right)
TW_COMPARISON(<, "gt", >, right, left)
TW_COMPARISON(<=, "ge", >=, right, left)
#undef TW_COMPARISON
#undef TW_COMPARE

TW_INLINE ComparedFloats compared(Vec<float, 4> value) { return value; }
#endif

}  // namespace
}  // namespace tw
