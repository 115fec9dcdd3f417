/* Gives a tw_context the weights file of a model that takes its weights at run time. For C and C++.
 * The model does not include this header: any memory with the file's contents and alignment will do. */
#ifndef TILEWRIGHT_WEIGHTS_FILE_H
#define TILEWRIGHT_WEIGHTS_FILE_H

#include "context.h"

#if defined(__unix__) || defined(__APPLE__)
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Maps the file. Returns 0, or -1 with the reason in errno. A run checks that it is the right file. */
static inline int tw_open_weights(tw_context* context, const char* path) {
  struct stat status;
  void* data = MAP_FAILED;
  const int file = open(path, O_RDONLY);
  if (file < 0) return -1;
  if (fstat(file, &status) == 0) {
    /* An empty file gets a page too, so that the run reports it as cut short. */
    data = mmap(NULL, status.st_size ? (size_t)status.st_size : 1, PROT_READ, MAP_PRIVATE, file, 0);
  }
  close(file);
  if (data == MAP_FAILED) return -1;
  context->weights = data;
  context->weights_bytes = (size_t)status.st_size;
  return 0;
}

static inline void tw_close_weights(tw_context* context) {
  if (context->weights) munmap((void*)context->weights, context->weights_bytes ? context->weights_bytes : 1);
  context->weights = NULL;
  context->weights_bytes = 0;
}

#else
#include <stdio.h>
#include <stdlib.h>

/* Reads the file into the heap. Returns 0, or -1 with the reason in errno. A run checks that it is the right file. */
static inline int tw_open_weights(tw_context* context, const char* path) {
  unsigned char piece[512], *block, *data;
  size_t bytes = 0, more;
  FILE* file = fopen(path, "rb");
  if (!file) return -1;
  while ((more = fread(piece, 1, sizeof piece, file)) > 0) bytes += more; /* ftell may stop at 2 GiB */
  rewind(file);
  block = (unsigned char*)malloc(bytes + TW_WEIGHTS_ALIGN);
  if (block) {
    data = block + TW_WEIGHTS_ALIGN - (uintptr_t)block % TW_WEIGHTS_ALIGN;
    data[-1] = (unsigned char)(data - block);
    context->weights = data;
    context->weights_bytes = fread(data, 1, bytes, file);
  }
  fclose(file);
  return block ? 0 : -1;
}

static inline void tw_close_weights(tw_context* context) {
  const unsigned char* data = (const unsigned char*)context->weights;
  if (data) free((void*)(data - data[-1]));
  context->weights = NULL;
  context->weights_bytes = 0;
}
#endif

#endif
