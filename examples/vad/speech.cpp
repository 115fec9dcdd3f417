// Prints when someone speaks in a WAV file, which it reads 32 ms at a time. The model's memory is its state.
#include <stdio.h>
#include <string.h>

#include "silero.h"
#include "wav.h"

namespace {

constexpr int rate = 16000;
// The model reads the end of the last frame again, before each new one.
constexpr int overlap = 64, frame = SILERO_INPUT_0_ELEMENTS - overlap;
// Speech starts at the first probability, and ends after a pause that falls below the second.
constexpr float speech_above = 0.5f, silence_below = 0.35f;
constexpr double shortest_pause = 0.1;

silero::Workspace workspace;
silero::State state;

class Segments {
 public:
  void add(double time, float probability) {
    if (probability >= speech_above) {
      pause_ = -1;
      if (start_ < 0) start_ = time;
    } else if (start_ >= 0 && probability < silence_below) {
      if (pause_ < 0) pause_ = time;
      if (time - pause_ >= shortest_pause) finish(time);
    }
  }

  void finish(double time) {
    if (start_ >= 0) printf("speech from %.2f s to %.2f s\n", start_, pause_ < 0 ? time : pause_);
    fflush(stdout);
    start_ = pause_ = -1;
  }

 private:
  double start_ = -1, pause_ = -1;
};

}  // namespace

int main(int argc, char** argv) {
  const bool each_frame = argc == 3 && !strcmp(argv[1], "--probabilities");
  if (argc != 2 && !each_frame) {
    fprintf(stderr, "usage: speech [--probabilities] FILE.wav, or - for standard input\n");
    return 2;
  }
  const char* path = argv[argc - 1];
  FILE* file = strcmp(path, "-") ? fopen(path, "rb") : stdin;
  if (!file) {
    perror(path);
    return 2;
  }
  Wav wav(file);
  if (const char* fault = wav.start(rate)) {
    fprintf(stderr, "%s: %s. Convert it, as with: ffmpeg -i INPUT -ar %d OUTPUT.wav\n", path, fault, rate);
    return 2;
  }
  Segments segments;
  float window[overlap + frame] = {}, probability;
  double time = 0;
  while (const int count = wav.read(window + overlap, frame)) {
    memset(window + overlap + count, 0, (frame - count) * sizeof(float));
    if (const int status = silero::run(window, &probability, &state, &workspace)) {
      fprintf(stderr, "the run failed with status %d\n", status);
      return 1;
    }
    if (each_frame) {
      printf("%.3f %.6f\n", time, probability);
    } else {
      segments.add(time, probability);
    }
    memcpy(window, window + frame, overlap * sizeof(float));
    time += double(count) / rate;
  }
  segments.finish(time);
  return 0;
}
