// Exact arithmetic on scalars and vectors, defined for every input: nothing here traps or is undefined.
#pragma once

#include "compared.h"

namespace tw {
namespace {

constexpr float infinity = __builtin_inff();
constexpr float not_a_number = __builtin_nanf("");

template <class T>
constexpr T highest = is_signed<T> ? T(~uint64_t{0} >> (65 - 8 * sizeof(T))) : T(~uint64_t{0});
template <class T>
constexpr T lowest = is_signed<T> ? T(~highest<T>) : T(0);

// Whether V is a vector of 16 bytes whose lanes have the type T.
template <class V, class T>
constexpr bool is_vector_of = sizeof(V) == 16 && is_same<Lane<V>, T>;

// The result is NaN if either operand is. One operand may be a scalar and the other a vector.
template <class A, class B>
TW_INLINE constexpr auto min(A a, B b) {
  if constexpr (lanes<A> == 1 && lanes<B> == 1) {
    return b < a || b != b ? b : a;
#if defined(TW_GCC_MVE)
  } else if constexpr (is_vector_of<A, int32_t>) {
    return (A)vminq_s32((int32x4_t)a, (int32x4_t)spread<A>(b));
  } else if constexpr (is_vector_of<A, int8_t>) {
    return (A)vminq_s8((int8x16_t)a, (int8x16_t)spread<A>(b));
#endif
  } else if constexpr (lanes<B> == 1) {
    return compared(b) != b ? spread<A>(b) : compared(spread<A>(b)) < a ? spread<A>(b) : a;
  } else {
    return compared(b) != b ? b : compared(b) < spread<B>(a) ? b : spread<B>(a);
  }
}

template <class A, class B>
TW_INLINE constexpr auto max(A a, B b) {
  if constexpr (lanes<A> == 1 && lanes<B> == 1) {
    return b > a || b != b ? b : a;
#if defined(TW_GCC_MVE)
  } else if constexpr (is_vector_of<A, int32_t>) {
    return (A)vmaxq_s32((int32x4_t)a, (int32x4_t)spread<A>(b));
  } else if constexpr (is_vector_of<A, int8_t>) {
    return (A)vmaxq_s8((int8x16_t)a, (int8x16_t)spread<A>(b));
#endif
  } else if constexpr (lanes<B> == 1) {
    return compared(b) != b ? spread<A>(b) : compared(spread<A>(b)) > a ? spread<A>(b) : a;
  } else {
    return compared(b) != b ? b : compared(b) > spread<B>(a) ? b : spread<B>(a);
  }
}

template <class V, class Low, class High>
TW_INLINE V clamp(V x, Low low, High high) {
#if defined(__ARM_FEATURE_SAT) && !defined(__clang__)
  if constexpr (lanes<V> == 1 && sizeof(V) == 4) {
    if (__builtin_constant_p(low) && __builtin_constant_p(high)) {
      if (low == -128 && high == 127) return __builtin_arm_ssat(x, 8);
      if (low == 0 && high == 255) return __builtin_arm_usat(x, 8);
      if (low == -32768 && high == 32767) return __builtin_arm_ssat(x, 16);
    }
  }
#endif
  return min(max(x, low), high);
}

// Stores each 32-bit lane as the nearest value of the type T.
template <class T, class V>
TW_INLINE void store_saturated(T& first, V value) {
#if defined(__ARM_FEATURE_MVE)
  // Unlike a clamp, this keeps no constants in the eight vector registers.
  if constexpr (sizeof(V) == 16 && sizeof(T) == 1 && is_signed<T>) {
    __asm__("vqmovnb.s32 %q0, %q0\n\tvqmovnb.s16 %q0, %q0" : "+w"(value));
    return store_narrowed(first, value);
  }
#endif
  store_narrowed(first, clamp(value, int32_t{lowest<T>}, int32_t{highest<T>}));
}

// Clang gives some of Helium's fixed-point conversions the wrong count of bits, so it must not see a power of two.
TW_INLINE float opaque(float x) {
#if defined(__clang__) && defined(__ARM_FEATURE_MVE)
  __asm__("" : "+r"(x));
#endif
  return x;
}

// Python's min and max: the first operand, unless the second compares as less or greater.
template <class V>
TW_INLINE V lesser(V a, V b) {
  return compared(b) < a ? b : a;
}
template <class V>
TW_INLINE V greater(V a, V b) {
  return compared(b) > a ? b : a;
}

template <class V>
TW_INLINE Lane<V> reduce_add(V value) {
  return reduce(value, [](auto a, auto b) -> decltype(a) { return a + b; });
}
template <class V>
TW_INLINE Lane<V> reduce_mul(V value) {
  return reduce(value, [](auto a, auto b) -> decltype(a) { return a * b; });
}
template <class V>
TW_INLINE Lane<V> reduce_min(V value) {
  return reduce(value, [](auto a, auto b) { return min(a, b); });
}
template <class V>
TW_INLINE Lane<V> reduce_max(V value) {
  return reduce(value, [](auto a, auto b) { return max(a, b); });
}

// The two bfloat16 numbers that the bits of a float hold.
template <class V>
TW_INLINE V low_half(V pair) {
  return bits<V>(bits<Like<uint32_t, V>>(pair) << 16);
}
template <class V>
TW_INLINE V high_half(V pair) {
  return bits<V>(bits<Like<uint32_t, V>>(pair) & 0xffff0000u);
}

template <class V>
TW_INLINE V abs(V x) {
  if constexpr (is_float<Lane<V>> && sizeof(Lane<V>) == 4) {
    return bits<V>(bits<Like<int32_t, V>>(x) & highest<int32_t>);
  } else if constexpr (is_float<Lane<V>>) {
    return bits<V>(bits<Like<int64_t, V>>(x) & highest<int64_t>);
  } else if constexpr (is_signed<Lane<V>>) {
    return x < 0 ? V(-x) : x;
  } else {
    return x;
  }
}

// Rounds toward zero. Dividing by zero gives zero.
template <class T>
TW_INLINE T div(T a, T b) {
  if (b == 0) return 0;
  return is_signed<T> && b == T(-1) ? T(0 - static_cast<uint64_t>(a)) : T(a / b);
}

template <class T>
TW_INLINE T floor_div(T a, T b) {
  const T quotient = div(a, b);
  if constexpr (is_signed<T>) {
    if (b != 0 && b != -1 && a % b != 0 && (a < 0) != (b < 0)) return T(quotient - 1);
  }
  return quotient;
}

// A shift by the width or more, or by a negative amount, shifts everything out.
template <class V>
TW_INLINE V shift_left(V x, V amount) {
  constexpr Lane<V> last = 8 * sizeof(Lane<V>) - 1;
  if constexpr (lanes<V> == 1) {
    return (amount & last) == amount ? V(static_cast<uint64_t>(x) << amount) : V{};
  } else {
    return (amount & last) == amount ? x << (amount & last) : V{};
  }
}

template <class V>
TW_INLINE V shift_right(V x, V amount) {
  constexpr Lane<V> last = 8 * sizeof(Lane<V>) - 1;
  return (amount & last) == amount ? V(x >> (amount & last)) : is_signed<Lane<V>> ? V(x >> last) : V{};
}

// From a float to the integer type T: truncates and saturates, and NaN gives zero.
template <class T, class V>
TW_INLINE Like<T, V> truncate(V x) {
  using Result = Like<T, V>;
  const V high = spread<V>(static_cast<Lane<V>>(highest<T>)), low = spread<V>(static_cast<Lane<V>>(lowest<T>));
  if constexpr (lanes<V> == 1 && sizeof(T) == 8) {
    if (__builtin_expect(x >= low && x < high, 1)) return static_cast<T>(x);
  }
  const V number = select(compared(x) == x, x, V{});
  if constexpr (sizeof(T) < 4 && sizeof(Lane<V>) >= 4) {
    // The limits of a narrow type are exact as floats, and clamping there needs no masks of another width.
    const V raised = select(compared(number) > low, number, low);
    return convert<T>(convert<int32_t>(select(compared(raised) < high, raised, high)));
  } else {
    const auto above = compared(x) >= high, below = compared(x) <= low;
    const Result inside = convert<T>(select(above, V{}, select(below, V{}, number)));
    return select(above, spread<Result>(highest<T>), select(below, spread<Result>(lowest<T>), inside));
  }
}

#if defined(__clang__) && __clang_major__ >= 17
#define TW_ROUNDING(name, builtin)            \
  template <class V>                          \
  TW_INLINE V name(V x) {                     \
    return __builtin_elementwise_##builtin(x); \
  }
#else
#define TW_ROUNDING(name, builtin)                                                                          \
  template <class V>                                                                                        \
  TW_INLINE V name(V x) {                                                                                   \
    using T = Lane<V>;                                                                                      \
    return each_lane([](T v) { return sizeof(T) == 4 ? T(__builtin_##builtin##f(v)) : T(__builtin_##builtin(v)); }, x); \
  }
#endif
TW_ROUNDING(floor, floor)
TW_ROUNDING(ceil, ceil)
#if defined(__hexagon__) || (defined(__arm__) && !defined(__ARM_FEATURE_DIRECTED_ROUNDING))
// These have no instruction for it. Adding 2^23 to a float leaves no fraction bits, and sends ties to even.
template <class V>
TW_INLINE V round(V x) {
  using T = Lane<V>;
  constexpr T whole = sizeof(T) == 4 ? 0x1p23 : 0x1p52;
  const auto nearest = [](T v) {
    const T size = abs(v) < whole ? abs(v) + whole - whole : abs(v);
    return sizeof(T) == 4 ? T(__builtin_copysignf(size, v)) : T(__builtin_copysign(size, v));
  };
  return each_lane(nearest, x);
}
#else
TW_ROUNDING(round, rint)  // ties go to even
#endif
#undef TW_ROUNDING

template <class V>
TW_INLINE V sqrt(V x) {
  using T = Lane<V>;
  return each_lane([](T v) { return sizeof(T) == 4 ? T(__builtin_sqrtf(v)) : T(__builtin_sqrt(v)); }, x);
}

}  // namespace
}  // namespace tw
