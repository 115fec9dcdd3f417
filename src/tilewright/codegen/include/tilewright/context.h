/* What a caller can lend to a model: memory, threads and a copy engine. For C and C++. */
#ifndef TILEWRIGHT_CONTEXT_H
#define TILEWRIGHT_CONTEXT_H

#include <stddef.h>
#include <stdint.h>

#if defined(TW_FOR_CORTEX_M) && __ARM_ARCH_PROFILE != 'M'
#error "No Cortex-M is named for the model's library. Give -mcpu in the toolchain file or with add_compile_options."
#elif defined(TW_LIBRARY_USES) && !(TW_LIBRARY_USES + 0)
#error "The model's library was built for its own target, and this file for a processor without its instructions. \
Give -mcpu in the toolchain file or with add_compile_options, so that it reaches the library too."
#endif

/* What a run returns. From TW_FAILED_CHECK on, the model's header lists the meanings. */
enum {
  TW_CUDA_ERROR = -1000,   /* less a cudaError_t, in code for a GPU */
  TW_WRONG_PROCESSOR = -4, /* the processor lacks instructions that the model was built with */
  TW_STATE_FULL = -3,      /* the state has no room for what the run would add */
  TW_BAD_SIZE = -2,        /* a run-time size is outside its range, or the sizes do not fit together */
  TW_WRONG_WEIGHTS = -1,   /* the weights file is cut short, or is that of another compile */
  TW_OK = 0,
  TW_BAD_ARGUMENT = 1, /* a null pointer, misaligned memory, or an output that overlaps another tensor */
  TW_FAILED_CHECK = 2
};

/* `planes` x `rows` runs of `bytes` contiguous bytes. Strides are in bytes. */
typedef struct tw_copy {
  void* to;
  const void* from;
  size_t bytes, rows, planes;
  ptrdiff_t to_row_stride, from_row_stride, to_plane_stride, from_plane_stride;
} tw_copy;

/* Channels are numbered from 0. Copies that are under way together never write the same byte. */
enum { TW_COPY_CHANNELS = 8 };

enum { TW_WEIGHTS_ALIGN = 128 };

/* Zero every field that you do not use: a null routine selects the built-in one. */
typedef struct tw_context {
  void* workspace;
  /* Null places the scratchpad at the end of the workspace. */
  void* scratchpad;
  /* Calls task(closure, i) once for each i in [0, count), in any order on any threads, and returns when all have. */
  void (*parallel_for)(void* user, int count, void (*task)(void* closure, int index), void* closure);
  /* Starts a copy on a channel, and waits for all copies that were started on a channel. Give both or neither.
   * `copy` itself lives only until copy_start returns. */
  void (*copy_start)(void* user, int channel, const tw_copy* copy);
  void (*copy_wait)(void* user, int channel);
  void* user;
  /* If set, the bytes of each copy are added to it. */
  uint64_t* copied_bytes;
  /* Decides the random numbers that a model draws. Runs with the same seed draw the same ones. */
  uint64_t seed;
  /* For a model that takes its weights at run time: the contents of its weights file, at a multiple of
   * TW_WEIGHTS_ALIGN, and their length. They are only read, so any number of runs can share them. */
  const void* weights;
  size_t weights_bytes;
} tw_context;

#endif
