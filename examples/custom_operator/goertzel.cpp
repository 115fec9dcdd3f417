#include <math.h>
#include <stdint.h>

// The amplitude of each of a few frequencies in one frame, by Goertzel's recurrence under a Hann window.
static void goertzel(const float* frame, const float* frequencies, float* amplitudes, float* windowed,
                     int64_t samples, int64_t count, float sample_rate) {
  const float turn = 6.2831853f;
  for (int64_t t = 0; t < samples; ++t) {
    windowed[t] = frame[t] * (0.5f - 0.5f * cosf(turn * float(t) / float(samples)));
  }
  for (int64_t k = 0; k < count; ++k) {
    const float angle = turn * frequencies[k] / sample_rate;
    const float feedback = 2 * cosf(angle);
    float last = 0, before = 0;
    for (int64_t t = 0; t < samples; ++t) {
      const float next = windowed[t] + feedback * last - before;
      before = last;
      last = next;
    }
    amplitudes[k] = 4 * hypotf(last - before * cosf(angle), before * sinf(angle)) / float(samples);
  }
}
