// Short vectors, on the vector extension of GCC and Clang. The same code serves AVX2, AVX-512 and NEON.
//
// Arithmetic operators work on vectors, and mix with scalars of the lane type. A comparison gives a mask: a vector of
// integers as wide as the operands, with all bits set where it holds. Functions with a `count` touch only that many
// lanes of memory, and fill the others with zero.
#pragma once

#include "array.h"

#if defined(__HVX__) && __HVX_LENGTH__ == 128 && __has_include("hvx.h")
#include "hvx.h"
#endif
#if defined(__ARM_FEATURE_MVE) && !defined(__clang__)
#define TW_GCC_MVE  // GCC finds few of Helium's instructions by itself
#include <arm_mve.h>
#endif

namespace tw {
namespace {

template <class T, int Lanes>
struct VecOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T, int Lanes>
using Vec = typename VecOf<T, Lanes>::Type;

template <class T>
struct Plain {
  using Type = T;
};
template <class T>
struct Plain<const T> : Plain<T> {};
template <class T>
struct Plain<T&> : Plain<T> {};
template <class T>
struct Plain<T&&> : Plain<T> {};

// Describes scalars and vectors alike, so that one function can serve both.
template <class V, class = void>
struct Traits {
  using Lane = V;
  static constexpr int lanes = 1;
  template <class T>
  using Like = T;
};
template <class V>
struct Traits<V, decltype(void(V{}[0]))> {
  using Lane = typename Plain<decltype(V{}[0])>::Type;
  static constexpr int lanes = sizeof(V) / sizeof(Lane);
  template <class T>
  using Like = Vec<T, lanes>;
};
template <class V>
using Lane = typename Traits<V>::Lane;
template <class V>
constexpr int lanes = Traits<V>::lanes;
// As many lanes as V has, of type T.
template <class T, class V>
using Like = typename Traits<V>::template Like<T>;
// Keeps a template for vectors from taking an int where int32_t is a long.
template <class V>
using IfVector = decltype(void(V{}[0]), 0);

template <class T>
constexpr bool is_float = T(0.5) != T(0) && T(0.5) != T(1);
template <class T>
constexpr bool is_signed = T(-1) < T(1);
template <class A, class B>
constexpr bool is_same = __is_same(A, B);

template <class To, class From>
TW_INLINE To bits(From value) {
  return __builtin_bit_cast(To, value);
}

// A scalar in every lane of V. A vector is passed through.
template <class V, class T>
TW_INLINE V spread(T value) {
  if constexpr (lanes<T> == lanes<V>) {
    return static_cast<V>(value);
  } else {
    return static_cast<Lane<V>>(value) - V{};  // subtracting keeps the sign of -0.0, which adding would lose
  }
}

template <int Lanes, class T>
TW_INLINE Vec<T, Lanes> splat(T value) {
  return spread<Vec<T, Lanes>>(value);
}
template <int Lanes>
TW_INLINE Vec<int32_t, Lanes> splat(int value) {
  return spread<Vec<int32_t, Lanes>>(value);
}

#if !defined(__clang__)
// GCC converts lane by lane between integers whose widths differ more than twofold, and by halves otherwise.
template <class T, class V>
TW_INLINE Like<T, V> widen(V value) {
  using Result = Like<T, V>;
  constexpr bool from_bytes = sizeof(Lane<V>) == 1 && is_signed<Lane<V>>;
#if defined(__AVX512BW__)
  if constexpr (from_bytes && sizeof(T) == 4 && lanes<V> == 16) {
    return (Result)__builtin_ia32_pmovsxbd512_mask((Vec<char, 16>)value, Vec<int, 16>{}, 0xffff);
  }
  if constexpr (from_bytes && sizeof(T) == 2 && lanes<V> == 32) {
    return (Result)__builtin_ia32_pmovsxbw512_mask((Vec<char, 32>)value, Vec<short, 32>{}, ~0u);
  }
#endif
#if defined(__AVX2__)
  if constexpr (from_bytes && sizeof(T) == 4 && lanes<V> == 8) {
    return (Result)__builtin_ia32_pmovsxbd256((Vec<char, 16>)Vec<int64_t, 2>{bits<int64_t>(value), 0});
  }
  if constexpr (from_bytes && sizeof(T) == 2 && lanes<V> == 16) {
    return (Result)__builtin_ia32_pmovsxbw256((Vec<char, 16>)value);
  }
#endif
#if defined(TW_GCC_MVE)
  if constexpr (from_bytes && sizeof(T) == 4 && lanes<V> == 4) return (Result)vldrbq_s32((const int8_t*)&value);
#endif
  if constexpr (sizeof(Lane<V>) == 1 && sizeof(T) > 2) {
    return widen<T>(__builtin_convertvector(value, Like<int16_t, V>));
  } else {
    return (void)from_bytes, __builtin_convertvector(value, Result);
  }
}

template <class T, class V>
TW_INLINE Like<T, V> narrow_to_bytes(V value) {
#if defined(__AVX512BW__)
  if constexpr (lanes<V> == 16) {
    return (Like<T, V>)__builtin_ia32_pmovdb512_mask((Vec<int, 16>)value, Vec<char, 16>{}, 0xffff);
  }
#elif defined(TW_GCC_MVE)
  if constexpr (lanes<V> == 4) {
    int8_t bytes[16];  // GCC takes the store for one of a whole vector
    vstrbq_s32(bytes, (int32x4_t)value);
    Like<T, V> result;
    __builtin_memcpy(&result, bytes, sizeof result);
    return result;
  }
#endif
  return __builtin_convertvector(__builtin_convertvector(value, Like<int16_t, V>), Like<T, V>);
}
#endif

// Converts each lane as static_cast does.
template <class T, class V>
TW_INLINE Like<T, V> convert(V value) {
  if constexpr (lanes<V> == 1) {
    return static_cast<T>(value);
#ifdef TW_HVX_INLINE
  } else if constexpr (lanes<V> == 8 && hvx::holds<V> && hvx::holds<Like<T, V>>) {
    return hvx::convert_few<Like<T, V>>(value);
#endif
#if defined(TW_GCC_MVE) && __ARM_FEATURE_MVE & 2
  } else if constexpr (sizeof(V) == 16 && is_same<Lane<V>, float> && is_same<T, int32_t>) {
    return (Like<T, V>)vcvtq_s32_f32((float32x4_t)value);
  } else if constexpr (sizeof(V) == 16 && is_same<Lane<V>, int32_t> && is_same<T, float>) {
    return (Like<T, V>)vcvtq_f32_s32((int32x4_t)value);
#endif
#if !defined(__clang__)
  } else if constexpr (!is_float<T> && !is_float<Lane<V>> && (sizeof(T) > sizeof(Lane<V>))) {
    return widen<T>(value);
  } else if constexpr (sizeof(T) == 1 && sizeof(Lane<V>) == 4 && !is_float<Lane<V>>) {
    return narrow_to_bytes<T>(value);
  } else if constexpr (is_float<T> && sizeof(Lane<V>) < 4) {
    return convert<T>(widen<int32_t>(value));
#endif
  } else {
    return __builtin_convertvector(value, Like<T, V>);
  }
}

// The vector whose lane i is `element(i)`.
template <int Lanes, class Function>
TW_INLINE auto gather(Function element, int count = Lanes) {
  Vec<typename Plain<decltype(element(0))>::Type, Lanes> result{};
  TW_UNROLL for (int i = 0; i < Lanes; ++i) {
    if (i < count) result[i] = element(i);
  }
  return result;
}

// Applies a scalar function to each lane.
template <class Function, class V, class... Others>
TW_INLINE V each_lane(Function function, V first, Others... others) {
  if constexpr (lanes<V> == 1) {
    return function(first, others...);
  } else {
    return gather<lanes<V>>([&](int i) -> Lane<V> { return function(first[i], others[i]...); });
  }
}

template <int Lanes, class T>
TW_INLINE Vec<T, Lanes> load(const T& first) {
  using V = Vec<T, Lanes>;
#ifdef TW_HVX_INLINE
  if constexpr (hvx::holds<V> && sizeof(V) < hvx::bytes) return hvx::load<V>(&first);
#endif
  V result;
  __builtin_memcpy(&result, &first, sizeof result);
  return result;
}

template <class T, class V>
TW_INLINE void store(T& first, V value) {
#ifdef TW_HVX_INLINE
  if constexpr (hvx::holds<V> && sizeof(V) < hvx::bytes) return hvx::store(&first, value);
#endif
  __builtin_memcpy(&first, &value, sizeof value);
}

// Loads integers and widens them to the type Wide, which Helium does in one instruction.
template <class Wide, int Lanes, class T>
TW_INLINE Vec<Wide, Lanes> load_as(const T& first) {
#if defined(TW_GCC_MVE)
  using V = Vec<Wide, Lanes>;
  if constexpr (sizeof(V) == 16 && sizeof(T) == 1 && sizeof(Wide) == 4) {
    return is_signed<T> ? (V)vldrbq_s32((const int8_t*)&first) : (V)vldrbq_u32((const uint8_t*)&first);
  } else if constexpr (sizeof(V) == 16 && sizeof(T) == 1 && sizeof(Wide) == 2) {
    return is_signed<T> ? (V)vldrbq_s16((const int8_t*)&first) : (V)vldrbq_u16((const uint8_t*)&first);
  } else if constexpr (sizeof(V) == 16 && sizeof(T) == 2 && sizeof(Wide) == 4) {
    return is_signed<T> ? (V)vldrhq_s32((const int16_t*)&first) : (V)vldrhq_u32((const uint16_t*)&first);
  }
#endif
  return convert<Wide>(load<Lanes>(first));
}

// Stores the low bits of each 32-bit lane.
template <class T, class V>
TW_INLINE void store_narrowed(T& first, V value) {
#if defined(TW_GCC_MVE)
  if constexpr (sizeof(V) == 16 && sizeof(T) == 1) return vstrbq_s32((int8_t*)&first, (int32x4_t)value);
  if constexpr (sizeof(V) == 16 && sizeof(T) == 2) return vstrhq_s32((int16_t*)&first, (int32x4_t)value);
#endif
  store(first, convert<T>(value));
}

// The mask of the first `count` lanes of V.
template <class V>
TW_INLINE auto first_lanes(int count) {
  using Mask = decltype(V{} < V{});
  return gather<lanes<V>>([](int i) { return static_cast<Lane<Mask>>(i); }) < static_cast<Lane<Mask>>(count);
}

#if defined(__AVX512BW__) && defined(__AVX512VL__)
// GCC and Clang declare the masked moves with different pointer types.
struct AnyPointer {
  const void* address;
  template <class T>
  TW_INLINE operator T*() const {
    return (T*)address;
  }
};

TW_INLINE uint64_t first_bytes(size_t count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }
#endif

template <int Lanes, class T>
TW_INLINE Vec<T, Lanes> load(const T& first, int count) {
  using V [[maybe_unused]] = Vec<T, Lanes>;
  if (count >= Lanes) return load<Lanes>(first);
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  using Bytes = Vec<char, sizeof(V)>;
  [[maybe_unused]] const uint64_t mask = first_bytes(count > 0 ? count * sizeof(T) : 0);
  if constexpr (sizeof(V) == 64) return (V)__builtin_ia32_loaddquqi512_mask(AnyPointer{&first}, Bytes{}, mask);
  if constexpr (sizeof(V) == 32) return (V)__builtin_ia32_loaddquqi256_mask(AnyPointer{&first}, Bytes{}, mask);
  if constexpr (sizeof(V) == 16) return (V)__builtin_ia32_loaddquqi128_mask(AnyPointer{&first}, Bytes{}, mask);
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(T) == 4) {
    using Words = Vec<int, 8>;
    return (V)__builtin_ia32_maskloadd256(reinterpret_cast<const Words*>(&first), (Words)first_lanes<V>(count));
  }
#elif defined(TW_HVX_INLINE)
  if constexpr (hvx::holds<V>) {
    const int bytes = count * sizeof(T);
    return count > 0 ? hvx::zero_from(hvx::load<V>(&first, bytes), bytes) : V{};
  }
#endif
  const T* source = &first;
  return gather<Lanes>([=](int i) { return source[i]; }, count);
}

template <class T, class V>
TW_INLINE void store_strided(T& first, ptrdiff_t stride, V value, int count = lanes<V>) {
  T* target = &first;
  TW_UNROLL for (int i = 0; i < lanes<V>; ++i) {
    if (i < count) target[i * stride] = value[i];
  }
}

template <class T, class V>
TW_INLINE void store(T& first, V value, int count) {
  if (count >= lanes<V>) return store(first, value);
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  // Clang 22 turns a narrowing store with one lane in its mask into a store of the whole wide lane.
  if (sizeof(T) == 1 && count == 1) return store_strided(first, 1, value, 1);
  using Bytes = Vec<char, sizeof(V)>;
  [[maybe_unused]] const uint64_t mask = first_bytes(count > 0 ? count * sizeof(T) : 0);
  if constexpr (sizeof(V) == 64) return __builtin_ia32_storedquqi512_mask(AnyPointer{&first}, (Bytes)value, mask);
  if constexpr (sizeof(V) == 32) return __builtin_ia32_storedquqi256_mask(AnyPointer{&first}, (Bytes)value, mask);
  if constexpr (sizeof(V) == 16) return __builtin_ia32_storedquqi128_mask(AnyPointer{&first}, (Bytes)value, mask);
#elif defined(TW_HVX_INLINE)
  if constexpr (hvx::holds<V>) return count > 0 ? hvx::store(&first, value, count * sizeof(T)) : void();
#endif
  store_strided(first, 1, value, count);
}

// The mask for lanes of V that has the truth of `condition`: a bool, or a mask of any width.
template <class V, class Condition>
TW_INLINE auto mask_for(Condition condition) {
  using Mask = decltype(V{} < V{});
  if constexpr (lanes<Condition> == 1) {
    return spread<Mask>(condition ? -1 : 0);
  } else {
    return __builtin_convertvector(condition, Mask);
  }
}

template <class Condition, class V>
TW_INLINE V select(Condition condition, V then, V otherwise) {
  if constexpr (lanes<Condition> == 1) {
    return condition ? then : otherwise;
  } else {
    return mask_for<V>(condition) ? then : otherwise;
  }
}

template <class Mask, class Other>
TW_INLINE Mask both(Mask a, Other b) {
  return a & (Mask)mask_for<Mask>(b);
}

template <class Mask, class Other>
TW_INLINE Mask either(Mask a, Other b) {
  return a | (Mask)mask_for<Mask>(b);
}

// `updated` in the first `count` lanes, and `kept` in the others.
template <class V>
TW_INLINE V blend(V updated, V kept, int count) {
  return count >= lanes<V> ? updated : select(first_lanes<V>(count), updated, kept);
}

// The lanes at `Indices` among those of `a` and then `b`. GCC 11 has only its own builtin for this.
template <int... Indices, class V>
TW_INLINE V shuffled(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Indices...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Indices...});
#endif
}

// Combines all lanes into one scalar, by halves.
template <class V, class Combine>
TW_INLINE Lane<V> reduce(V value, Combine combine) {
  if constexpr (lanes<V> == 2) {
    return combine(value[0], value[1]);
  } else {
    struct Halves {
      Vec<Lane<V>, lanes<V> / 2> low, high;
    };
    const Halves halves = bits<Halves>(value);
    return reduce(combine(halves.low, halves.high), combine);
  }
}

// Whether a bool, or any lane of a mask, is true.
template <class Mask>
TW_INLINE bool any(Mask mask) {
  if constexpr (lanes<Mask> == 1) {
    return mask;
  } else {
    return reduce(mask, [](auto a, auto b) -> decltype(a) { return a | b; });
  }
}

}  // namespace
}  // namespace tw
