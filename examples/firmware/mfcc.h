// The features that MLPerf Tiny's keyword model was trained on: 10 cepstral coefficients for each frame of 30 ms.
#pragma once

#include <math.h>
#include <stdint.h>

namespace mfcc {

constexpr int rate = 16000, frames = 49, coefficients = 10, frame_length = 480, frame_step = 320;
constexpr int points = 512, bands = 40;
constexpr float pi = 3.14159265f, lowest_hertz = 20, highest_hertz = 4000;

// The Fourier transform in place, by halves. The result is in the order of the reversed bits of its index.
inline void transform(float* real, float* imaginary) {
  for (int half = points / 2; half > 0; half /= 2) {
    for (int k = 0; k < half; ++k) {
      const float c = cosf(pi * k / half), s = -sinf(pi * k / half);
      for (int i = k; i < points; i += 2 * half) {
        const float a = real[i] - real[i + half], b = imaginary[i] - imaginary[i + half];
        real[i] += real[i + half], imaginary[i] += imaginary[i + half];
        real[i + half] = a * c - b * s, imaginary[i + half] = a * s + b * c;
      }
    }
  }
}

inline int reversed(int index) {
  int result = 0;
  for (int bit = 1; bit < points; bit *= 2) result = 2 * result + ((index & bit) != 0);
  return result;
}

inline float mel(float hertz) { return 1127 * logf(1 + hertz / 700); }

// `sample(i)` gives the frame's samples, scaled so that the greatest of the whole clip is 1.
template <class Sample>
void of_frame(Sample sample, float (&result)[coefficients]) {
  static float real[points], imaginary[points];
  for (int i = 0; i < points; ++i) {
    real[i] = i < frame_length ? sample(i) * (0.5f - 0.5f * cosf(2 * pi * i / frame_length)) : 0;
    imaginary[i] = 0;
  }
  transform(real, imaginary);
  // Each frequency is shared between the two triangular bands whose peaks are beside it.
  float energies[bands + 2] = {};
  const float spacing = (mel(highest_hertz) - mel(lowest_hertz)) / (bands + 1);
  for (int bin = 1; bin <= points / 2; ++bin) {
    const float place = (mel(float(bin) * rate / points) - mel(lowest_hertz)) / spacing;
    if (place < 0 || place >= bands + 1) continue;
    const int below = int(place), at = reversed(bin);
    const float size = sqrtf(real[at] * real[at] + imaginary[at] * imaginary[at]);
    energies[below] += size * (below + 1 - place), energies[below + 1] += size * (place - below);
  }
  for (float& energy : energies) energy = logf(energy + 1e-6f);
  for (int k = 0; k < coefficients; ++k) {
    result[k] = 0;
    for (int band = 0; band < bands; ++band) result[k] += energies[band + 1] * cosf(pi * k * (band + 0.5f) / bands);
    result[k] *= sqrtf(2.0f / bands);
  }
}

}  // namespace mfcc
