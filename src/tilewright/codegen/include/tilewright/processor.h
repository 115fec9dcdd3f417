// Whether this processor has the instructions that this unit is compiled for.
//
// The compiler's own macros say which those are, so the answer is right whatever flags the build has. It covers the
// extensions that compilers use for this library on x86-64 and AArch64. For any other processor it is yes.
#pragma once

#include <stddef.h>
#include <stdint.h>

// For the functions that run before the answer is known. Leaving out SSE3 leaves out every later vector extension.
// On AArch64, compilers use no extension for such plain code.
#if defined(__x86_64__)
#define TW_ANY_PROCESSOR __attribute__((target("no-sse3,no-popcnt,no-bmi,no-bmi2,no-lzcnt,no-movbe")))
#else
#define TW_ANY_PROCESSOR
#endif

// A macro that the compiler defines as 1 gives 1, and one that it does not define gives 0.
#define TW_SPELLED(text) #text
#define TW_HAS(macro) uint32_t{TW_SPELLED(macro)[0] == '1'}

// The system's functions are declared under names of our own, so that its headers' macros stay out of the model.
namespace tw::os {
#if defined(__x86_64__) && defined(__GLIBC__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 234
#define TW_SYSTEM_KEEPS_FEATURES
struct Leaf {
  uint32_t present[4], usable[4];
};
const Leaf* cpuid_leaf(unsigned index) __asm__("__x86_get_cpuid_feature_leaf");
#elif defined(__aarch64__) && defined(__linux__) && __STDC_HOSTED__
#define TW_SYSTEM_KEEPS_FEATURES
unsigned long auxiliary_value(unsigned long key) __asm__("getauxval");
#elif defined(__aarch64__) && defined(__APPLE__)
int value_by_name(const char*, void*, size_t*, void*, size_t) __asm__("_sysctlbyname");
#elif defined(__aarch64__) && defined(_WIN32)
int is_feature_present(uint32_t feature) __asm__("IsProcessorFeaturePresent");
#endif
}  // namespace tw::os

namespace tw {
namespace {

#if defined(__x86_64__) && defined(__SSE3__)
enum { eax, ebx, ecx };

// The bits that CPUID must set, by leaf and register.
constexpr uint32_t leaf_1_ecx = TW_HAS(__SSE3__) | TW_HAS(__SSSE3__) << 9 | TW_HAS(__FMA__) << 12 |
                                TW_HAS(__SSE4_1__) << 19 | TW_HAS(__SSE4_2__) << 20 | TW_HAS(__MOVBE__) << 22 |
                                TW_HAS(__POPCNT__) << 23 | TW_HAS(__AVX__) << 28 | TW_HAS(__F16C__) << 29;
constexpr uint32_t leaf_7_ebx = TW_HAS(__BMI__) << 3 | TW_HAS(__AVX2__) << 5 | TW_HAS(__BMI2__) << 8 |
                                TW_HAS(__AVX512F__) << 16 | TW_HAS(__AVX512DQ__) << 17 | TW_HAS(__AVX512CD__) << 28 |
                                TW_HAS(__AVX512BW__) << 30 | TW_HAS(__AVX512VL__) << 31;
constexpr uint32_t leaf_7_ecx = TW_HAS(__AVX512VBMI__) << 1 | TW_HAS(__AVX512VBMI2__) << 6 | TW_HAS(__GFNI__) << 8 |
                                TW_HAS(__AVX512VNNI__) << 11;
constexpr uint32_t leaf_7_1_eax = TW_HAS(__AVXVNNI__) << 4 | TW_HAS(__AVX512BF16__) << 5;
constexpr uint32_t extended_leaf_1_ecx = TW_HAS(__LZCNT__) << 5;

#ifdef TW_SYSTEM_KEEPS_FEATURES
TW_ANY_PROCESSOR inline bool has_bits(unsigned index, int word, uint32_t bits) {
  return !bits || (os::cpuid_leaf(index)->usable[word] & bits) == bits;
}

// The C library numbers the leaves in an order of its own.
TW_ANY_PROCESSOR inline bool has_features() {
  return has_bits(0, ecx, leaf_1_ecx) && has_bits(1, ebx, leaf_7_ebx) && has_bits(1, ecx, leaf_7_ecx) &&
         has_bits(6, eax, leaf_7_1_eax) && has_bits(2, ecx, extended_leaf_1_ecx);
}
#else
TW_ANY_PROCESSOR inline uint32_t cpuid(uint32_t leaf, uint32_t part, int word) {
  uint32_t a, b, c, d;
  __asm__ volatile("xchgq %%rbx, %%rsi\n cpuid\n xchgq %%rbx, %%rsi" : "=a"(a), "=S"(b), "=c"(c), "=d"(d) : "a"(leaf), "c"(part));
  return word == eax ? a : word == ebx ? b : c;
}

TW_ANY_PROCESSOR inline bool has_bits(uint32_t leaf, uint32_t part, int word, uint32_t bits) {
  return !bits || (cpuid(leaf & 0x80000000, 0, eax) >= leaf && (cpuid(leaf, part, word) & bits) == bits);
}

// Whether the system saves the wide registers. macOS starts to save AVX-512's when a thread first uses them.
TW_ANY_PROCESSOR inline bool saves_registers() {
  constexpr uint32_t osxsave = 1 << 27, wanted = TW_HAS(__AVX512F__) && !TW_HAS(__APPLE__) ? 0xe6 : 0x06;
  if (!has_bits(1, 0, ecx, osxsave)) return false;
  uint32_t saved, high;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  return (saved & wanted) == wanted;
}

TW_ANY_PROCESSOR inline bool has_features() {
  return has_bits(1, 0, ecx, leaf_1_ecx) && has_bits(7, 0, ebx, leaf_7_ebx) && has_bits(7, 0, ecx, leaf_7_ecx) &&
         has_bits(7, 1, eax, leaf_7_1_eax) && has_bits(0x80000001, 0, ecx, extended_leaf_1_ecx) &&
         (!TW_HAS(__AVX__) || saves_registers());
}
#endif

#elif defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || defined(__ARM_FEATURE_ATOMICS))
// Every processor with dot products has the rest of Armv8.2 too.
constexpr bool needs_dot = TW_HAS(__ARM_FEATURE_DOTPROD), needs_bf16 = TW_HAS(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC);

inline bool suffice(bool atomics, bool dot, bool bf16) { return atomics && (dot || !needs_dot) && (bf16 || !needs_bf16); }

inline bool has_features() {
#if defined(TW_SYSTEM_KEEPS_FEATURES)
  const unsigned long first = os::auxiliary_value(16), second = os::auxiliary_value(26);  // AT_HWCAP and AT_HWCAP2
  return suffice(first >> 8 & 1, first >> 20 & 1, second >> 14 & 1);
#elif defined(__APPLE__)
  const auto has = [](const char* name, int unlisted) {
    size_t size = sizeof unlisted;
    os::value_by_name(name, &unlisted, &size, nullptr, 0);
    return unlisted != 0;
  };
  // Every Mac has dot products, and macOS 11 does not list them.
  const bool dot = has("hw.optional.arm.FEAT_DotProd", TW_HAS(__ENVIRONMENT_MAC_OS_X_VERSION_MIN_REQUIRED__));
  return suffice(has("hw.optional.armv8_1_atomics", 1), dot, has("hw.optional.arm.FEAT_BF16", 0));
#elif defined(_WIN32)
  return suffice(os::is_feature_present(34), os::is_feature_present(43), os::is_feature_present(68));
#else
  // Firmware can read these registers, and Linux and the BSDs answer for a program that does.
  uint64_t first, second;
  __asm__("mrs %0, id_aa64isar0_el1\n mrs %1, id_aa64isar1_el1" : "=r"(first), "=r"(second));
  return suffice(first >> 20 & 15, first >> 44 & 15, second >> 44 & 15);
#endif
}

#else
#define TW_SYSTEM_KEEPS_FEATURES
TW_ANY_PROCESSOR inline bool has_features() { return true; }
#endif

TW_ANY_PROCESSOR inline bool runs_here() {
#ifdef TW_SYSTEM_KEEPS_FEATURES
  return has_features();
#else
  // Asking takes microseconds in a virtual machine. Threads that ask at the same time store the same answer.
  static int answer;
  if (!__atomic_load_n(&answer, __ATOMIC_RELAXED)) __atomic_store_n(&answer, has_features() ? 1 : -1, __ATOMIC_RELAXED);
  return __atomic_load_n(&answer, __ATOMIC_RELAXED) > 0;
#endif
}

// The arithmetic of run-time sizes, for the functions that any processor can call.
namespace plain {
TW_ANY_PROCESSOR constexpr int min(int a, int b) { return a < b ? a : b; }
TW_ANY_PROCESSOR constexpr int max(int a, int b) { return a > b ? a : b; }
TW_ANY_PROCESSOR constexpr int div_down(int value, int by) { return (value < 0 ? value - (by - 1) : value) / by; }
TW_ANY_PROCESSOR constexpr int wrap(int value, int by) { return value - div_down(value, by) * by; }
}  // namespace plain

}  // namespace
}  // namespace tw

#undef TW_SYSTEM_KEEPS_FEATURES
#undef TW_HAS
#undef TW_SPELLED
