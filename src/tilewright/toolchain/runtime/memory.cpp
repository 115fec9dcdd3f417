// The routines that compilers call for copies and fills, for programs without a C library.
#include <stddef.h>
#include <stdint.h>

#define ROUTINE extern "C" __attribute__((weak))

namespace {

typedef uint64_t Word __attribute__((may_alias));

bool aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % sizeof(Word) == 0; }

}  // namespace

ROUTINE void* memcpy(void* to, const void* from, size_t bytes) {
  char* target = static_cast<char*>(to);
  const char* source = static_cast<const char*>(from);
  size_t done = 0;
  for (; aligned(to) && aligned(from) && done + sizeof(Word) <= bytes; done += sizeof(Word)) {
    *reinterpret_cast<Word*>(target + done) = *reinterpret_cast<const Word*>(source + done);
  }
  for (; done < bytes; ++done) target[done] = source[done];
  return to;
}

ROUTINE void* memmove(void* to, const void* from, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(to) <= reinterpret_cast<uintptr_t>(from)) return memcpy(to, from, bytes);
  while (bytes--) static_cast<char*>(to)[bytes] = static_cast<const char*>(from)[bytes];
  return to;
}

ROUTINE void* memset(void* to, int value, size_t bytes) {
  char* target = static_cast<char*>(to);
  const Word pattern = static_cast<uint8_t>(value) * Word{0x0101010101010101};
  size_t done = 0;
  for (; aligned(to) && done + sizeof(Word) <= bytes; done += sizeof(Word)) {
    *reinterpret_cast<Word*>(target + done) = pattern;
  }
  for (; done < bytes; ++done) target[done] = static_cast<char>(value);
  return to;
}

// Each ABI's own names for them, most of which promise an alignment.
#define COPY(name, routine) \
  ROUTINE void name(void* to, const void* from, size_t bytes) { routine(to, from, bytes); }

#if defined(__arm__)
#define ARM_ROUTINES(alignment)                                                                           \
  COPY(__aeabi_memcpy##alignment, memcpy)                                                                 \
  COPY(__aeabi_memmove##alignment, memmove)                                                               \
  ROUTINE void __aeabi_memset##alignment(void* to, size_t bytes, int value) { memset(to, value, bytes); } \
  ROUTINE void __aeabi_memclr##alignment(void* to, size_t bytes) { memset(to, 0, bytes); }
ARM_ROUTINES()
ARM_ROUTINES(4)
ARM_ROUTINES(8)
#elif defined(__hexagon__)
COPY(__hexagon_memcpy_likely_aligned_min32bytes_mult8bytes, memcpy)
#endif
