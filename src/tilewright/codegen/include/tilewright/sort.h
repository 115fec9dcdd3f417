// Partial sorting of indices with a binary heap: O(items * log(count)), in place and without recursion.
#pragma once

#include "arithmetic.h"

namespace tw {

// Moves heap[at] down until no child is `above` its parent.
template <class Index, class Above>
inline void sift_down(Index* heap, int size, int at, Above above) {
  const Index moved = heap[at];
  while (at < size / 2) {
    int child = 2 * at + 1;
    if (child + 1 < size && above(heap[child + 1], heap[child])) ++child;
    if (!above(heap[child], moved)) break;
    heap[at] = heap[child];
    at = child;
  }
  heap[at] = moved;
}

template <class Index, class Above>
inline void make_heap(Index* heap, int size, Above above) {
  for (int at = size / 2 - 1; at >= 0; --at) sift_down(heap, size, at, above);
}

// Removes the top of a heap of `size` entries, and leaves it in the place that this frees.
template <class Index, class Above>
inline Index pop_heap(Index* heap, int size, Above above) {
  const Index top = heap[0];
  heap[0] = heap[size - 1];
  sift_down(heap, size - 1, 0, above);
  return heap[size - 1] = top;
}

// a > b, with NaN greater than every number.
template <class T>
inline bool greater_key(T a, T b) {
  return a > b || (a != a && b == b);
}

namespace {

// An integer that orders keys as `greater_key` does, or with `Descending` the other way round.
template <bool Descending, class T>
TW_INLINE int32_t sort_code(T key) {
  int32_t code;
  if constexpr (is_float<T>) {
    const int32_t all = bits<int32_t>(key), size = all & highest<int32_t>;
    code = size > 0x7f800000 ? highest<int32_t> : all < 0 ? -size : size;
  } else {
    code = static_cast<int32_t>(key) ^ (is_signed<T> || sizeof(T) < 4 ? 0 : lowest<int32_t>);
  }
  return Descending ? ~code : code;
}

// Puts `entry` in place of the top of a heap with the greatest on top. The choice of a child is not a branch.
inline void replace_top(int64_t* heap, int size, int64_t entry, int at = 0) {
  for (int child = 2 * at + 1; child < size; child = 2 * at + 1) {
    child += heap[child + (child + 1 < size)] > heap[child];
    if (heap[child] <= entry) break;
    heap[at] = heap[child];
    at = child;
  }
  heap[at] = entry;
}

// `rank` for one list of keys of up to four bytes. An entry of the heap is a key's code above its index, so entries
// compare as integers. Few items beat the worst one that is kept, and a block without any costs only a vector test.
template <bool Descending, class T>
inline void select_first(const T* keys, int64_t* order, int items, int count) {
  constexpr int block = 32;
  const auto entry = [=](int i) { return sort_code<Descending>(keys[i]) * (int64_t{1} << 32) + i; };
  const auto offer = [=](int start, int stop) {
    for (int i = start; i < stop; ++i) {
      if (entry(i) < order[0]) replace_top(order, count, entry(i));
    }
  };
  for (int i = 0; i < count; ++i) order[i] = entry(i);
  for (int at = count / 2 - 1; at >= 0; --at) replace_top(order, count, order[at], at);
  int start = count;
  for (; items - start >= block; start += block) {
    const T worst = keys[order[0] & highest<int32_t>];
    int may_enter = 0;  // A comparison with NaN fails, so it sends the block on to the exact test.
    for (int i = 0; i < block; ++i) may_enter += Descending ? !(keys[start + i] <= worst) : !(keys[start + i] >= worst);
    if (may_enter) offer(start, start + block);
  }
  offer(start, items);
  for (int size = count - 1; size >= 0; --size) {
    const int64_t last = order[0];
    replace_top(order, size, order[size]);
    order[size] = last & highest<int32_t>;
  }
}

// keys: [lists][items][width]. order: [lists][count], the indices of the first items in sorted order.
// Items compare by their keys in turn, and equal items keep their order. 0 < count <= items.
template <bool Descending, class T>
inline void rank(const T* keys, int64_t* order, int lists, int items, int width, int count) {
  for (int list = 0; list < lists; ++list, keys += items * width, order += count) {
    if constexpr (sizeof(T) <= 4) {
      if (width == 1 && count > 0) {
        select_first<Descending>(keys, order, items, count);
        continue;
      }
    }
    const auto later = [=](int64_t a, int64_t b) {
      for (int k = 0; k < width; ++k) {
        if (greater_key(keys[a * width + k], keys[b * width + k])) return !Descending;
        if (greater_key(keys[b * width + k], keys[a * width + k])) return Descending;
      }
      return a > b;
    };
    for (int i = 0; i < count; ++i) order[i] = i;
    make_heap(order, count, later);
    for (int i = count; i < items; ++i) {
      if (later(order[0], i)) {
        order[0] = i;
        sift_down(order, count, 0, later);
      }
    }
    for (int size = count; size > 1; --size) pop_heap(order, size, later);
  }
}

template <class T>
inline void rank_ascending(const T* keys, int64_t* order, int lists, int items, int width, int count) {
  rank<false>(keys, order, lists, items, width, count);
}

template <class T>
inline void rank_descending(const T* keys, int64_t* order, int lists, int items, int width, int count) {
  rank<true>(keys, order, lists, items, width, count);
}

}  // namespace
}  // namespace tw
