// Plays the keys on the command line as noisy telephone tones, and prints those that the model hears.

#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "keypad.h"

namespace {

constexpr std::size_t frame_length = 256;
const std::string keys = "123A456B789C*0#D";

// Each key sounds for three frames, and is followed by a pause of two.
std::vector<float> play(const std::string& number) {
  const double low[] = {697, 770, 852, 941}, high[] = {1209, 1336, 1477, 1633};
  std::minstd_rand random;
  std::uniform_real_distribution<float> hiss(0.3f, 0.7f);  // on an offset, as from a cheap microphone
  std::vector<float> audio;
  for (const char pressed : number) {
    const std::size_t key = keys.find(pressed);
    for (std::size_t t = 0; t < 5 * frame_length; ++t) {
      const double phase = 6.283185307179586 * double(t) / 8000;
      const bool sounds = key != std::string::npos && t < 3 * frame_length;
      const double tones = sounds ? std::sin(phase * low[key / 4]) + std::sin(phase * high[key % 4]) : 0;
      audio.push_back(float(0.4 * tones) + hiss(random));
    }
  }
  return audio;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<float> audio = play(argc > 1 ? argv[1] : "0123456789");
  alignas(KEYPAD_WORKSPACE_ALIGN) static unsigned char workspace[KEYPAD_WORKSPACE_BYTES];
  std::size_t previous = keys.size();
  for (std::size_t start = 0; start < audio.size(); start += frame_length) {
    float probabilities[17];
    const void* inputs[] = {&audio[start]};
    void* outputs[] = {probabilities};
    if (keypad_run(inputs, outputs, workspace) != 0) return 1;
    const auto heard = std::size_t(std::max_element(probabilities, probabilities + 17) - probabilities);
    if (heard != previous && heard < keys.size()) std::cout << keys[heard];
    previous = heard;
  }
  std::cout << '\n';
}
