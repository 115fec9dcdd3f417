/* Stands in for PolyBench's own polybench.c. It times the kernel with cold caches, as that does.
 *
 * FIRST_ARRAY names a file with the first array's values, RESULTS a file that takes all arrays after the kernel, and
 * LIMIT the seconds after which the kernel is stopped. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>

static struct { char* data; size_t bytes; } arrays[32];
static int count;
static double started;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

void* polybench_alloc_data(unsigned long long elements, int size) {
  void* data;
  const size_t bytes = elements * size;
  if (posix_memalign(&data, 4096, bytes)) exit(1);
  if (bytes < 1 << 20) memset(data, 0, bytes); /* A larger block is new pages, which are zero. */
  arrays[count].data = data;
  arrays[count++].bytes = bytes;
  return data;
}

void polybench_free_data(void* data) { free(data); }

void polybench_timer_start(void) {
  if (getenv("FIRST_ARRAY")) {
    FILE* file = fopen(getenv("FIRST_ARRAY"), "rb");
    if (!file || fread(arrays[0].data, 1, arrays[0].bytes, file) != arrays[0].bytes) exit(1);
  }
  enum { FLUSHED = 32770 * 1024 };
  volatile char* other = calloc(FLUSHED, 1);
  for (size_t at = 0; at < FLUSHED; at += 64) (void)other[at];
  free((void*)other);
  if (getenv("LIMIT")) {
    const double limit = atof(getenv("LIMIT"));
    const struct itimerval timer = {{0, 0}, {(long)limit, (long)(1e6 * (limit - (long)limit))}};
    setitimer(ITIMER_REAL, &timer, NULL);
  }
  started = now();
}

void polybench_timer_stop(void) {
  printf("%.9f\n", now() - started);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
  if (getenv("RESULTS")) {
    FILE* file = fopen(getenv("RESULTS"), "wb");
    for (int array = 0; array < count; ++array) {
      if (!file || fwrite(arrays[array].data, 1, arrays[array].bytes, file) != arrays[array].bytes) exit(1);
      printf("%zu\n", arrays[array].bytes);
    }
  }
  exit(0);
}

void polybench_timer_print(void) {}
