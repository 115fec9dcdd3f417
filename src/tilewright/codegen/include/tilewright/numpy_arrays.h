// NumPy's arrays as the arguments of a function under tw.jit. Define TW_OBJECT_BYTES as the size of a Python object.
#pragma once

#include "heap.h"

namespace tw {
namespace {

// The fields that NumPy's own macros read, which are therefore fixed by its binary interface.
struct NumPyArray {
  char object[TW_OBJECT_BYTES];
  char* data;
  int axes;
  const ptrdiff_t* shape;
  const ptrdiff_t* strides;
  const void* base;
  const void* dtype;
  int flags;

  bool is_dense() const { return (flags & 0x101) == 0x101; }  // row-major and aligned
  bool is_writable() const { return flags & 0x400; }

  ptrdiff_t count() const {
    ptrdiff_t product = 1;
    for (int axis = 0; axis < axes; ++axis) product *= shape[axis];
    return product;
  }

  // From the first byte of its elements to the last.
  Extent extent(size_t element) const {
    if (!count()) return {data, 0};
    ptrdiff_t low = 0, high = 0;
    for (int axis = 0; axis < axes; ++axis) (strides[axis] < 0 ? low : high) += (shape[axis] - 1) * strides[axis];
    return {data + low, size_t(high - low) + element};
  }

  // False only if each axis steps over all that the axes of smaller strides reach.
  bool may_overlap_itself(size_t element) const {
    for (int axis = 0; axis < axes && !is_dense(); ++axis) {
      const ptrdiff_t step = llabs(strides[axis]);
      ptrdiff_t reach = ptrdiff_t(element);
      for (int other = 0; other < axes; ++other) {
        if (other != axis && llabs(strides[other]) <= step) reach += (shape[other] - 1) * llabs(strides[other]);
      }
      if (shape[axis] > 1 && step < reach) return true;
    }
    return false;
  }
};

inline bool may_overlap(Extent a, Extent b) { return outputs_overlap<2>({a, b}, 1); }

// The elements of an array, dense and row-major. They are a copy if the array is not, which is written back at the end.
template <class T, int Parts, bool IsWritten>
class Dense {
 public:
  TW_INLINE explicit Dense(const NumPyArray* array) : data(reinterpret_cast<T*>(array->data)), array(array) {
    if (array->is_dense() || !array->count()) return;
    if ((data = copy = static_cast<T*>(malloc(array->count() * element)))) move<false>(array->data, copy, 0);
  }
  Dense(const Dense&) = delete;
  TW_INLINE ~Dense() {
    if (!copy) return;
    if (IsWritten) move<true>(array->data, copy, 0);
    free(copy);
  }

  T* data;

 private:
  static constexpr size_t element = Parts * sizeof(T);

  template <bool IsBack>
  TW_INLINE static void move_element(char* strided, T* dense) {
    IsBack ? __builtin_memcpy(strided, dense, element) : __builtin_memcpy(dense, strided, element);
  }

  // Returns the end of the dense elements. Rows go eight at a time, so that a transposed array is read by whole lines.
  template <bool IsBack>
  TW_LAYER T* move(char* strided, T* dense, int axis) const {
    const int left = array->axes - axis;
    if (left > 2) {
      for (ptrdiff_t i = 0; i < array->shape[axis]; ++i) dense = move<IsBack>(strided + i * array->strides[axis], dense, axis + 1);
      return dense;
    }
    const ptrdiff_t rows = left == 2 ? array->shape[axis] : 1, down = left == 2 ? array->strides[axis] : 0;
    const ptrdiff_t columns = left ? array->shape[array->axes - 1] : 1, across = left ? array->strides[array->axes - 1] : 0;
    const ptrdiff_t height = left == 2 && llabs(down) < llabs(across) ? 8 : 1;
    for (ptrdiff_t top = 0; top < rows; top += height) {
      if (height == 1) {
        for (ptrdiff_t j = 0; j < columns; ++j) move_element<IsBack>(strided + top * down + j * across, dense + (top * columns + j) * Parts);
        continue;
      }
      for (ptrdiff_t j = 0; j < columns; ++j) {
        for (ptrdiff_t i = top; i < top + height && i < rows; ++i) {
          move_element<IsBack>(strided + i * down + j * across, dense + (i * columns + j) * Parts);
        }
      }
    }
    return dense + rows * columns * Parts;
  }

  const NumPyArray* array;
  T* copy = nullptr;
};

}  // namespace
}  // namespace tw
