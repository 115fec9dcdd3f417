// Takes the place of the library's probe.h in a program with a runner, which is told when each layer ends.
#pragma once

namespace tw {

// A negative `layer` marks the start of a run.
void probe(int layer);

}  // namespace tw
