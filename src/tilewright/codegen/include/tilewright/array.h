// Tensors as plain C arrays, and the integer helpers for their subscripts.
#pragma once

#include <stddef.h>
#include <stdint.h>

// A layer stays a function of its own, so that it shows in profiles and layers that reuse memory are not interleaved.
#if defined(__clang__) && defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M' && !defined(__ARM_FEATURE_MVE)
#define TW_LAYER __attribute__((noinline, cold))  // Clang then unrolls only what it is told to, which saves flash.
#else
#define TW_LAYER __attribute__((noinline))
#endif
#define TW_INLINE inline __attribute__((always_inline))
#if defined(__CUDACC__)
#define TW_COLD __host__ __device__ __noinline__
#else
#define TW_COLD __attribute__((noinline, cold))
#endif
// The body of a tile that comes in several sizes is written once, as a lambda, and compiled in place for each size.
#define TW_TILE __attribute__((always_inline))
// Register tiles stay in registers only if their own loops are unrolled, and those around them are not.
#if defined(__CUDACC__) && defined(__CUDA_ARCH__)
#define TW_UNROLL _Pragma("unroll")
#define TW_ROLLED _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define TW_UNROLL
#define TW_ROLLED
#elif defined(__clang__)
#define TW_UNROLL _Pragma("clang loop unroll(full)")
#define TW_ROLLED _Pragma("clang loop unroll(disable)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define TW_UNROLL _Pragma("GCC unroll 64")
#define TW_ROLLED _Pragma("GCC unroll 1")
#pragma GCC optimize("no-predictive-commoning")  // it would carry a window's inputs along, and spill the tile
#if defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'
#pragma GCC optimize("no-schedule-insns")  // it would start all of a tile's loads first, and spill the sums
#endif
#if defined(__x86_64__)
#pragma GCC optimize("ira-region=all")  // or it keeps a bias in registers through a tile's loop, and spills the weights
#endif
#endif

// Vectors that are wider than the target's pass only between inlined functions, so no calling convention applies.
#if !defined(__CUDACC__)
#pragma GCC diagnostic ignored "-Wpsabi"
#endif

// For a local array that vectors read or write. HVX accesses whole lines, and compilers assume that an access which is
// larger than an object, with its alignment, cannot touch it.
#if defined(__HVX__)
#define TW_FOR_VECTORS alignas(128)
#else
#define TW_FOR_VECTORS
#endif

// A sanitizer adds its checks to every inlined and unrolled copy of an access, and a layer takes minutes to build.
#if defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer) || __has_feature(undefined_behavior_sanitizer)
#define TW_SANITIZED
#endif
#endif
#if defined(TW_SANITIZED) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#undef TW_INLINE
#undef TW_TILE
#undef TW_UNROLL
#define TW_INLINE inline
#define TW_TILE
#define TW_UNROLL
#endif

// The library has internal linkage, so models built for different instruction sets can share a program.
namespace tw {
namespace {

template <class T, size_t... Extents>
struct ArrayOf {
  using Type = T;
};
template <class T, size_t First, size_t... Rest>
struct ArrayOf<T, First, Rest...> {
  using Type = typename ArrayOf<T, Rest...>::Type[First];
};

// In<float, 56, 56, 64> is `const float (&)[56][56][64]`. What a layer writes overlaps none of its other parameters.
template <class T, size_t... Extents>
using In = const typename ArrayOf<T, Extents...>::Type& __restrict;
template <class T, size_t... Extents>
using Out = typename ArrayOf<T, Extents...>::Type& __restrict;
template <class T, size_t... Extents>
using InOut = Out<T, Extents...>;
template <class T, size_t... Extents>
using Scratch = Out<T, Extents...>;
// The exception, which saves RAM: a result that is written over the part of an input that the layer has finished with.
template <class T, size_t... Extents>
using Overlaid = typename ArrayOf<T, Extents...>::Type&;

// In a namespace of its own, or a call of a layer would also find the library's functions of the same name.
namespace handles {

// Where a tensor starts. It converts to the array that a layer asks for, so reshaping costs nothing.
template <class T>
struct Tensor {
  T* data;

  template <class Array>
  TW_INLINE operator Array&() const {
    return *(Array*)data;
  }
  TW_INLINE T& operator[](size_t index) const { return data[index]; }
};

}  // namespace handles
using handles::Tensor;

template <class T>
TW_INLINE Tensor<T> tensor(T* data) {
  return {data};
}

template <class T>
TW_INLINE Tensor<T> tensor(void* memory, size_t offset) {
  return {reinterpret_cast<T*>(static_cast<char*>(memory) + offset)};
}

// A dense array whose inner extents are known only at run time: `rows(data, m, n)[i][j][k]`.
template <class T, int Axes>
struct Rows {
  T* data;
  ptrdiff_t strides[Axes];

  TW_INLINE auto operator[](ptrdiff_t index) const {
    if constexpr (Axes == 1) {
      return data + index * strides[0];
    } else {
      Rows<T, Axes - 1> inner{data + index * strides[0], {}};
      TW_UNROLL for (int axis = 1; axis < Axes; ++axis) inner.strides[axis - 1] = strides[axis];
      return inner;
    }
  }
};

template <class T, class... Extents>
TW_INLINE Rows<T, sizeof...(Extents)> rows(T* data, Extents... extents) {
  Rows<T, sizeof...(Extents)> array{data, {ptrdiff_t(extents)...}};
  TW_UNROLL for (int axis = int(sizeof...(Extents)) - 1; axis > 0; --axis) array.strides[axis - 1] *= array.strides[axis];
  return array;
}

template <size_t Alignment, class... Arrays>
TW_INLINE void assume_aligned(const Arrays&... arrays) {
  ((void)__builtin_assume_aligned(&arrays, Alignment), ...);
}

// The extents of a tile, as an argument that is known at compile time: `tile(tw::size<4, 2>)`.
template <int... Extents>
struct Size {
  constexpr int operator[](int axis) const {
    const int extents[] = {Extents...};
    return extents[axis];
  }
};
template <int... Extents>
constexpr Size<Extents...> size{};

// The bound of a loop of two iterations. GCC for a microcontroller would write its body twice, which takes flash.
TW_INLINE int two() {
  int count = 2;
#if !defined(__clang__) && defined(__thumb__)
  __asm__("" : "+r"(count));
  if (count < 1) __builtin_unreachable();
#endif
  return count;
}

// Division of subscripts that may be negative rounds down, unlike that of C++.
template <class T>
TW_INLINE constexpr T div_down(T value, int divisor) {
  return (value < 0 ? value - (divisor - 1) : value) / divisor;
}

template <class T>
TW_INLINE constexpr T wrap(T value, int divisor) {
  return value - div_down(value, divisor) * divisor;
}

// Asks for the cache line that is `offset` elements from `start`, which may lie beyond the array.
template <class T>
TW_INLINE void prefetch(const T& start, ptrdiff_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(&start) + static_cast<uintptr_t>(offset) * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Starts an array that is updated in place from the caller's input, unless the caller passed one array as both.
TW_INLINE void copy_unless_same(const void* from, void* to, size_t bytes) {
  if (from != to) __builtin_memcpy(to, from, bytes);
}

struct Extent {
  const void* start;
  size_t bytes;
};

// Whether any extent after the first `inputs` shares a byte with another.
template <size_t Count>
inline bool outputs_overlap(const Extent (&extents)[Count], size_t inputs) {
  for (size_t i = inputs; i < Count; ++i) {
    for (size_t j = 0; j < i; ++j) {
      const uintptr_t a = reinterpret_cast<uintptr_t>(extents[i].start), b = reinterpret_cast<uintptr_t>(extents[j].start);
      if (extents[i].bytes && extents[j].bytes && a < b + extents[j].bytes && b < a + extents[i].bytes) return true;
    }
  }
  return false;
}

}  // namespace
}  // namespace tw
