// The one pool of threads that all models of a program share.
//
// Only its data is shared. Each unit has its own copy of the code, since the linker could otherwise give every model
// the copy with instructions that this processor lacks.
#pragma once

#include "clock.h"
#include "processor.h"
#include "system.h"

namespace tw {

struct PoolData {
  static constexpr int most_threads = 256;

  // A worker, and what it is offered: the tasks `first`, `first + stride` and so on, below `count`.
  struct alignas(128) Slot {
    int state, first, stride, count;
    void (*task)(void* closure, int index);
    void* closure;
    bool sleeping;
    const char* module;  // the program or library whose code the worker runs
    os::Thread thread;
    os::Signal wake;
  } slots[most_threads - 1];

  // The module that has the pool, or null. It is written for each loop, so kept away from what the workers watch.
  alignas(128) const char* user;
  alignas(128) bool stopping;
  int process;  // the one that has the workers, or zero
  int workers, most_workers;
  os::Mutex mutex;
  alignas(128) uint32_t runs;
  uint32_t last_end, linger;
};
static_assert(sizeof(PoolData) <= 1 << 17);

}  // namespace tw

// The number in these names changes with the layout above, so that models from other versions keep to their own pool.
extern "C" {
TW_SHARED tw::PoolData tw_pool_1{};
// A program that loads libraries apart from each other, as Python does, can point them at 128 KiB of aligned zeros.
TW_SHARED tw::PoolData* tw_lent_pool_1 = nullptr;
TW_MODULE char tw_module = 0;
}

namespace tw {
namespace {

inline PoolData& pool_data() { return tw_lent_pool_1 ? *tw_lent_pool_1 : tw_pool_1; }

// Lives for one run, and keeps idle workers spinning meanwhile. They linger after the run only if runs have been coming
// back to back. Each such run earns a quarter of its time for that, and a longer pause spends what was earned.
class KeepAwake {
 public:
  KeepAwake() : start(microseconds()) { __atomic_add_fetch(&pool_data().runs, 1, __ATOMIC_RELAXED); }

  ~KeepAwake() {
    PoolData& pool = pool_data();
    const uint32_t now = microseconds(), quarter = (now - start) / 4;
    const uint32_t pause = start - __atomic_exchange_n(&pool.last_end, now, __ATOMIC_RELAXED);
    uint32_t earned = __atomic_load_n(&pool.linger, __ATOMIC_RELAXED);
    if (pause < waking_time || (pause < quarter && pause < longest_linger)) {
      earned = (earned < waking_time ? waking_time : earned) + quarter;
    } else {
      earned = pause < earned ? earned - pause : 0;
    }
    __atomic_store_n(&pool.linger, earned < longest_linger ? earned : longest_linger, __ATOMIC_RELAXED);
    __atomic_sub_fetch(&pool.runs, 1, __ATOMIC_RELEASE);
  }

  static bool expects_work(const PoolData& pool) {
    if (__atomic_load_n(&pool.runs, __ATOMIC_ACQUIRE)) return true;
    const uint32_t end = __atomic_load_n(&pool.last_end, __ATOMIC_RELAXED);
    return microseconds() - end < __atomic_load_n(&pool.linger, __ATOMIC_RELAXED);
  }

 private:
  // In microseconds. The first is about what it costs to wake a thread.
  static constexpr uint32_t waking_time = 50, longest_linger = 1000;

  // The count wraps, so only differences have a meaning.
  static uint32_t microseconds() { return static_cast<uint32_t>(nanoseconds() / 1000); }

  const uint32_t start;
};

// The calling thread and workers, which start when a loop first needs them. A task goes to its own thread when that is
// ready, so its data stays in one core's cache; the caller takes over any that is not, so a sleeping or descheduled
// worker delays nothing. Under a CPU quota there are no more threads than it has cores, since spinning would use it up.
//
// A forked child has none of the workers, and perhaps a lock that one of them held. It finds that out from its process
// id, on the paths that are slow anyway. A handler for pthread_atfork could outlive an unloaded library.
class Pool {
 public:
  // False if another run is using the pool.
  bool run(int count, void (*task)(void*, int), void* closure) {
    if (!acquire()) return false;
    if (!pool.process || (pool.workers < count - 1 && pool.workers < pool.most_workers)) start(count - 1);
    const int helpers = pool.workers < count - 1 ? pool.workers : count - 1;
    Slot* const end = pool.slots + helpers;
    bool sleepers = false, took_over = false;
    for (Slot* slot = pool.slots; slot < end; ++slot) {
      slot->stride = helpers + 1, slot->count = count, slot->task = task, slot->closure = closure;
      __atomic_store_n(&slot->state, offered, __ATOMIC_SEQ_CST);
      sleepers |= __atomic_load_n(&slot->sleeping, __ATOMIC_SEQ_CST);
    }
    if (sleepers && has_workers()) wake(helpers);
    for (int index = 0; index < count; index += helpers + 1) task(closure, index);
    for (Slot* slot = pool.slots; slot < end; ++slot) took_over |= claim_and_run(*slot);
    for (Slot* slot = pool.slots; slot < end; ++slot) {
      for (unsigned spins = 1; __atomic_load_n(&slot->state, __ATOMIC_ACQUIRE) != idle; ++spins) pause(spins);
    }
    if (took_over && !has_workers()) start(count - 1);
    release();
    return true;
  }

  // Waits for the end of a loop that is running on the pool.
  void stop() {
    if (!has_workers()) return;
    while (!acquire()) os::yield();
    end_workers();
  }

  // No worker may outlive its code. A signal handler can call exit in the middle of a loop, which then never ends. So
  // this waits only for a loop of another module, and not for ever.
  void leave() {
    bool runs_our_code = false;
    for (Slot& slot : pool.slots) runs_our_code |= __atomic_load_n(&slot.module, __ATOMIC_RELAXED) == &tw_module;
    if (!runs_our_code || !has_workers()) return;
    for (const uint64_t since = nanoseconds(); !acquire(); os::yield()) {
      if (__atomic_load_n(&pool.user, __ATOMIC_RELAXED) == &tw_module || nanoseconds() - since > longest_loop) return;
    }
    end_workers();
  }

 private:
  using Slot = PoolData::Slot;
  enum { idle, offered, running };
  static constexpr unsigned spins_before_sleep = 1 << 16, spins_between_looks = 64;
  static constexpr uint64_t longest_loop = 10000000000;  // in nanoseconds

  bool acquire() {
    const char* nobody = nullptr;
    return __atomic_compare_exchange_n(&pool.user, &nobody, &tw_module, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
  }

  void release() { __atomic_store_n(&pool.user, nullptr, __ATOMIC_RELEASE); }

  static void pause(unsigned spins) {
    if (spins % 4096 == 0) os::yield();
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
    for (int index = slot.first; index < slot.count; index += slot.stride) slot.task(slot.closure, index);
    __atomic_store_n(&slot.state, idle, __ATOMIC_RELEASE);
    return true;
  }

  static void* work(void* argument) {
    Slot& slot = *static_cast<Slot*>(argument);
    PoolData& pool = pool_data();
    const auto is_stopping = [&] { return __atomic_load_n(&pool.stopping, __ATOMIC_RELAXED); };
    while (!is_stopping()) {
      for (unsigned spins = 1; spins < spins_before_sleep; ++spins) {
        if (claim_and_run(slot)) spins = 1;
        if (spins % spins_between_looks == 0 && (is_stopping() || !KeepAwake::expects_work(pool))) break;
        pause(spins);
      }
      os::lock(&pool.mutex);
      __atomic_store_n(&slot.sleeping, true, __ATOMIC_SEQ_CST);
      if (__atomic_load_n(&slot.state, __ATOMIC_SEQ_CST) != offered && !is_stopping()) os::wait(&slot.wake, &pool.mutex);
      __atomic_store_n(&slot.sleeping, false, __ATOMIC_SEQ_CST);
      os::unlock(&pool.mutex);
    }
    return nullptr;
  }

  bool has_workers() const { return __atomic_load_n(&pool.process, __ATOMIC_RELAXED) == os::process_id(); }

  void wake(int count) {
    // A worker that is about to sleep holds the lock until it does.
    os::lock(&pool.mutex);
    os::unlock(&pool.mutex);
    for (int worker = 0; worker < count; ++worker) os::notify(&pool.slots[worker].wake);
  }

  __attribute__((noinline)) void start(int wanted) {
    if (!has_workers()) {
      pool.stopping = false;
      pool.workers = 0;
      pool.most_workers = os::within_quota(PoolData::most_threads) - 1;
      os::create(&pool.mutex);
      __atomic_store_n(&pool.process, os::process_id(), __ATOMIC_RELAXED);
    }
    while (pool.workers < wanted && pool.workers < pool.most_workers) {
      Slot& slot = pool.slots[pool.workers];
      slot.first = pool.workers + 1;
      slot.sleeping = false;
      __atomic_store_n(&slot.module, &tw_module, __ATOMIC_RELAXED);
      os::create(&slot.wake);
      if (os::start(&slot.thread, work, &slot)) {
        ++pool.workers;
      } else {
        pool.most_workers = pool.workers;
      }
    }
  }

  // Also releases the pool.
  void end_workers() {
    if (has_workers()) {
      __atomic_store_n(&pool.stopping, true, __ATOMIC_RELAXED);
      wake(pool.workers);
      for (Slot* slot = pool.slots; slot < pool.slots + pool.workers; ++slot) {
        os::join(&slot->thread);
        os::destroy(&slot->wake);
        __atomic_store_n(&slot->module, nullptr, __ATOMIC_RELAXED);
      }
      os::destroy(&pool.mutex);
      __atomic_store_n(&pool.process, 0, __ATOMIC_RELAXED);
    }
    release();
  }

  PoolData& pool = pool_data();
};

// These two can be called on a processor that cannot run the rest of this unit.
TW_ANY_PROCESSOR inline void stop_threads() {
  if (runs_here()) Pool().stop();
}

#if !defined(_WIN32)
TW_ANY_PROCESSOR __attribute__((destructor)) void stop_threads_on_unload() {
  if (runs_here()) Pool().leave();
}
#endif

}  // namespace
}  // namespace tw
