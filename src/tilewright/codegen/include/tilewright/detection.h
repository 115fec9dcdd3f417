// Non-max suppression and RoI align.
#pragma once

#include <stdint.h>

#include "sort.h"

namespace tw {

// Intersection over union of two boxes, each given as two low coordinates and then two high ones.
inline float box_overlap(const float* a, const float* b) {
  float shared = 1;
  for (int axis = 0; axis < 2; ++axis) {
    const float low = a[axis] > b[axis] ? a[axis] : b[axis];
    const float high = a[axis + 2] < b[axis + 2] ? a[axis + 2] : b[axis + 2];
    if (!(high > low)) return 0;
    shared *= high - low;
  }
  // Stored first, so that no multiply-add is fused and an overlap that equals the threshold does so on every target.
  const volatile float areas[] = {(a[2] - a[0]) * (a[3] - a[1]), (b[2] - b[0]) * (b[3] - b[1]), shared};
  return areas[2] / (areas[0] + areas[1] - areas[2]);
}

// corners: [images][boxes][4]. scores: [images][classes][boxes]. heap: [boxes], scratch.
// rows: [images * classes * most][3] gets (image, class, box) for the `*count` boxes that are kept, and then zeros.
inline void suppress_boxes(const float* corners, const float* scores, const int64_t* wanted, const float* most_overlap,
                           const float* least_score, int64_t* rows, int64_t* count, int32_t* heap, int images,
                           int classes, int boxes, int most) {
  const int64_t quota = *wanted < most ? *wanted : most;
  int kept = 0;
  for (int image = 0; image < images; ++image, corners += 4 * boxes) {
    for (int category = 0; category < classes; ++category, scores += boxes) {
      const auto better = [=](int32_t a, int32_t b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); };
      int size = 0;
      for (int box = 0; box < boxes; ++box) {
        if (scores[box] > *least_score) heap[size++] = box;
      }
      make_heap(heap, size, better);
      for (const int first = kept; size > 0 && kept - first < quota; --size) {
        const int32_t box = pop_heap(heap, size, better);
        int rival = first;
        while (rival < kept && !(box_overlap(corners + 4 * rows[3 * rival + 2], corners + 4 * box) > *most_overlap)) {
          ++rival;
        }
        if (rival < kept) continue;
        rows[3 * kept] = image;
        rows[3 * kept + 1] = category;
        rows[3 * kept + 2] = box;
        ++kept;
      }
    }
  }
  for (int i = 3 * kept; i < 3 * images * classes * most; ++i) rows[i] = 0;
  *count = kept;
}

enum class Pooling { mean, largest };

// The two pixels around a coordinate, and their weights. More than a pixel outside the image, both weigh nothing.
template <class T>
struct LinearTaps {
  int pixel[2] = {0, 0};
  T weight[2] = {0, 0};
  bool inside;

  inline LinearTaps(T at, int extent) : inside(at >= -1 && at <= static_cast<T>(extent)) {
    if (!inside) return;
    const T last = static_cast<T>(extent - 1);
    at = at < 0 ? 0 : at > last ? last : at;
    pixel[0] = static_cast<int>(at);
    pixel[1] = pixel[0] + (pixel[0] + 1 < extent);
    weight[1] = at - static_cast<T>(pixel[0]);
    weight[0] = 1 - weight[1];
  }
};

// One side of a region, divided into bins and each bin into samples.
template <class T>
struct SampledSide {
  T start, step;
  int samples, extent;

  inline SampledSide(T from, T size, int bins, int wanted, int pixels)
      : start(from), step(size / static_cast<T>(bins)), samples(wanted), extent(pixels) {
    if (wanted == 0 && step > 0) samples = static_cast<int>(step) + (static_cast<T>(static_cast<int>(step)) < step);
  }

  inline LinearTaps<T> taps(int bin, int sample) const {
    const T offset = (static_cast<T>(sample) + T{0.5}) * step / static_cast<T>(samples);
    return {start + static_cast<T>(bin) * step + offset, extent};
  }
};

template <Pooling Mode, class T>
inline T pool_bin(const T* plane, const SampledSide<T>& down, const SampledSide<T>& across, int row, int column) {
  if (down.samples == 0 || across.samples == 0) return 0;
  T result = 0;
  bool first = true;
  const auto combine = [&](T term) {
    result = Mode == Pooling::mean ? result + term : first || term > result ? term : result;
    first = false;
  };
  for (int i = 0; i < down.samples; ++i) {
    const LinearTaps<T> y = down.taps(row, i);
    if (!y.inside) {
      combine(0);
      continue;
    }
    for (int j = 0; j < across.samples; ++j) {
      const LinearTaps<T> x = across.taps(column, j);
      for (int a = 0; a < 2; ++a) {
        for (int b = 0; b < 2; ++b) {
          // A pixel without weight, as for a sample outside the image, is not read: it could be NaN.
          const T weight = y.weight[a] * x.weight[b];
          combine(weight == 0 ? 0 : weight * plane[y.pixel[a] * across.extent + x.pixel[b]]);
        }
      }
    }
  }
  return Mode == Pooling::mean ? result / (static_cast<T>(down.samples) * static_cast<T>(across.samples)) : result;
}

// images: [][channels][height][width]. regions: [count][4] as (left, top, width, height), whose sizes fit an int.
// owners: [count], the image of each region. output: [count][channels][rows][columns].
// `samples` are taken along each side of a bin; 0 means one for every pixel.
template <Pooling Mode, class T>
inline void pool_regions(const T* images, const T* regions, const int64_t* owners, T* output, int count, int channels,
                         int height, int width, int rows, int columns, int samples) {
  for (int r = 0; r < count; ++r, regions += 4) {
    const SampledSide<T> across(regions[0], regions[2], columns, samples, width);
    const SampledSide<T> down(regions[1], regions[3], rows, samples, height);
    for (int c = 0; c < channels; ++c) {
      const T* plane = images + (owners[r] * channels + c) * height * width;
      for (int row = 0; row < rows; ++row) {
        for (int column = 0; column < columns; ++column) *output++ = pool_bin<Mode>(plane, down, across, row, column);
      }
    }
  }
}

}  // namespace tw
