// Only in the builds that time or inspect layers: a mark after each layer.
#pragma once

#include "clock.h"

struct TwProbe {
  double* seconds;              // if set, each layer's time is added to its entry
  void (*inspect)(int layer);  // if set, called after each layer
  double last;
};

extern "C" {
__attribute__((visibility("default"))) TwProbe tw_probe;
}

namespace tw {
namespace {

// A negative `layer` marks the start of a run.
inline void probe(int layer) {
  const double seconds = 1e-9 * static_cast<double>(nanoseconds());
  if (layer >= 0 && tw_probe.seconds) tw_probe.seconds[layer] += seconds - tw_probe.last;
  if (layer >= 0 && tw_probe.inspect) tw_probe.inspect(layer);
  tw_probe.last = seconds;
}

}  // namespace
}  // namespace tw
