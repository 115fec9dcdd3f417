// Comes before the headers of the compute library, so that kernels can call their functions. gpu.h comes after them.
// It reaches only what is declared `inline`, so a member function that a kernel needs must say that too.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__CUDACC__)
namespace tw {
template <class T>
__host__ __device__ bool overflows(__int128 exact, T* result) {
  *result = static_cast<T>(exact);
  return *result != exact;
}
}  // namespace tw

// nvcc has these for the host alone.
#define __builtin_add_overflow(a, b, result) tw::overflows(__int128(a) + (b), result)
#define __builtin_sub_overflow(a, b, result) tw::overflows(__int128(a) - (b), result)
#define __builtin_mul_overflow(a, b, result) tw::overflows(__int128(a) * (b), result)
#define inline __host__ __device__ inline
#elif !defined(TW_EMULATE)
#error "Compile this file with nvcc. With -DTW_EMULATE, any C++ compiler builds it to run slowly on the processor."
#endif
