/* Calls a generated model from C, as an application would, taking no more care than its header asks for.

   Build with -DHEADER='"net.h"' -DRUN=net_run -DBYTES=NET_WORKSPACE_BYTES -DALIGN=NET_WORKSPACE_ALIGN.
   Usage: caller CALLS INPUT_COUNT FILE...

   The files hold the raw inputs and then the outputs, which must already have their size. Each call finds other junk
   in the workspace, and must give the same bytes as the first. It prints the clock around each call, then its peak
   memory. */

#define _POSIX_C_SOURCE 200809L

#include HEADER

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_TENSORS = 16, ELEMENT_ALIGN = 8, JUNK_CALLS = 2 };

static void require(int condition, const char* what) {
  if (!condition) {
    fprintf(stderr, "caller: %s\n", what);
    exit(1);
  }
}

/* Ends exactly where its allocation does, so that a sanitizer sees any overrun, and has no more alignment than asked. */
static char* allocate(size_t bytes, size_t alignment) {
  void* block = NULL;
  require(posix_memalign(&block, alignment < 64 ? 128 : 2 * alignment, alignment + bytes) == 0, "out of memory");
  return (char*)block + alignment;
}

static char* load(const char* path, size_t* bytes) {
  FILE* file = fopen(path, "rb");
  require(file && fseek(file, 0, SEEK_END) == 0, "cannot open a file");
  *bytes = (size_t)ftell(file);
  rewind(file);
  char* data = allocate(*bytes, ELEMENT_ALIGN);
  require(fread(data, 1, *bytes, file) == *bytes && fclose(file) == 0, "cannot read a file");
  return data;
}

static unsigned long long checksum(void* const* tensors, const size_t* bytes, int count) {
  unsigned long long sum = 0;
  for (int tensor = 0; tensor < count; ++tensor) {
    for (size_t i = 0; i < bytes[tensor]; ++i) sum = sum * 1000003 + ((const unsigned char*)tensors[tensor])[i];
  }
  return sum;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Not getrusage, whose peak includes the memory of the process that started this one. Zero where there is no /proc. */
static long peak_kibibytes(void) {
  long peak = 0;
  char line[256];
  FILE* status = fopen("/proc/self/status", "r");
  while (status && fgets(line, sizeof line, status) && sscanf(line, "VmHWM: %ld", &peak) != 1) {}
  if (status) fclose(status);
  return peak;
}

int main(int argc, char** argv) {
  require(argc > 3 && argc - 3 <= MOST_TENSORS, "usage: caller CALLS INPUT_COUNT FILE...");
  const int calls = atoi(argv[1]), inputs = atoi(argv[2]), count = argc - 3;
  void* tensors[MOST_TENSORS];
  size_t bytes[MOST_TENSORS];
  for (int i = 0; i < count; ++i) tensors[i] = load(argv[3 + i], &bytes[i]);
  char* workspace = allocate(BYTES, ALIGN);

  unsigned long long first = 0;
  for (int call = 0; call < calls; ++call) {
    if (call < JUNK_CALLS) {
      const int junk = call ? 0x7b : 0xff; /* As floats, a huge number and not a number. */
      memset(workspace, junk, (size_t)BYTES);
      for (int i = inputs; i < count; ++i) memset(tensors[i], junk, bytes[i]);
    }
    const double start = now();
    require(RUN((const void* const*)tensors, tensors + inputs, workspace) == 0, "the model failed");
    const double end = now();
    printf("%.9f %.9f\n", start, end);
    if (calls > 1 && (call < JUNK_CALLS || call == calls - 1)) {
      const unsigned long long sum = checksum(tensors, bytes, count);
      require(call == 0 || sum == first, "the results changed from one call to the next");
      first = sum;
    }
  }
  printf("%ld\n", 1024 * peak_kibibytes());

  for (int i = 0; i < count; ++i) {
    FILE* file = fopen(argv[3 + i], "wb");
    require(file && fwrite(tensors[i], 1, bytes[i], file) == bytes[i] && fclose(file) == 0, "cannot write a file");
    free((char*)tensors[i] - ELEMENT_ALIGN);
  }
  free(workspace - ALIGN);
  return 0;
}
