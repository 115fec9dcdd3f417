// A clock that never goes back.
#pragma once

#include <stdint.h>

#if defined(_WIN32)
namespace tw::os {
int read_counter(int64_t* ticks) __asm__("QueryPerformanceCounter");
int read_counter_rate(int64_t* ticks) __asm__("QueryPerformanceFrequency");
}  // namespace tw::os
#else
#include <time.h>
#endif

namespace tw {
namespace {

inline uint64_t nanoseconds() {
  constexpr int64_t second = 1000000000;
#if defined(_WIN32)
  int64_t ticks, rate;
  os::read_counter(&ticks);
  os::read_counter_rate(&rate);
  return static_cast<uint64_t>(ticks / rate * second + ticks % rate * second / rate);
#else
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return static_cast<uint64_t>(now.tv_sec * second + now.tv_nsec);
#endif
}

}  // namespace
}  // namespace tw
