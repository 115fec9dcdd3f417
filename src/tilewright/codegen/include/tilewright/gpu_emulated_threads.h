// Runs a kernel on the processor: one block at a time, with a fibre for each of its threads.
//
// A thread runs until it ends, or waits at a barrier or for the rest of its warp. The order of the blocks changes from
// launch to launch, and that of the threads from one wait to the next: forward, backward, and scattered.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

namespace tw {
namespace {
namespace gpu {

struct Shadow;

struct PendingCopy {
  void* to;
  const void* from;
  Shadow* shadows;
  int count, bytes;
};

struct Fibre {
  enum State { ready, at_barrier, in_warp, ended };
  State state;
  int line;            // where it waits
  int exchanges;       // how often it has met its warp
  char given[2][48];   // what it has given the warp, this time and the last
  int copy_count, copy_room;
  PendingCopy* copies;
  jmp_buf resume;
  char* stack;
  bool is_started;
};

struct Emulator {
  static constexpr int max_threads = 1024, stack_bytes = 256 << 10;
  Fibre fibres[max_threads];
  jmp_buf scheduler;
  void (*body)(void*);
  void* closure;
  struct { int x; } thread, block;
  // The clock moves on with each block and each barrier. Accesses at the same time are in no order.
  uint32_t now = 1, block_start, launch_start;
  unsigned launches, rounds;
  uint64_t global_bytes;
  char fault[400];
};
Emulator emulator;

// Ends the launch. The run then returns a status, and `emulator.fault` says why.
[[noreturn]] __attribute__((noinline, format(printf, 2, 3))) void fault(int line, const char* format, ...) {
  const int length = snprintf(emulator.fault, sizeof emulator.fault, "line %d, block %d, thread %d: ", line,
                              emulator.block.x, emulator.thread.x);
  va_list values;
  va_start(values, format);
  vsnprintf(emulator.fault + length, sizeof emulator.fault - length, format, values);
  va_end(values);
  _longjmp(emulator.scheduler, 1);
}

inline Fibre& this_fibre() { return emulator.fibres[emulator.thread.x]; }

__attribute__((noinline)) void suspend(Fibre::State state, int line) {
  Fibre& fibre = this_fibre();
  fibre.state = state, fibre.line = line;
  if (!_setjmp(fibre.resume)) _longjmp(emulator.scheduler, 1);
}

void run_fibre() {
  for (;;) {
    emulator.body(emulator.closure);
    if (this_fibre().copy_count) fault(0, "it ends before it has waited for its copies");
    suspend(Fibre::ended, 0);
  }
}

__attribute__((noinline)) void resume(int thread) {
  emulator.thread.x = thread;
  if (_setjmp(emulator.scheduler)) return;
  Fibre& fibre = this_fibre();
  if (fibre.is_started) _longjmp(fibre.resume, 1);
  static ucontext_t context;
  getcontext(&context);
  if (!fibre.stack) fibre.stack = static_cast<char*>(malloc(Emulator::stack_bytes));
  context.uc_stack.ss_sp = fibre.stack, context.uc_stack.ss_size = Emulator::stack_bytes, context.uc_link = nullptr;
  makecontext(&context, run_fibre, 0);
  fibre.is_started = true;
  setcontext(&context);
}

// The item that comes at `position` of `count` in one of three orders. The factor is a prime above every count.
inline int in_order(unsigned order, int position, int count) {
  return order % 3 == 0 ? position : order % 3 == 1 ? count - 1 - position : int((position * 2654435761ull + order) % count);
}

inline bool diverges(int thread, int other, const char* where) {
  const Fibre &waiting = emulator.fibres[thread], &second = emulator.fibres[other];
  if (waiting.state == second.state && waiting.line == second.line) return false;
  snprintf(emulator.fault, sizeof emulator.fault, "line %d, block %d: %s: thread %d waits here, and thread %d %s %d",
           waiting.line, emulator.block.x, where, thread, other,
           second.state == Fibre::ended ? "has ended, at line" : "waits at line", second.line);
  if (second.state == Fibre::ended) *strrchr(emulator.fault, ',') = 0;
  return true;
}

// Lets the threads go on that have met: each whole warp, or else the whole block. It is false if none can.
inline bool release(int threads) {
  Fibre* const fibres = emulator.fibres;
  bool has_warps = false;
  for (int thread = 0; thread < threads; ++thread) {
    if (fibres[thread].state != Fibre::in_warp) continue;
    const int first = thread / 32 * 32;
    for (int other = first; other < first + 32; ++other) {
      if (other >= threads) fibres[other].state = Fibre::ended;
      if (diverges(thread, other, "a divergent warp")) return false;
    }
    for (int other = first; other < first + 32; ++other) fibres[other].state = Fibre::ready;
    has_warps = true;
  }
  if (has_warps) return true;
  int waiting = 0;
  while (waiting < threads && fibres[waiting].state == Fibre::ended) ++waiting;
  if (waiting == threads) return false;
  for (int other = 0; other < threads; ++other) {
    if (diverges(waiting, other, "a divergent barrier")) return false;
  }
  for (int thread = 0; thread < threads; ++thread) fibres[thread].state = Fibre::ready;
  ++emulator.now;
  return true;
}

// It is false after a fault.
inline bool run_grid(int blocks, int threads, void (*body)(void*), void* closure) {
  Emulator& e = emulator;
  e.body = body, e.closure = closure, e.launch_start = e.now + 1, e.fault[0] = 0, ++e.launches;
  for (int position = 0; position < blocks && !e.fault[0]; ++position) {
    e.block.x = in_order(e.launches, position, blocks), e.block_start = ++e.now;
    for (int thread = 0; thread < threads; ++thread) e.fibres[thread].state = Fibre::ready, e.fibres[thread].exchanges = 0;
    do {
      ++e.rounds;
      for (int turn = 0; turn < threads && !e.fault[0]; ++turn) {
        if (const int thread = in_order(e.rounds, turn, threads); e.fibres[thread].state == Fibre::ready) resume(thread);
      }
    } while (!e.fault[0] && release(threads));
  }
  if (!e.fault[0]) return true;
  for (Fibre& fibre : e.fibres) fibre.is_started = false, fibre.copy_count = 0;
  return false;
}

// Waits for the warp. The result then gives each lane's `value`, until this thread has met the warp once more.
template <class T>
auto exchange(const T& value, int line) {
  static_assert(sizeof(T) <= sizeof(Fibre::given[0]));
  const int side = this_fibre().exchanges++ % 2;
  memcpy(this_fibre().given[side], &value, sizeof value);
  suspend(Fibre::in_warp, line);
  return [side, lanes = emulator.fibres + emulator.thread.x / 32 * 32](int lane) {
    T other;
    memcpy(&other, lanes[lane].given[side], sizeof other);
    return other;
  };
}

}  // namespace gpu
}  // namespace
}  // namespace tw
