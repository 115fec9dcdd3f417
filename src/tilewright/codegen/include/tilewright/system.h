// What the thread pool needs from the operating system, on Windows and on POSIX systems.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Every unit defines a TW_SHARED variable, and the linker keeps one. Where the system allows it, shared libraries use
// one between them too. Each has its own TW_MODULE variable.
#if defined(_WIN64)
#define TW_SHARED __attribute__((selectany))
#define TW_MODULE __attribute__((selectany))
#elif defined(_WIN32)
#error "The thread pool needs 64-bit Windows. Define TW_NO_THREAD_POOL, and lend your own threads in a tw_context."
#else
#define TW_SHARED __attribute__((weak, visibility("default")))
#define TW_MODULE __attribute__((weak, visibility("hidden")))
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>
#endif

#ifndef TW_SYSTEM_ROOT
#define TW_SYSTEM_ROOT ""  // where /proc and /sys are
#endif

namespace tw::os {

using Routine = void* (*)(void*);

#if defined(_WIN64)
// These are declared under names of our own, since the macros of windows.h would take names that a model may use.
using Mutex = void*;
using Signal = void*;
struct Thread {
  void *handle, *module;
};

void lock(Mutex*) __asm__("AcquireSRWLockExclusive");
void unlock(Mutex*) __asm__("ReleaseSRWLockExclusive");
void notify(Signal*) __asm__("WakeConditionVariable");
int sleep_on(Signal*, Mutex*, uint32_t milliseconds, uint32_t flags) __asm__("SleepConditionVariableSRW");
int yield() __asm__("SwitchToThread");
int process_id() __asm__("GetCurrentProcessId");
void* create_thread(void*, size_t stack, Routine, void* argument, uint32_t flags, uint32_t* id) __asm__("CreateThread");
uint32_t wait_for(void* handle, uint32_t milliseconds) __asm__("WaitForSingleObject");
int close_handle(void* handle) __asm__("CloseHandle");
int hold_module(uint32_t flags, Routine inside, void** module) __asm__("GetModuleHandleExW");
int release_module(void* module) __asm__("FreeLibrary");

namespace {

constexpr uint32_t forever = ~0u, by_address = 4;

inline void create(void** mutex_or_signal) { *mutex_or_signal = nullptr; }
inline void destroy(void**) {}
inline void wait(Signal* signal, Mutex* mutex) { sleep_on(signal, mutex, forever, 0); }

// A DLL cannot wait for threads while it is unloaded. So each thread keeps the DLL with its code loaded.
inline bool start(Thread* thread, Routine routine, void* argument) {
  thread->handle = create_thread(nullptr, 0, routine, argument, 0, nullptr);
  if (thread->handle) hold_module(by_address, routine, &thread->module);
  return thread->handle;
}

inline void join(Thread* thread) {
  wait_for(thread->handle, forever);
  close_handle(thread->handle);
  release_module(thread->module);
}
#else
using Mutex = pthread_mutex_t;
using Signal = pthread_cond_t;
using Thread = pthread_t;

namespace {

inline void create(Mutex* mutex) { pthread_mutex_init(mutex, nullptr); }
inline void create(Signal* signal) { pthread_cond_init(signal, nullptr); }
inline void destroy(Mutex* mutex) { pthread_mutex_destroy(mutex); }
inline void destroy(Signal* signal) { pthread_cond_destroy(signal); }
inline void lock(Mutex* mutex) { pthread_mutex_lock(mutex); }
inline void unlock(Mutex* mutex) { pthread_mutex_unlock(mutex); }
inline void notify(Signal* signal) { pthread_cond_signal(signal); }
inline void wait(Signal* signal, Mutex* mutex) { pthread_cond_wait(signal, mutex); }
inline void yield() { sched_yield(); }
inline int process_id() { return getpid(); }
inline bool start(Thread* thread, Routine routine, void* given) { return !pthread_create(thread, nullptr, routine, given); }
inline void join(Thread* thread) { pthread_join(*thread, nullptr); }
#endif

#if defined(__linux__)
// The start of the file at `folder`, `group` and `name` joined. It is empty if there is no such file.
struct FileText {
  char text[2048] = {};

  FileText(const char* folder, const char* group, const char* name) {
    char path[sizeof text + 512] = {}, *end = path;
    const char* const parts[] = {TW_SYSTEM_ROOT, folder, group, name};
    for (const char* part : parts) {
      while (*part && end < path + sizeof path - 1) *end++ = *part++;
    }
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return;
    if (read(file, text, sizeof text - 1) < 0) text[0] = 0;
    close(file);
  }

  // The number after `skipped` spaces. It is 0 for `max` and -1, which mean no limit.
  uint64_t number(int skipped = 0) const {
    const char* digit = text;
    while (skipped && *digit) skipped -= *digit++ == ' ';
    uint64_t value = 0;
    while (*digit >= '0' && *digit <= '9') value = 10 * value + static_cast<uint64_t>(*digit++ - '0');
    return value;
  }
};

inline int lowered(int cores, uint64_t quota, uint64_t period) {
  const uint64_t granted = quota && period ? (quota + period - 1) / period : ~uint64_t{0};
  return granted < static_cast<uint64_t>(cores) ? static_cast<int>(granted) : cores;
}

// `cores`, or fewer if the control group, or one above it, has a CPU quota. This cuts `group` short.
inline int within_group(int cores, char* group) {
  for (size_t length = __builtin_strlen(group);; --length) {
    if (group[length] == '/' || !group[length]) {
      group[length] = 0;
      const FileText version_2("/sys/fs/cgroup", group, "/cpu.max");
      cores = lowered(cores, version_2.number(), version_2.number(1));
      const uint64_t quota = FileText("/sys/fs/cgroup/cpu", group, "/cpu.cfs_quota_us").number();
      cores = lowered(cores, quota, FileText("/sys/fs/cgroup/cpu", group, "/cpu.cfs_period_us").number());
    }
    if (!length) return cores;
  }
}

// `cores`, or fewer under a container's CPU quota.
inline int within_quota(int cores) {
  FileText groups("/proc/self/cgroup", "", "");
  // A line is `number:controllers:group`. The controllers are empty in version 2, and `cpu` or `cpu,cpuacct` in 1.
  for (char *line = groups.text, *end; (end = __builtin_strchr(line, '\n')); line = end + 1) {
    *end = 0;
    char* const controllers = __builtin_strchr(line, ':');
    char* const group = controllers ? __builtin_strchr(controllers + 1, ':') : nullptr;
    if (!group) continue;
    *controllers = *group = ',';
    if (group == controllers + 1 || __builtin_strstr(controllers, ",cpu,")) cores = within_group(cores, group + 1);
  }
  char top[] = "";
  return within_group(cores, top);
}
#else
inline int within_quota(int cores) { return cores; }
#endif

}  // namespace
}  // namespace tw::os
