// Reads 16-bit samples from a WAV file or a pipe, with the channels mixed into one.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <string.h>

class Wav {
 public:
  explicit Wav(FILE* file) : file_(file) {}

  // Reads up to the first sample. Returns what is wrong with the file, or null.
  const char* start(uint32_t rate) {
    unsigned char head[40];
    if (!take(head, 12) || memcmp(head, "RIFF", 4) || memcmp(head + 8, "WAVE", 4)) return "this is not a WAV file";
    while (take(head, 8)) {
      uint64_t bytes = number(head + 4, 4);
      if (!memcmp(head, "data", 4)) {
        left_ = bytes ? bytes : UINT64_MAX;  // A program that writes to a pipe does not know the length.
        return channels_ ? nullptr : "the samples come before their format";
      }
      bytes += bytes % 2;
      if (!memcmp(head, "fmt ", 4) && bytes >= 16) {
        const size_t known = bytes < sizeof head ? bytes : sizeof head;
        if (!take(head, known)) break;
        bytes -= known;
        const bool is_extensible = number(head, 2) == 0xFFFE && known == sizeof head;
        if (number(head + (is_extensible ? 24 : 0), 2) != 1 || number(head + 14, 2) != 16) {
          return "the samples are not 16-bit integers";
        }
        if (number(head + 4, 4) != rate) return "the sample rate is not the model's";
        channels_ = number(head + 2, 2);
      }
      while (bytes > 0 && take(head, 1)) --bytes;
    }
    return "the file is cut short";
  }

  // Reads up to `count` samples, from -1 to 1, and returns how many there were.
  int read(float* samples, int count) {
    for (int n = 0; n < count; ++n) {
      int32_t sum = 0;
      for (uint32_t channel = 0; channel < channels_; ++channel, left_ -= 2) {
        unsigned char pair[2];
        if (left_ < 2 || !take(pair, 2)) return n;
        sum += int16_t(number(pair, 2));
      }
      samples[n] = sum / (32768.0f * channels_);
    }
    return count;
  }

 private:
  bool take(unsigned char* bytes, size_t count) { return fread(bytes, 1, count, file_) == count; }

  static uint32_t number(const unsigned char* bytes, int count) {
    return count ? bytes[0] | number(bytes + 1, count - 1) << 8 : 0;
  }

  FILE* file_;
  uint32_t channels_ = 0;
  uint64_t left_ = 0;
};
