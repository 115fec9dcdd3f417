// What kernels and the code that launches them need: a queue, the words that steer a run, and sums across threads.
#pragma once

#include "arithmetic.h"
#include "context.h"

#if defined(__CUDACC__)
#undef inline
#include "gpu_device.h"
#else
#include "gpu_emulator.h"
#endif

namespace tw {
namespace {
namespace gpu {

// A few words at the end of the workspace. They hold what only the device knows: a check that has failed, whether a
// branch is taken, and the sizes that depend on data.
struct Control {
  enum { stopped, failed, first_free };
  int* words;
  int gate;  // the word that says whether the present branch is taken, or 0 outside all branches

  TW_DEVICE int& operator[](int word) const { return words[word]; }
  TW_DEVICE bool skips() const { return words[stopped] || (gate && !words[gate]); }
  // After this, the kernels that could go out of bounds do nothing.
  TW_DEVICE void stop(int status) const { atomicCAS(&words[stopped], 0, status); }
  // This stops nothing, so the threads of a block still agree on `skips`.
  TW_DEVICE void note(int status) const { atomicCAS(&words[failed], 0, status); }
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

template <class... Extents>
int64_t blocks(Extents... extents) {
  return ((extents > 0 ? int64_t(extents) : 0) * ... * 1);
}

inline int status_of(cudaError_t error) { return error == cudaSuccess ? TW_OK : TW_CUDA_ERROR - int(error); }

// Enqueues work on a stream, until something fails.
struct Queue {
  cudaStream_t stream;
  Control control{};
  int status = TW_OK;

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Grid grid, Arguments... arguments) {
    if (status || grid.blocks == 0) return;
    if (grid.blocks > INT32_MAX) return fail(status_of(cudaErrorInvalidConfiguration));
    status = status_of(start(kernel, int(grid.blocks), grid.threads, grid.shared_bytes, stream, (Parameters)arguments...));
  }
  void copy_unless_same(const void* from, void* to, size_t bytes) {
    if (!status && from != to) status = status_of(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
  }
  void clear(void* memory, size_t bytes) {
    if (!status) status = status_of(cudaMemsetAsync(memory, 0, bytes, stream));
  }
  // Waits for the stream. It is false once anything has stopped the run.
  bool turns_out_true(int word) {
    int stopped = 0, value = 0;
    const auto fetch = [&](int& to, int from) {
      if (!status) status = status_of(cudaMemcpyAsync(&to, control.words + from, 4, cudaMemcpyDeviceToHost, stream));
    };
    fetch(stopped, Control::stopped), fetch(value, word);
    fail(status_of(cudaStreamSynchronize(stream)));
    return !status && !stopped && value;
  }
  void fail(int reason) { status = status ? status : reason; }
};

inline const void* at(const void* memory, size_t offset) { return static_cast<const char*>(memory) + offset; }
inline void* at(void* memory, size_t offset) { return static_cast<char*>(memory) + offset; }

inline bool is_unusable(const void* memory, size_t bytes, size_t alignment) {
  return bytes && (!memory || reinterpret_cast<uintptr_t>(memory) % alignment);
}

// Waits for the stream, and gives the status that its kernels have left in `words`, which may be null.
inline int finish(const void* words, cudaStream_t stream) {
  int found[Control::first_free] = {};
  cudaError_t error = words ? cudaMemcpyAsync(found, words, sizeof found, cudaMemcpyDeviceToHost, stream) : cudaSuccess;
  if (error == cudaSuccess) error = cudaStreamSynchronize(stream);
  return error != cudaSuccess ? status_of(error) : found[Control::stopped] ? found[Control::stopped] : found[Control::failed];
}

// Signed integers wrap, which nvcc has no flag for.
template <class T>
TW_DEVICE T wrapping_add(T a, T b) {
  return T(uint64_t(a) + uint64_t(b));
}
template <class T>
TW_DEVICE T wrapping_sub(T a, T b) {
  return T(uint64_t(a) - uint64_t(b));
}
template <class T>
TW_DEVICE T wrapping_mul(T a, T b) {
  return T(uint64_t(a) * uint64_t(b));
}
template <class T>
TW_DEVICE T wrapping_neg(T a) {
  return T(0 - uint64_t(a));
}

// Combines one value of each of a block's threads, and gives all of them the result. All must call it together.
// A block of several warps lends it the start of its shared memory.
template <int Threads, class T, class Combine>
TW_DEVICE T across_threads(T value, Combine combine) {
  TW_UNROLL for (int distance = 16; distance > 0; distance /= 2) value = combine(value, shuffle_xor(value, distance));
  if constexpr (Threads > 32) {
    const auto of_warps = shared<T, 32>(0);
    __syncthreads();  // The last such sum may still be being read.
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
    TW_UNROLL for (int warp = 1; warp < Threads / 32; ++warp) value = combine(value, T(of_warps[warp]));
  }
  return value;
}

}  // namespace gpu
}  // namespace
}  // namespace tw
