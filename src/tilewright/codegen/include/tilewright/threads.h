// parallel_for, on the caller's routine or on the program's pool of threads.
//
// Define TW_NO_THREAD_POOL to leave the pool out. Without a routine of the caller's, tasks then run in turn.
#pragma once

#include "array.h"
#include "context.h"
#include "denormals.h"

#if defined(__wasm__) && !defined(__wasm_atomics__) && !defined(TW_NO_THREAD_POOL)
#define TW_NO_THREAD_POOL
#endif
#ifndef TW_NO_THREAD_POOL
#include "pool.h"
#endif

namespace tw {
namespace {

#ifdef TW_NO_THREAD_POOL
struct KeepAwake {
  KeepAwake() {}
};

inline void stop_threads() {}
#endif

// A task's share of a loop. It runs in the mode for subnormals of the thread that started the loop.
template <class Body>
struct Share {
  Body body;
  FloatControl control;

  __attribute__((noinline)) void compute(int worker) const { body(worker); }

  static void run(void* closure, int worker) {
    const Share& share = *static_cast<const Share*>(closure);
    Denormals denormals;
    denormals.follow(share.control);
    share.compute(worker);
  }
};

// Calls body(worker) once for each worker in [0, Threads).
template <int Threads, class Body>
TW_INLINE void parallel_for(const tw_context& context, Body body) {
  Share<Body> share{body, float_control()};
  if (context.parallel_for) {
    // The caller's routine does not flush subnormals, and neither do the threads that it may start.
    Denormals denormals;
    denormals.follow(0);
    return context.parallel_for(context.user, Threads, share.run, &share);
  }
#ifndef TW_NO_THREAD_POOL
  if (Pool().run(Threads, share.run, &share)) return;
#endif
  for (int worker = 0; worker < Threads; ++worker) share.compute(worker);
}

}  // namespace
}  // namespace tw
