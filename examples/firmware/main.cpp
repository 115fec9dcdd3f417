// Says which of ten words is spoken in the first second of a clip, and how many cycles the model took.
#include <string.h>

#include "board.h"
#include "kws.h"
#include "mfcc.h"

__asm__(".pushsection .rodata\nclip_start: .incbin \"clip.wav\"\nclip_end:\n.popsection");
extern "C" const char clip_start[], clip_end[];

namespace {

const char* const words[] = {"down", "go", "left", "no", "off", "on", "right", "stop", "up", "yes", "silence", "unknown"};

kws::Workspace workspace;
int8_t features[mfcc::frames][mfcc::coefficients], scores[sizeof words / sizeof *words];
static_assert(sizeof features == KWS_INPUT_0_BYTES && sizeof scores == KWS_OUTPUT_0_BYTES, "This is another model.");

template <class T>
T read(const char* place) {
  T value;
  memcpy(&value, place, sizeof value);
  return value;
}

// The first second of the samples. A shorter clip goes on in silence.
struct Clip {
  const char* samples;
  int count;

  int operator[](int i) const { return i < count ? read<int16_t>(samples + 2 * i) : 0; }
};

// It has no samples unless the file is a WAV file with one channel of 16 bits at the model's rate.
Clip open_clip() {
  bool is_usable = false;
  for (const char* chunk = clip_start + 12; clip_end - chunk >= 24;) {
    const uint32_t stated = read<uint32_t>(chunk + 4), left = clip_end - chunk - 8, size = stated < left ? stated : left;
    if (!memcmp(chunk, "fmt ", 4)) {
      is_usable = read<uint16_t>(chunk + 10) == 1 && read<uint32_t>(chunk + 12) == mfcc::rate &&
                  read<uint16_t>(chunk + 22) == 16;
    }
    if (!memcmp(chunk, "data", 4) && is_usable) return {chunk + 8, size / 2 < mfcc::rate ? int(size / 2) : mfcc::rate};
    chunk += 8 + size + size % 2;
  }
  return {};
}

// The model's header gives the scale and the zero point of its input.
int8_t quantized(float value) {
  const float steps = roundf(value / KWS_INPUT_0_SCALE) + KWS_INPUT_0_ZERO_POINT;
  return int8_t(steps < -128 ? -128 : steps > 127 ? 127 : steps);
}

}  // namespace

int application() {
  const Clip clip = open_clip();
  if (!clip.samples) return print("The clip must be a WAV file with one channel of 16-bit samples at 16 kHz.\n"), 1;
  int peak = 1;
  for (int i = 0; i < clip.count; ++i) peak = clip[i] > peak ? clip[i] : peak;
  for (int frame = 0; frame < mfcc::frames; ++frame) {
    float values[mfcc::coefficients];
    mfcc::of_frame([&](int i) { return float(clip[frame * mfcc::frame_step + i]) / peak; }, values);
    for (int k = 0; k < mfcc::coefficients; ++k) features[frame][k] = quantized(values[k]);
  }

  const uint32_t before = cycles();
  const int status = kws::run(&features[0][0], scores, &workspace);
  const uint32_t taken = cycles() - before;
  if (status != TW_OK) return print("The model failed with status "), print(status), print("\n"), 1;

  int best = 0;
  print("scores:");
  for (int i = 0; i < int(sizeof scores); ++i) {
    print(" "), print(scores[i]);
    best = scores[i] > scores[best] ? i : best;
  }
  const float chance = (scores[best] - KWS_OUTPUT_0_ZERO_POINT) * KWS_OUTPUT_0_SCALE;
  print("\nword: "), print(words[best]), print(", "), print(int32_t(100 * chance)), print("%\n");
  print("cycles: "), print(int32_t(taken)), print("\n");
  return 0;
}
