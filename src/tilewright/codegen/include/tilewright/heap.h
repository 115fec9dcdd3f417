// Arrays whose sizes only the run knows. Only functions under tw.jit have them.
#pragma once

#include <stdlib.h>

#include "array.h"

namespace tw {
namespace {

// Memory that is freed at the end of its scope, unless `keep` has taken it. `data` is null if there is not enough.
template <class T>
class Heap {
 public:
  template <class... Extents>
  TW_INLINE explicit Heap(Extents... extents) {
    size_t bytes = sizeof(T);
    if ((__builtin_mul_overflow(bytes, size_t(extents > 0 ? extents : 0), &bytes) || ...) || bytes > SIZE_MAX / 2) return;
    if (!(start = malloc(bytes + line))) return;
    void** const aligned = reinterpret_cast<void**>((reinterpret_cast<uintptr_t>(start) + line) & ~(line - 1));
    aligned[-1] = &start;
    data = reinterpret_cast<T*>(aligned);
  }
  Heap(const Heap&) = delete;
  TW_INLINE ~Heap() { free(start); }

  T* data = nullptr;

 private:
  static constexpr uintptr_t line = 64;
  void* start = nullptr;
};

// Takes the memory of a Heap, by its `data`. The caller gets that address, and the one to free.
inline void keep(const void* data, int64_t* address, int64_t* start) {
  void*& owned = *static_cast<void** const*>(data)[-1];
  *address = reinterpret_cast<intptr_t>(data);
  *start = reinterpret_cast<intptr_t>(owned);
  owned = nullptr;
}

}  // namespace
}  // namespace tw
