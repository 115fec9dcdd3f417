// What gpu_device.h and CUDA's runtime offer, on the processor. It checks a kernel, and says nothing about its speed.
#pragma once

#include "gpu_emulated_memory.h"
#include "half.h"

#undef TW_UNROLL
#define TW_UNROLL
#define TW_DEVICE inline
#define __global__
#define __launch_bounds__(threads, blocks)
#define __syncthreads() tw::gpu::suspend(tw::gpu::Fibre::at_barrier, __LINE__)
#define threadIdx tw::gpu::emulator.thread
#define blockIdx tw::gpu::emulator.block

using cudaStream_t = struct CUstream_st*;
enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorLaunchFailure = 719
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };

namespace {

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure      ? tw::gpu::emulator.fault
         : error == cudaErrorMemoryAllocation ? "out of memory"
                                              : "invalid argument";
}

// New memory has every bit set, which is NaN in a float.
inline cudaError_t cudaMalloc(void** address, size_t bytes) {
  using tw::gpu::Allocation;
  if (posix_memalign(address, 256, bytes + !bytes)) return cudaErrorMemoryAllocation;
  auto* const entry = static_cast<Allocation*>(malloc(sizeof(Allocation)));
  *entry = {static_cast<char*>(memset(*address, 0xff, bytes)), bytes, tw::gpu::memory.allocations};
  tw::gpu::memory.allocations = entry;
  return cudaSuccess;
}

inline cudaError_t cudaFree(void* address) {
  for (auto** link = &tw::gpu::memory.allocations; *link; link = &(*link)->next) {
    if (auto* const entry = *link; entry->start == address) {
      *link = entry->next;
      return free(address), free(entry), cudaSuccess;
    }
  }
  return address ? cudaErrorInvalidValue : cudaSuccess;
}

inline bool is_on_device(const void* address, size_t bytes) {
  return static_cast<const char*>(address) + bytes <= tw::gpu::allocation_end(address);
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  if (kind != cudaMemcpyDeviceToHost && !is_on_device(to, bytes)) return cudaErrorInvalidValue;
  if (kind != cudaMemcpyHostToDevice && !is_on_device(from, bytes)) return cudaErrorInvalidValue;
  return memcpy(to, from, bytes), cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return is_on_device(to, bytes) ? (memset(to, value, bytes), cudaSuccess) : cudaErrorInvalidValue;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

inline void atomicCAS(int* word, int expected, int value) {
  if (*word == expected) *word = value;
}

}  // namespace

namespace tw {
namespace {
namespace gpu {

template <class T, size_t... Extents>
using In = Array<const T, Extents...>;
template <class T, size_t... Extents>
using Out = Array<T, Extents...>;
template <class T, size_t... Extents>
using InOut = Array<T, Extents...>;

template <class T, size_t... Extents>
Array<T, Extents...> shared(int offset, int line = __builtin_LINE()) {
  char* const start = memory.shared + offset;
  const char* const end = start + (Extents * ... * sizeof(T));
  check_end(end, memory.shared + memory.shared_bytes, line);
  return {reinterpret_cast<T*>(start), end, memory.shared_shadows + offset};
}

template <class... Parameters>
cudaError_t start(void (*kernel)(Parameters...), int blocks, int threads, int shared_bytes, cudaStream_t,
                  typename Plain<Parameters>::Type... parameters) {
  memory.arrays = 0, memory.shared_bytes = shared_bytes;
  if (threads > Emulator::max_threads || shared_bytes > EmulatedMemory::shared_room) return cudaErrorInvalidConfiguration;
  auto call = [&] { kernel(parameters...); };
  const auto body = [](void* closure) { (*static_cast<decltype(call)*>(closure))(); };
  return run_grid(blocks, threads, body, &call) ? cudaSuccess : cudaErrorLaunchFailure;
}

template <class T>
Element<T> beyond(const Element<T>& first, int distance) {
  check_end(first.address + distance + 1, first.end, first.line);
  return {first.address + distance, first.shadow + distance, first.end, first.line};
}

inline void check_aligned(const void* address, size_t bytes, int line) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) fault(line, "the address is not a multiple of %zu", bytes);
}

template <class Pointer>
Pointer aligned(Pointer array, int line = __builtin_LINE()) {
  return check_aligned(array.data, 16, line), array;
}

// The data moves only at the wait, and until then nothing may touch its place.
template <int Count, class T>
void copy_async(const Element<T>& to, const T& from) {
  constexpr int bytes = Count * sizeof(T);
  static_assert(bytes == 4 || bytes == 8 || bytes == 16);
  check_aligned(to.address, bytes, to.line), check_aligned(&from, bytes, to.line);
  check_end(&from + Count, memory.last_end, to.line);
  emulator.global_bytes += bytes - sizeof(T);
  for (int i = 0; i < Count; ++i) beyond(to, i) = T{}, to.shadow[i].is_arriving = true;
  Fibre& fibre = this_fibre();
  if (fibre.copy_count == fibre.copy_room) {
    fibre.copy_room = 2 * fibre.copy_room + 16;
    fibre.copies = static_cast<PendingCopy*>(realloc(fibre.copies, fibre.copy_room * sizeof(PendingCopy)));
  }
  fibre.copies[fibre.copy_count++] = {to.address, &from, to.shadow, Count, bytes};
}

template <int Count, class T>
void clear(const Element<T>& to) {
  for (int i = 0; i < Count; ++i) beyond(to, i) = T{};
}

inline void wait_for_copies() {
  for (Fibre& fibre = this_fibre(); fibre.copy_count > 0;) {
    const PendingCopy& copy = fibre.copies[--fibre.copy_count];
    memcpy(copy.to, copy.from, copy.bytes);
    for (int i = 0; i < copy.count; ++i) copy.shadows[i].is_arriving = false, copy.shadows[i].written_at = emulator.now;
  }
}

template <class T>
T shuffle_xor(T value, int distance, int line = __builtin_LINE()) {
  return exchange(value, line)(emulator.thread.x % 32 ^ distance);
}

template <bool Transposed>
void load_matrices(uint32_t (&parts)[4], const Element<uint16_t>& first) {
  struct Row {
    uint16_t halves[8];
  } row;
  check_aligned(first.address, 16, first.line);
  for (int i = 0; i < 8; ++i) row.halves[i] = beyond(first, i);
  const auto row_of = exchange(row, first.line);
  const int group = emulator.thread.x % 32 / 4, member = emulator.thread.x % 4;
  for (int i = 0; i < 4; ++i) {
    const auto half = [&](int p) { return Transposed ? row_of(8 * i + p).halves[group] : row_of(8 * i + group).halves[p]; };
    parts[i] = half(2 * member) | uint32_t(half(2 * member + 1)) << 16;
  }
}

inline uint32_t to_tf32(float value) { return value != value ? 0x7fffe000 : (bits<uint32_t>(value) + 0x1000) & 0xffffe000; }

// In PTX's fragments, the lane `4 * g + m` holds the terms from `m * packed` on of each half of the sum: in `a` for the
// rows `g` and `g + 8`, and in `b` for the column `g`.
template <class T>
void multiply_fragments(float& s0, float& s1, float& s2, float& s3, const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                        int line = __builtin_LINE()) {
  constexpr int packed = 4 / sizeof(T);
  struct Fragments {
    float values[6][packed];
  } own;
  const uint32_t words[6] = {a[0], a[1], a[2], a[3], b0, b1};
  for (int i = 0; i < 6; ++i) {
    for (int p = 0; p < packed; ++p) {
      own.values[i][p] = packed == 2 ? from_half(uint16_t(words[i] >> 16 * p)) : bits<float>(words[i]);
    }
  }
  const auto of_lane = exchange(own, line);
  const int group = emulator.thread.x % 32 / 4, member = emulator.thread.x % 4;
  for (int holder = 0; holder < 4; ++holder) {
    const Fragments rows = of_lane(4 * group + holder);
    const Fragments even = of_lane(4 * (2 * member) + holder), odd = of_lane(4 * (2 * member + 1) + holder);
    for (int half = 0; half < 2; ++half) {
      for (int p = 0; p < packed; ++p) {
        const float upper = rows.values[2 * half][p], lower = rows.values[2 * half + 1][p];
        s0 += upper * even.values[4 + half][p], s1 += upper * odd.values[4 + half][p];
        s2 += lower * even.values[4 + half][p], s3 += lower * odd.values[4 + half][p];
      }
    }
  }
}

}  // namespace gpu
}  // namespace
}  // namespace tw
