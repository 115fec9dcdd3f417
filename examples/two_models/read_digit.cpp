// Draws a vertical stroke, and reads it with two models. An argument repeats that, and prints the fastest time too.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "digits.h"
#include "shrink.h"

// Models that run in turn can share a workspace.
static union {
  shrink::Workspace first;
  digits::Workspace second;
} workspace;

int main(int argc, char** argv) {
  uint8_t drawing[32][32] = {};
  for (auto& row : drawing) std::fill(row + 12, row + 20, 255);
  float image[SHRINK_OUTPUT_0_ELEMENTS], scores[DIGITS_OUTPUT_0_ELEMENTS];

  std::chrono::duration<double> fastest = std::chrono::hours(1);
  for (int left = argc > 1 ? std::max(1, std::atoi(argv[1])) : 1; left > 0; --left) {
    const auto start = std::chrono::steady_clock::now();
    if (shrink::run(drawing[0], image, &workspace) != TW_OK || digits::run(image, scores, &workspace) != TW_OK) return 1;
    fastest = std::min<decltype(fastest)>(fastest, std::chrono::steady_clock::now() - start);
  }
  const int digit = static_cast<int>(std::max_element(scores, scores + DIGITS_OUTPUT_0_ELEMENTS) - scores);
  std::printf("%d, read by the code for %s\n", digit, digits_target());
  if (argc > 1) std::printf("%.9f s\n", fastest.count());
}
