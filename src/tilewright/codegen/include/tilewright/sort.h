// Partial sorting of indices with a binary heap: O(items * log(count)), in place and without recursion.
#pragma once

#include <stdint.h>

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

// keys: [lists][items][width]. order: [lists][count], the indices of the first items in sorted order.
// Items compare by their keys in turn, and equal items keep their order. 0 < count <= items.
template <bool Descending, class T>
inline void rank(const T* keys, int64_t* order, int lists, int items, int width, int count) {
  for (int list = 0; list < lists; ++list, keys += items * width, order += count) {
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

}  // namespace tw
