// A warp's product of two tiles in shared memory, on tensor cores. T is uint16_t for float16, or float for TF32.
#pragma once

#include "gpu.h"

namespace tw {
namespace {
namespace gpu {

// Loads the operand for 16 rows or columns and one step of the sum, from `offset` elements after `first`. They are
// `Across` elements apart, and the terms of the sum are `Along` apart. The parts are the first eight and the last eight
// for the first half of the step, and then the same for its second half.
template <class T, int Across, int Along, class Element>
TW_DEVICE void load_fragment(uint32_t (&parts)[4], Element& first, int offset) {
  const int lane = threadIdx.x % 32;
  if constexpr (sizeof(T) == 2) {
    const int corner = lane / 8 % 2 * 8 * Across + lane / 16 * 8 * Along;
    load_matrices<Along != 1>(parts, beyond(first, offset + corner + lane % 8 * (Along == 1 ? Across : Along)));
  } else {
    TW_UNROLL for (int part = 0; part < 4; ++part) {
      parts[part] = to_tf32(beyond(first, offset + (part % 2 * 8 + lane / 4) * Across + (part / 2 * 4 + lane % 4) * Along));
    }
  }
}

// Adds a product over `Depth` terms. `left` and `right` are the first elements of the warp's rows and columns.
// The lane `4 * g + m` has the row `8 * i + g` and the column `8 * (j / 2) + 2 * m + j % 2` in `sum[i][j]`.
template <class T, int Depth, int LeftAcross, int LeftAlong, int RightAcross, int RightAlong, int Rows, int Columns,
          class Element>
TW_DEVICE void multiply_tiles(float (&sum)[Rows][Columns], Element&& left, Element&& right) {
  TW_UNROLL for (int k = 0; k < Depth; k += 32 / int(sizeof(T))) {
    uint32_t a[Rows / 2][4], b[Columns / 4][4];
    TW_UNROLL for (int i = 0; i < Rows / 2; ++i) {
      load_fragment<T, LeftAcross, LeftAlong>(a[i], left, 16 * i * LeftAcross + k * LeftAlong);
    }
    TW_UNROLL for (int j = 0; j < Columns / 4; ++j) {
      load_fragment<T, RightAcross, RightAlong>(b[j], right, 16 * j * RightAcross + k * RightAlong);
    }
    TW_UNROLL for (int i = 0; i < Rows; i += 2) {
      TW_UNROLL for (int j = 0; j < Columns; j += 2) {
        multiply_fragments<T>(sum[i][j], sum[i][j + 1], sum[i + 1][j], sum[i + 1][j + 1], a[i / 2], b[j / 4][j / 2 % 2],
                              b[j / 4][j / 2 % 2 + 2]);
      }
    }
  }
}

}  // namespace gpu
}  // namespace
}  // namespace tw
