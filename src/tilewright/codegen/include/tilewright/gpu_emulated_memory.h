// Arrays that check every access: its bounds, that shared memory was written first, and that no other thread races it.
//
// Two accesses race if one writes, they come from different threads, and no barrier lies between them. Each element
// remembers when it was last read and written, and by whom. A race is so found whichever thread happens to run first.
#pragma once

#include "gpu_emulated_threads.h"

namespace tw {
namespace {
namespace gpu {

struct Shadow {
  static constexpr int16_t several = -1;
  uint32_t written_at, read_at;
  int16_t writer, reader;
  bool is_arriving;
};

struct Allocation {
  char* start;
  size_t bytes;
  Allocation* next;
};

struct EmulatedMemory {
  static constexpr int shared_room = 256 << 10, max_arrays = 1024;
  alignas(16) char shared[shared_room];
  Shadow shared_shadows[shared_room];
  int shared_bytes;
  Allocation* allocations;
  // The shadows of the arrays that a launch writes. They are reused, since what earlier launches left in them is past.
  Shadow* shadows[max_arrays];
  size_t shadow_counts[max_arrays];
  int arrays;
  const void* last_end;  // of the array that was last read from
};
EmulatedMemory memory;

// The end of the device allocation that holds `address`, or `address` itself if none does.
inline const void* allocation_end(const void* address) {
  for (const Allocation* x = memory.allocations; x; x = x->next) {
    if (address >= x->start && address < x->start + x->bytes) return x->start + x->bytes;
  }
  return address;
}

inline Shadow* new_shadows(size_t count) {
  const int array = memory.arrays++;
  if (array >= EmulatedMemory::max_arrays) abort();
  if (count > memory.shadow_counts[array]) {
    free(memory.shadows[array]);
    memory.shadows[array] = static_cast<Shadow*>(calloc(memory.shadow_counts[array] = count, sizeof(Shadow)));
  }
  return memory.shadows[array];
}

inline bool is_shared(const void* address) {
  return address >= memory.shared && address < memory.shared + EmulatedMemory::shared_room;
}

inline void check_order(uint32_t time, int thread, bool in_shared, const char* own, const char* other, int line) {
  if (!in_shared && time >= emulator.launch_start && time < emulator.block_start) {
    fault(line, "a race: it %s what another block has %s", own, other);
  }
  if (time == emulator.now && thread != emulator.thread.x) {
    fault(line, "a race: it %s what another thread has %s, with no barrier between", own, other);
  }
}

__attribute__((noinline)) void touch(const void* address, int bytes, Shadow& shadow, bool writes, int line) {
  const bool in_shared = is_shared(address);
  const int16_t thread = int16_t(emulator.thread.x);
  if (!in_shared) emulator.global_bytes += bytes;
  if (shadow.is_arriving && shadow.written_at >= emulator.block_start) {
    fault(line, "a race: it touches shared memory before the copy to it has been waited for");
  }
  check_order(shadow.written_at, shadow.writer, in_shared, writes ? "writes" : "reads", "written", line);
  if (writes) {
    check_order(shadow.read_at, shadow.reader, in_shared, "writes", "read", line);
    shadow.written_at = emulator.now, shadow.writer = thread, shadow.is_arriving = false;
  } else if (in_shared && shadow.written_at < emulator.block_start) {
    fault(line, "it reads shared memory that its block has not written");
  } else if (shadow.read_at == emulator.now) {
    if (shadow.reader != thread) shadow.reader = Shadow::several;
  } else if (in_shared || shadow.read_at < emulator.launch_start || shadow.read_at >= emulator.block_start) {
    shadow.read_at = emulator.now, shadow.reader = thread;  // A read by an earlier block is kept instead.
  }
}

inline void check_end(const void* stop, const void* end, int line) {
  if (stop > end) fault(line, "out of bounds: the element lies beyond its array, or outside device memory");
}

// An element of an array that the kernel may write.
template <class T>
struct Element {
  T* address;
  Shadow* shadow;
  const void* end;
  int line;

  operator T() const { return touch(address, sizeof(T), *shadow, false, line), *address; }
  void operator=(T value) const { touch(address, sizeof(T), *shadow, true, line), *address = value; }
  void operator=(const Element& other) const { *this = T(other); }
  void operator+=(T value) const { *this = T(T(*this) + value); }
  void operator*=(T value) const { *this = T(T(*this) * value); }
  T* operator&() const { return address; }  // The library's routines run in one thread, unchecked.
};

struct Subscript {
  int64_t value;
  int line;
  template <class T>
  Subscript(const T& value, int line = __builtin_LINE()) : value(int64_t(value)), line(line) {}
};

template <class T, size_t First, size_t... Rest>
struct Array {
  static constexpr size_t stride = (Rest * ... * 1);
  static constexpr bool is_written = !__is_same(T, const T);
  T* data;
  const void* end;
  Shadow* shadows;

  Array(T* data, const void* end, Shadow* shadows) : data(data), end(end), shadows(shadows) {}
  explicit Array(const void* start) : data((T*)start), end(allocation_end(start)) {
    shadows = is_written ? new_shadows(tw::min(First * stride, size_t((const T*)end - data))) : nullptr;
  }

  decltype(auto) operator[](Subscript i) const {
    if (i.value < 0 || i.value >= int64_t(First)) {
      fault(i.line, "out of bounds: the subscript %lld is not within 0 to %zu", (long long)i.value, First - 1);
    }
    T* const inner = data + i.value * stride;
    Shadow* const shadow = is_written ? shadows + i.value * stride : nullptr;
    if constexpr (sizeof...(Rest) > 0) {
      return Array<T, Rest...>(inner, end, shadow);
    } else if constexpr (is_written) {
      return check_end(inner + 1, end, i.line), Element<T>{inner, shadow, end, i.line};
    } else {
      check_end(inner + 1, memory.last_end = end, i.line);
      emulator.global_bytes += sizeof(T);
      return *inner;
    }
  }
};

}  // namespace gpu
}  // namespace
}  // namespace tw
