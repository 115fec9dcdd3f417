// Small loops, each of which is limited by one property of the processor. `measure.py` times them.
//
// Each runs `steps` steps over `count` elements at `data`. TW_VECTOR_BYTES and TW_THREADS describe the target.
#include "tilewright/threads.h"
#include "tilewright/vector.h"

namespace {

constexpr int lanes = TW_VECTOR_BYTES / 4;
using Vector = tw::Vec<float, lanes>;

// Keeps a value in a register, and hides it from the optimizer.
template <class V>
TW_INLINE void keep(V& value) {
#if defined(__x86_64__)
  __asm__ volatile("" : "+v"(value));
#else
  __asm__ volatile("" : "+w"(value));
#endif
}

// Each addition needs the one before it, so it takes one cycle. Some cores fold additions of constants.
void wait(long cycles, long term) {
  long sum = 0;
  for (long cycle = 0; cycle < cycles; cycle += 16) {
    TW_UNROLL for (int i = 0; i < 16; ++i) {
      sum += term;
      __asm__ volatile("" : "+r"(sum), "+r"(term));
    }
  }
}

template <int Chains, int Lanes>
void multiply_adds(long steps) {
  tw::Vec<float, Lanes> sums[Chains] = {}, factor = {};
  keep(factor);
  for (long step = 0; step < steps; step += Chains) {
    TW_UNROLL for (int i = 0; i < Chains; ++i) sums[i] += sums[i] * factor, keep(sums[i]);
  }
}

void read(const Vector* data, long count) {
  for (long i = 0; i + 8 <= count; i += 8) {
    TW_UNROLL for (int j = 0; j < 8; ++j) {
      Vector value = data[i + j];
      keep(value);
    }
  }
}

void write(Vector* data, long count) {
  Vector value = {};
  for (long i = 0; i + 8 <= count; i += 8) {
    keep(value);
    TW_UNROLL for (int j = 0; j < 8; ++j) data[i + j] = value;
  }
}

// Each call goes on where the last one stopped, so that it finds nothing in the caches by repeating it.
template <int Chains>
void chase(long steps, uint32_t* data, long count) {
  volatile uint32_t* const places = data + count;
  uint32_t at[Chains];
  for (int i = 0; i < Chains; ++i) at[i] = places[i];
  for (long step = 0; step < steps; step += Chains) {
    TW_UNROLL for (int i = 0; i < Chains; ++i) at[i] = data[at[i]];
  }
  for (int i = 0; i < Chains; ++i) places[i] = at[i];
}

}  // namespace

#define PROBE(name)                                                                                     \
  extern "C" __attribute__((visibility("default"))) void name(long steps, [[maybe_unused]] void* data, \
                                                              [[maybe_unused]] long count)

PROBE(clock_cycle) { wait(steps, count); }
PROBE(dependent_multiply_add) { multiply_adds<1, lanes>(steps); }
PROBE(multiply_add) { multiply_adds<12, lanes>(steps); }
PROBE(narrow_multiply_add) { multiply_adds<12, 4>(steps); }

// A step is one pass over `count` bytes.
PROBE(read_pass) {
  while (steps--) read(static_cast<Vector*>(data), count / sizeof(Vector));
}
PROBE(write_pass) {
  while (steps--) write(static_cast<Vector*>(data), count / sizeof(Vector));
}

// The same, with three loads from the first cache beside each one that streams in, as in a register tile.
PROBE(mixed_pass) {
  const Vector* const all = static_cast<Vector*>(data);
  while (steps--) {
    for (const Vector* next = all; next + 4 <= all + count / sizeof(Vector); next += 4) {
      TW_UNROLL for (int j = 0; j < 16; ++j) {
        Vector value = *static_cast<const volatile Vector*>(j % 4 ? all + j : next + j / 4);
        keep(value);
      }
    }
  }
}

// A step is one load from a ring of `count` indices, each of which names the next. Each chain's place follows the ring.
PROBE(dependent_load) { chase<1>(steps, static_cast<uint32_t*>(data), count); }
PROBE(independent_load) { chase<12>(steps, static_cast<uint32_t*>(data), count); }

// A step is a branch on one of `count` bytes.
PROBE(branch) {
  for (long step = 0; step < steps; ++step) {
    if (static_cast<char*>(data)[step & (count - 1)]) __asm__ volatile("nop");
  }
}

// In a step, each thread waits for `count` cycles.
PROBE(parallel_wait) {
  const tw::KeepAwake awake;
  while (steps--) tw::parallel_for<TW_THREADS>(tw_context{}, [&](int i) { wait(count, i); });
}

// In a step, each thread reads its own share of `count` bytes.
PROBE(parallel_read_pass) {
  const tw::KeepAwake awake;
  const long share = count / sizeof(Vector) / TW_THREADS;
  while (steps--) {
    tw::parallel_for<TW_THREADS>(tw_context{}, [&](int i) { read(static_cast<Vector*>(data) + i * share, share); });
  }
}

// In a step, each thread writes its own share, and then reads that of the next.
PROBE(exchange) {
  const tw::KeepAwake awake;
  const long share = count / sizeof(Vector) / TW_THREADS;
  Vector* const all = static_cast<Vector*>(data);
  while (steps--) {
    tw::parallel_for<TW_THREADS>(tw_context{}, [&](int i) { write(all + i * share, share); });
    tw::parallel_for<TW_THREADS>(tw_context{}, [&](int i) { read(all + (i + 1) % TW_THREADS * share, share); });
  }
}
