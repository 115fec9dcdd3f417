// parallel_for, on the caller's routine or on a small pool of POSIX threads.
//
// Define TW_NO_THREAD_POOL to leave the pool out. Without a routine of the caller's, tasks then run in turn.
#pragma once

#include "array.h"
#include "context.h"

#ifndef TW_NO_THREAD_POOL
#include <pthread.h>
#include <sched.h>
#endif

namespace tw {
namespace {

using Task = void (*)(void* closure, int index);

#ifndef TW_NO_THREAD_POOL
// The calling thread and `Threads - 1` workers. They start at the first use, spin between layers, and sleep soon after
// a run. A task goes to its own thread when that is ready, so its data stays in one core's cache; the caller takes
// over any that is not, so a sleeping or descheduled worker delays nothing.
template <int Threads>
class Pool {
 public:
  // False if another run is using the pool.
  static bool run(Task task, void* closure) {
    if (__atomic_exchange_n(&busy, true, __ATOMIC_ACQUIRE)) return false;
    if (!started) start();
    for (Slot& slot : slots) {
      slot.task = task;
      slot.closure = closure;
      __atomic_store_n(&slot.state, offered, __ATOMIC_SEQ_CST);
    }
    if (__atomic_load_n(&sleepers, __ATOMIC_SEQ_CST)) {
      pthread_mutex_lock(&mutex);
      pthread_cond_broadcast(&wake);
      pthread_mutex_unlock(&mutex);
    }
    task(closure, 0);
    for (Slot& slot : slots) claim_and_run(slot);
    for (Slot& slot : slots) {
      for (unsigned spins = 1; __atomic_load_n(&slot.state, __ATOMIC_ACQUIRE) != idle; ++spins) pause(spins);
    }
    __atomic_store_n(&busy, false, __ATOMIC_RELEASE);
    return true;
  }

 private:
  enum { idle, offered, running };
  static constexpr unsigned spins_before_sleep = 1 << 16;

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

  static void* work(void* argument) {
    Slot& slot = *static_cast<Slot*>(argument);
    for (;;) {
      for (unsigned spins = 1; spins < spins_before_sleep; ++spins) {
        if (claim_and_run(slot)) spins = 0;
        pause(spins + 1);
      }
      pthread_mutex_lock(&mutex);
      __atomic_add_fetch(&sleepers, 1, __ATOMIC_SEQ_CST);
      if (__atomic_load_n(&slot.state, __ATOMIC_SEQ_CST) != offered) pthread_cond_wait(&wake, &mutex);
      __atomic_sub_fetch(&sleepers, 1, __ATOMIC_SEQ_CST);
      pthread_mutex_unlock(&mutex);
    }
  }

  static void start() {
    started = true;
    pthread_atfork(nullptr, nullptr, forget_workers);
    for (Slot& slot : slots) {
      pthread_t thread;
      if (pthread_create(&thread, nullptr, work, &slot) == 0) pthread_detach(thread);
    }
  }

  // A forked child has none of the threads, and perhaps a lock that one of them held.
  static void forget_workers() {
    started = busy = false;
    sleepers = 0;
    for (Slot& slot : slots) slot.state = idle;
    pthread_mutex_init(&mutex, nullptr);
    pthread_cond_init(&wake, nullptr);
  }

  static inline Slot slots[Threads - 1];
  static inline bool busy, started;
  static inline int sleepers;
  static inline pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static inline pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
};
#endif

// Calls body(worker) once for each worker in [0, Threads).
template <int Threads, class Body>
TW_INLINE void parallel_for(const tw_context& context, Body body) {
  const Task task = [](void* closure, int worker) { (*static_cast<const Body*>(closure))(worker); };
  if (context.parallel_for) return context.parallel_for(context.user, Threads, task, &body);
#ifndef TW_NO_THREAD_POOL
  if (Pool<Threads>::run(task, &body)) return;
#endif
  for (int worker = 0; worker < Threads; ++worker) task(&body, worker);
}

}  // namespace
}  // namespace tw
