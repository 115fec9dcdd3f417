// Everything that only a GPU can do, each in one small function. gpu_emulator.h has the same for the processor.
#pragma once

#include <cuda_runtime.h>

#define TW_DEVICE __device__ __forceinline__
#undef TW_IN_FOURS
#define TW_IN_FOURS

// From libdevice. Unlike inline assembly, it lets the compiler join the stores of neighbouring results.
extern "C" __device__ unsigned short __nv_float2half_rn(float);

namespace tw {
namespace {

TW_DEVICE float from_half(uint16_t half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}
TW_DEVICE uint16_t to_half(float value) { return __nv_float2half_rn(value); }
TW_DEVICE uint16_t to_half(double value) {
  uint16_t half;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half) : "d"(value));
  return half;
}

namespace gpu {

// In<float, 56, 56, 64> is `const float (*)[56][64]`. Nothing changes it while the kernel runs. An array that the
// kernel writes is not __restrict, which would let the compiler move its accesses past a barrier.
template <class T, size_t First, size_t... Rest>
using In = typename ArrayOf<const T, Rest...>::Type* __restrict__;  // nvcc's stubs fail with `const` outside.
template <class T, size_t First, size_t... Rest>
using Out = typename ArrayOf<T, Rest...>::Type*;
template <class T, size_t First, size_t... Rest>
using InOut = typename ArrayOf<T, Rest...>::Type*;

// It starts at a multiple of 16 bytes. Knowing that, the compiler joins a thread's neighbouring accesses.
template <class Pointer>
TW_DEVICE Pointer aligned(Pointer array) {
  return static_cast<Pointer>(__builtin_assume_aligned(array, 16));
}

// The array at `offset` in the block's shared memory.
template <class T, size_t First, size_t... Rest>
TW_DEVICE Out<T, First, Rest...> shared(int offset) {
  extern __shared__ __align__(16) unsigned char tw_shared_memory[];
  return reinterpret_cast<Out<T, First, Rest...>>(tw_shared_memory + offset);
}

template <class... Parameters>
cudaError_t start(void (*kernel)(Parameters...), int blocks, int threads, int shared_bytes, cudaStream_t stream,
                  typename Plain<Parameters>::Type... parameters) {
  const void* function = reinterpret_cast<const void*>(kernel);
  if (shared_bytes > 48 * 1024) {
    const cudaError_t error = cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (error != cudaSuccess) return error;
  }
  void* addresses[] = {(void*)&parameters..., nullptr};
  return cudaLaunchKernel(function, dim3(blocks), dim3(threads), addresses, shared_bytes, stream);
}

// The element that is stored `distance` after `first`.
template <class T>
TW_DEVICE T& beyond(T& first, int distance) {
  return (&first)[distance];
}

TW_DEVICE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// Starts to copy `Count` elements, which take 4, 8 or 16 bytes and are aligned to as many, to shared memory.
template <int Count, class T>
TW_DEVICE void copy_async(T& to, const T& from) {
  constexpr int bytes = Count * sizeof(T);
  const size_t source = __cvta_generic_to_global(&from);
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(&to)), "l"(source) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(&to)), "l"(source), "n"(bytes)
                 : "memory");
  }
}

template <int Count, class T>
TW_DEVICE void clear(T& to) {
  TW_UNROLL for (int i = 0; i < Count; ++i) (&to)[i] = T{};
}

// Waits for this thread's copies. Other threads see them after a barrier.
TW_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The value of the lane whose number differs from this one's by `distance`, bit for bit.
template <class T>
TW_DEVICE T shuffle_xor(T value, int distance) {
  if constexpr (sizeof(T) < 4) {
    return T(__shfl_xor_sync(0xffffffff, int(value), distance));
  } else {
    return __shfl_xor_sync(0xffffffff, value, distance);
  }
}

// Loads four matrices of 8 x 8 halves. The lane `8 * i + r` gives the row `r` of matrix `i`. The lane `4 * g + m` gets
// the elements `2 * m` and `2 * m + 1` of row `g` of each, or with `Transposed` those of column `g`.
template <bool Transposed>
TW_DEVICE void load_matrices(uint32_t (&parts)[4], const uint16_t& row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
                 : "r"(shared_address(&row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
                 : "r"(shared_address(&row))
                 : "memory");
  }
}

// Rounds to the 10 fraction bits that tensor cores multiply, with ties away from zero.
TW_DEVICE uint32_t to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// A warp adds the product of 16 x 16 and 16 x 8 halves, or of 16 x 8 and 8 x 8 floats, to 16 x 8 sums.
template <class T>
TW_DEVICE void multiply_fragments(float& s0, float& s1, float& s2, float& s3, const uint32_t (&a)[4], uint32_t b0,
                                  uint32_t b1) {
  if constexpr (sizeof(T) == 2) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : "+f"(s0), "+f"(s1), "+f"(s2), "+f"(s3)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : "+f"(s0), "+f"(s1), "+f"(s2), "+f"(s3)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace gpu
}  // namespace
}  // namespace tw
