// parallel_for, on the caller's routine or on a small pool of POSIX threads.
//
// Define TW_NO_THREAD_POOL to leave the pool out. Without a routine of the caller's, tasks then run in turn.
#pragma once

#include "array.h"
#include "context.h"
#include "denormals.h"

#ifndef TW_NO_THREAD_POOL
#include <pthread.h>
#include <sched.h>
#include <time.h>
#include <unistd.h>
#endif

namespace tw {
namespace {

using Task = void (*)(void* closure, int index);

#ifndef TW_NO_THREAD_POOL
// Lives for one run, and keeps idle workers spinning meanwhile. They linger after the run only if runs have been coming
// back to back. Each such run earns a quarter of its time for that, and a longer pause spends what was earned.
class KeepAwake {
 public:
  KeepAwake() : start(microseconds()) { __atomic_add_fetch(&runs, 1, __ATOMIC_RELAXED); }

  ~KeepAwake() {
    const uint32_t now = microseconds(), quarter = (now - start) / 4;
    const uint32_t pause = start - __atomic_exchange_n(&last_end, now, __ATOMIC_RELAXED);
    uint32_t earned = __atomic_load_n(&linger, __ATOMIC_RELAXED);
    if (pause < waking_time || (pause < quarter && pause < longest_linger)) {
      earned = (earned < waking_time ? waking_time : earned) + quarter;
    } else {
      earned = pause < earned ? earned - pause : 0;
    }
    __atomic_store_n(&linger, earned < longest_linger ? earned : longest_linger, __ATOMIC_RELAXED);
    __atomic_sub_fetch(&runs, 1, __ATOMIC_RELEASE);
  }

  static bool expects_work() {
    if (__atomic_load_n(&runs, __ATOMIC_ACQUIRE)) return true;
    const uint32_t end = __atomic_load_n(&last_end, __ATOMIC_RELAXED);
    return microseconds() - end < __atomic_load_n(&linger, __ATOMIC_RELAXED);
  }

 private:
  // In microseconds. The first is about what it costs to wake a thread.
  static constexpr uint32_t waking_time = 50, longest_linger = 1000;

  // The count wraps, so only differences have a meaning.
  static uint32_t microseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return static_cast<uint32_t>(now.tv_sec) * 1000000u + static_cast<uint32_t>(now.tv_nsec / 1000);
  }

  const uint32_t start;
  static inline uint32_t runs, last_end, linger;
};

// A model has a pool for each number of threads that its loops use. Those that have ever started form a list.
struct PoolEntry {
  void (*stop)(bool wait);
  PoolEntry* next;
};
PoolEntry* pools;

// The calling thread and `Threads - 1` workers, which start at the first use. A task goes to its own thread when that
// is ready, so its data stays in one core's cache; the caller takes over any that is not, so a sleeping or descheduled
// worker delays nothing.
//
// A forked child has none of the workers, and perhaps a lock that one of them held. It finds that out from its process
// id, on the paths that are slow anyway. A handler for pthread_atfork could outlive an unloaded library.
template <int Threads>
class Pool {
 public:
  // False if another run is using the pool.
  static bool run(Task task, void* closure) {
    if (__atomic_exchange_n(&busy, true, __ATOMIC_ACQUIRE)) return false;
    if (!__atomic_load_n(&process, __ATOMIC_RELAXED)) start();
    for (Slot& slot : slots) {
      slot.task = task;
      slot.closure = closure;
      __atomic_store_n(&slot.state, offered, __ATOMIC_SEQ_CST);
    }
    if (__atomic_load_n(&sleepers, __ATOMIC_SEQ_CST) && has_workers()) wake_workers();
    task(closure, 0);
    bool took_over = false;
    for (Slot& slot : slots) took_over |= claim_and_run(slot);
    for (Slot& slot : slots) {
      for (unsigned spins = 1; __atomic_load_n(&slot.state, __ATOMIC_ACQUIRE) != idle; ++spins) pause(spins);
    }
    if (took_over && !has_workers()) start();
    __atomic_store_n(&busy, false, __ATOMIC_RELEASE);
    return true;
  }

 private:
  enum { idle, offered, running };
  static constexpr unsigned spins_before_sleep = 1 << 16, spins_between_looks = 64;

  struct alignas(128) Slot {
    int state;
    Task task;
    void* closure;
  };

  static void pause(unsigned spins) {
    if (spins % 4096 == 0) sched_yield();
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }

  static bool claim_and_run(Slot& slot) {
    int expected = offered;
    if (__atomic_load_n(&slot.state, __ATOMIC_RELAXED) != offered ||
        !__atomic_compare_exchange_n(&slot.state, &expected, running, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
      return false;
    }
    slot.task(slot.closure, static_cast<int>(&slot - slots) + 1);
    __atomic_store_n(&slot.state, idle, __ATOMIC_RELEASE);
    return true;
  }

  static bool is_stopping() { return __atomic_load_n(&stopping, __ATOMIC_RELAXED); }

  static void* work(void* argument) {
    Slot& slot = *static_cast<Slot*>(argument);
    while (!is_stopping()) {
      for (unsigned spins = 1; spins < spins_before_sleep; ++spins) {
        if (claim_and_run(slot)) spins = 1;
        if (spins % spins_between_looks == 0 && (is_stopping() || !KeepAwake::expects_work())) break;
        pause(spins);
      }
      pthread_mutex_lock(&mutex);
      __atomic_add_fetch(&sleepers, 1, __ATOMIC_SEQ_CST);
      if (__atomic_load_n(&slot.state, __ATOMIC_SEQ_CST) != offered && !is_stopping()) pthread_cond_wait(&wake, &mutex);
      __atomic_sub_fetch(&sleepers, 1, __ATOMIC_SEQ_CST);
      pthread_mutex_unlock(&mutex);
    }
    return nullptr;
  }

  static bool has_workers() { return __atomic_load_n(&process, __ATOMIC_RELAXED) == getpid(); }

  static void wake_workers() {
    pthread_mutex_lock(&mutex);
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&mutex);
  }

  static void start() {
    if (!entry.stop) {
      entry = {stop, __atomic_load_n(&pools, __ATOMIC_RELAXED)};
      while (!__atomic_compare_exchange_n(&pools, &entry.next, &entry, true, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
      }
    }
    stopping = false;
    sleepers = workers = 0;
    pthread_mutex_init(&mutex, nullptr);
    pthread_cond_init(&wake, nullptr);
    __atomic_store_n(&process, getpid(), __ATOMIC_RELAXED);
    for (Slot& slot : slots) {
      if (pthread_create(&threads[workers], nullptr, work, &slot) == 0) ++workers;
    }
  }

  // If a loop is running on the pool, this waits for its end, or without `wait` does nothing.
  static void stop(bool wait) {
    if (!has_workers()) return;
    while (__atomic_exchange_n(&busy, true, __ATOMIC_ACQUIRE)) {
      if (!wait) return;
      sched_yield();
    }
    if (has_workers()) {
      __atomic_store_n(&stopping, true, __ATOMIC_RELAXED);
      wake_workers();
      for (int worker = 0; worker < workers; ++worker) pthread_join(threads[worker], nullptr);
      pthread_cond_destroy(&wake);
      pthread_mutex_destroy(&mutex);
      __atomic_store_n(&process, 0, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&busy, false, __ATOMIC_RELEASE);
  }

  static inline Slot slots[Threads - 1];
  static inline pthread_t threads[Threads - 1];
  static inline PoolEntry entry;
  static inline pid_t process;  // the one that has the workers, or zero
  alignas(128) static inline bool busy;  // written for each loop, so kept away from what the workers watch
  alignas(128) static inline bool stopping;
  static inline int workers, sleepers;
  static inline pthread_mutex_t mutex;
  static inline pthread_cond_t wake;
};

inline void stop_threads(bool wait = true) {
  for (PoolEntry* pool = __atomic_load_n(&pools, __ATOMIC_ACQUIRE); pool; pool = pool->next) pool->stop(wait);
}

// No worker may outlive its code. This does not wait, since a signal handler can call exit in the middle of a loop.
__attribute__((destructor)) void stop_threads_on_unload() { stop_threads(false); }
#else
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
  if (Pool<Threads>::run(share.run, &share)) return;
#endif
  for (int worker = 0; worker < Threads; ++worker) share.compute(worker);
}

}  // namespace
}  // namespace tw
