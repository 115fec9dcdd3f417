// Asynchronous copies. They go to the caller's routines if the context has any, else to the board's if the target
// names some (TW_COPY_START and TW_COPY_WAIT), and else are done at once by the core.
#pragma once

#include "array.h"
#include "context.h"

namespace tw {
namespace {

// `count` repetitions, each so many elements on from the last.
struct Stride {
  ptrdiff_t count, to, from;
};

// The address of the first element of a tensor, or of an array of any rank.
template <class T>
inline T* first(Tensor<T> tensor) {
  return tensor.data;
}
template <class T>
inline const T* first(const T& element) {
  return &element;
}
template <class T, size_t Extent>
inline auto first(const T (&array)[Extent]) {
  return first(array[0]);
}

inline void copy_now(const tw_copy& copy) {
  for (ptrdiff_t plane = 0; plane < static_cast<ptrdiff_t>(copy.planes); ++plane) {
    char* const to = static_cast<char*>(copy.to) + plane * copy.to_plane_stride;
    const char* const from = static_cast<const char*>(copy.from) + plane * copy.from_plane_stride;
    for (ptrdiff_t row = 0; row < static_cast<ptrdiff_t>(copy.rows); ++row) {
      __builtin_memcpy(to + row * copy.to_row_stride, from + row * copy.from_row_stride, copy.bytes);
    }
  }
}

// Not inlined, so that a layer's code stays small and its arrays are seen to escape.
__attribute__((noinline)) inline void submit(const tw_context& context, int channel, const tw_copy& copy) {
  if (context.copied_bytes) *context.copied_bytes += copy.bytes * copy.rows * copy.planes;
  if (context.copy_start) return context.copy_start(context.user, channel, &copy);
#if defined(TW_COPY_START)
  TW_COPY_START(channel, &copy);
#else
  copy_now(copy);
#endif
}

// Starts to copy `planes` x `rows` runs of `run` elements.
template <class T>
inline void start_copy(const tw_context& context, int channel, T* to, const T* from, ptrdiff_t run,
                       Stride rows = {1, 0, 0}, Stride planes = {1, 0, 0}) {
  constexpr ptrdiff_t size = sizeof(T);
  submit(context, channel,
         {to, from, static_cast<size_t>(run * size), static_cast<size_t>(rows.count), static_cast<size_t>(planes.count),
          rows.to * size, rows.from * size, planes.to * size, planes.from * size});
}

inline void wait_for_copies(const tw_context& context, int channel) {
  if (context.copy_wait) return context.copy_wait(context.user, channel);
#if defined(TW_COPY_WAIT)
  TW_COPY_WAIT(channel);
#endif
}

}  // namespace
}  // namespace tw
