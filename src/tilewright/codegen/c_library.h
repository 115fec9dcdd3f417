/* What rewritten C files use. Each paragraph defines one name, and is copied into the files that need it. */

#define TW_HAS_TYPE(value, type) __builtin_types_compatible_p(__typeof__(value), type)

#define TW_LENGTH(row) (long long)(sizeof(row) / sizeof((row)[0]))

#define TW_AUTO __extension__ const __auto_type

#define TW_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define TW_UNROLL _Pragma("clang loop unroll(full)")
#else
#define TW_UNROLL _Pragma("GCC unroll 64")
#endif

#ifdef __clang__
#define TW_ROLLED _Pragma("clang loop unroll(disable)")
#else
#define TW_ROLLED _Pragma("GCC unroll 1")
#endif

#ifdef _OPENMP
#define TW_THREADS(count) TW_PRAGMA(omp parallel for num_threads(count) schedule(static, 1))
#else
#define TW_THREADS(count)
#endif

static inline long tw_min(long tw_a, long tw_b) { return tw_b < tw_a ? tw_b : tw_a; }

static inline long tw_max(long tw_a, long tw_b) { return tw_b > tw_a ? tw_b : tw_a; }

/* Division of subscripts that may be negative rounds down, unlike that of C. */
static inline long tw_div_down(long tw_a, long tw_b) { return (tw_a < 0 ? tw_a - (tw_b - 1) : tw_a) / tw_b; }

static inline long tw_wrap(long tw_a, long tw_b) { return tw_a - tw_div_down(tw_a, tw_b) * tw_b; }

/* Evaluates each operand once. */
#define TW_BINARY(a, b, result) __extension__({ const __auto_type tw_a = (a); const __auto_type tw_b = (b); result; })

#define tw_lesser(a, b) TW_BINARY(a, b, tw_b < tw_a ? tw_b : tw_a)

#define tw_greater(a, b) TW_BINARY(a, b, tw_b > tw_a ? tw_b : tw_a)

#define tw_abs(a) TW_BINARY(a, 0, tw_a < tw_b ? -tw_a : tw_a)

/* A quotient that is computed and not used must not trap. */
#define TW_TRAPS(divisor) ((divisor) == 0 || ((__typeof__(divisor))-1 < 1 && (divisor) + 1 == 0))

#define tw_div(a, b) TW_BINARY(a, b, TW_TRAPS(tw_b) ? tw_a * tw_b : tw_a / tw_b)

#define tw_fmod(a, b) TW_BINARY(a, b, TW_TRAPS(tw_b) ? 0 : tw_a % tw_b)

/* The vector that starts at an element. Its type asks for no more alignment than the element's. */
#define tw_load(type, first) (*(const type*)&(first))

#define tw_store(type, first, value) (*(type*)&(first) = (value))

/* Asks for the cache line that is `offset` elements on, which may lie beyond the array. */
#define tw_prefetch(element, offset) \
  __builtin_prefetch((const void*)((__UINTPTR_TYPE__)&(element) + (__UINTPTR_TYPE__)(offset) * sizeof(element)))

#define TW_LANES(vector) (int)(sizeof(vector) / sizeof((vector)[0]))

#define tw_store_strided(first, stride, value) __extension__({ const __auto_type tw_stored = (value); \
  TW_UNROLL for (int tw_lane = 0; tw_lane < TW_LANES(tw_stored); ++tw_lane) \
    (&(first))[tw_lane * (stride)] = tw_stored[tw_lane]; })

/* Subtracting keeps the sign of -0.0, which adding would lose. */
#define tw_splat(type, value) ((value) - (type){0})

#define tw_convert(type, value) __builtin_convertvector(value, type)

/* The vector that has `value` in each `lane`. */
#define tw_gather(type, lane, value) __extension__({ type tw_lanes = {0}; \
  TW_UNROLL for (int lane = 0; lane < TW_LANES(tw_lanes); ++lane) tw_lanes[lane] = (value); \
  tw_lanes; })

#define TW_BLEND(mask, a, b) \
  (__typeof__(a))(((__typeof__(mask))(a) & (mask)) | ((__typeof__(mask))(b) & ~(mask)))

#define tw_select(mask, a, b) \
  TW_BINARY(a, b, const __auto_type tw_mask = __builtin_convertvector(mask, __typeof__(tw_a < tw_b)); \
    TW_BLEND(tw_mask, tw_a, tw_b))

/* Compilers turn this loop into one instruction, which they do not find in a blend. */
#define TW_PICK(a, b, test) TW_BINARY(a, b, __typeof__(tw_a + tw_b) tw_picked = tw_a; \
  for (int tw_lane = 0; tw_lane < TW_LANES(tw_a); ++tw_lane) \
    tw_picked[tw_lane] = tw_b[tw_lane] test tw_a[tw_lane] ? tw_b[tw_lane] : tw_a[tw_lane]; \
  tw_picked)

#define tw_lesser_lanes(a, b) TW_PICK(a, b, <)

#define tw_greater_lanes(a, b) TW_PICK(a, b, >)

/* The rows from `first` up to `stop` of an array, each of `bytes`. */
typedef struct { const void* tw_array; long long tw_first, tw_stop, tw_bytes; } tw_rows;

/* Whether any of the first `written` arrays shares a byte with another. */
static inline int tw_overlap(const tw_rows* tw_all, int tw_count, int tw_written) {
  for (const tw_rows* tw_a = tw_all; tw_a < tw_all + tw_written; ++tw_a) {
    for (const tw_rows* tw_b = tw_a + 1; tw_b < tw_all + tw_count; ++tw_b) {
      const long long tw_gap = (long long)(__UINTPTR_TYPE__)tw_b->tw_array - (long long)(__UINTPTR_TYPE__)tw_a->tw_array;
      if (tw_a->tw_first * tw_a->tw_bytes < tw_gap + tw_b->tw_stop * tw_b->tw_bytes &&
          tw_gap + tw_b->tw_first * tw_b->tw_bytes < tw_a->tw_stop * tw_a->tw_bytes) return 1;
    }
  }
  return 0;
}

/* A run of bytes that a region touches. */
typedef struct { __UINTPTR_TYPE__ tw_begin, tw_end; int tw_is_written; } tw_run;

/* Sorts by merging, from one half of the memory to the other. Returns the half with the result. */
static inline tw_run* tw_sorted(tw_run* tw_from, tw_run* tw_to, long tw_count) {
  for (long tw_width = 1; tw_width < tw_count; tw_width *= 2) {
    for (long tw_at = 0; tw_at < tw_count;) {
      const long tw_middle = tw_min(tw_at + tw_width, tw_count), tw_end = tw_min(tw_middle + tw_width, tw_count);
      for (long tw_a = tw_at, tw_b = tw_middle; tw_at < tw_end; ++tw_at) {
        const int tw_is_left = tw_b == tw_end || (tw_a < tw_middle && tw_from[tw_a].tw_begin < tw_from[tw_b].tw_begin);
        tw_to[tw_at] = tw_from[tw_is_left ? tw_a++ : tw_b++];
      }
    }
    tw_run* const tw_done = tw_to;
    tw_to = tw_from, tw_from = tw_done;
  }
  return tw_from;
}

/* Whether a row of the first `written` arrays shares a byte with any other row. An array that has `columns` holds
   pointers to its rows, and its `bytes` are those of an element. */
static inline int tw_rows_overlap(const tw_rows* tw_all, const long long (*tw_columns)[2], int tw_count, int tw_written) {
  long tw_total = tw_count;
  for (int tw_n = 0; tw_n < tw_count; ++tw_n) {
    if (tw_columns[tw_n][0] < tw_columns[tw_n][1]) tw_total += (long)(tw_all[tw_n].tw_stop - tw_all[tw_n].tw_first);
  }
  tw_run* const tw_runs = __builtin_malloc(2 * sizeof(tw_run) * (__SIZE_TYPE__)tw_total);
  if (!tw_runs) return 1;
  tw_run* tw_next = tw_runs;
  for (int tw_n = 0; tw_n < tw_count; ++tw_n) {
    const tw_rows tw_a = tw_all[tw_n];
    const int tw_is_table = tw_columns[tw_n][0] < tw_columns[tw_n][1];
    const long long tw_step = tw_is_table ? (long long)sizeof(void*) : tw_a.tw_bytes;
    __UINTPTR_TYPE__ tw_base = (__UINTPTR_TYPE__)tw_a.tw_array;
    *tw_next++ = (tw_run){tw_base + (__UINTPTR_TYPE__)(tw_a.tw_first * tw_step),
        tw_base + (__UINTPTR_TYPE__)(tw_a.tw_stop * tw_step), tw_n < tw_written && !tw_is_table};
    for (long long tw_row = tw_a.tw_first; tw_is_table && tw_row < tw_a.tw_stop; ++tw_row) {
      __builtin_memcpy(&tw_base, (const char*)tw_a.tw_array + tw_row * tw_step, sizeof tw_base);
      *tw_next++ = (tw_run){tw_base + (__UINTPTR_TYPE__)(tw_columns[tw_n][0] * tw_a.tw_bytes),
          tw_base + (__UINTPTR_TYPE__)(tw_columns[tw_n][1] * tw_a.tw_bytes), tw_n < tw_written};
    }
  }
  /* The furthest ends so far, of all runs and of the written ones. */
  __UINTPTR_TYPE__ tw_ends[2] = {0, 0};
  const tw_run* tw_at = tw_sorted(tw_runs, tw_runs + tw_total, tw_total);
  for (; tw_total && tw_at->tw_begin >= tw_ends[!tw_at->tw_is_written]; --tw_total, ++tw_at) {
    for (int tw_n = 0; tw_n <= tw_at->tw_is_written; ++tw_n) {
      if (tw_at->tw_end > tw_ends[tw_n]) tw_ends[tw_n] = tw_at->tw_end;
    }
  }
  __builtin_free(tw_runs);
  return tw_total > 0;
}

/* Takes whole cache lines from a block of memory. */
static inline char* tw_take(char** tw_rest, long long tw_bytes) {
  char* const tw_start = *tw_rest + (-(__UINTPTR_TYPE__)*tw_rest & 63);
  *tw_rest = tw_start + tw_bytes;
  return tw_start;
}
