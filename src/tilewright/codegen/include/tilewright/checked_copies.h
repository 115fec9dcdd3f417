/* A copy engine for tests, in C and C++. It fills a copy's destination with junk when the copy starts, and moves the
 * data only at the wait. So a missing wait, or a buffer that is used again too soon, changes the results.
 *
 *   tw_checked_copies engine = {0};
 *   tw_use_checked_copies(&context, &engine);
 *   ... run ...
 *   if (!tw_checked_copies_passed(&engine)) ...
 */
#ifndef TILEWRIGHT_CHECKED_COPIES_H
#define TILEWRIGHT_CHECKED_COPIES_H

#include "context.h"

#ifndef TW_CHECKED_COPIES
#define TW_CHECKED_COPIES 4096 /* how many can be under way; more are done at once, and counted in `early` */
#endif

typedef struct tw_checked_copies {
  tw_copy copies[TW_CHECKED_COPIES];
  int channels[TW_CHECKED_COPIES];
  size_t pending, early;
  size_t faults; /* copies that were empty, or on no channel */
} tw_checked_copies;

static inline void tw_checked_move(const tw_copy* copy, int junk) {
  for (ptrdiff_t plane = 0; plane < (ptrdiff_t)copy->planes; ++plane) {
    for (ptrdiff_t row = 0; row < (ptrdiff_t)copy->rows; ++row) {
      char* to = (char*)copy->to + plane * copy->to_plane_stride + row * copy->to_row_stride;
      const char* from = (const char*)copy->from + plane * copy->from_plane_stride + row * copy->from_row_stride;
      for (size_t byte = 0; byte < copy->bytes; ++byte) to[byte] = junk ? (char)0x7F : from[byte];
    }
  }
}

static inline void tw_checked_start(void* user, int channel, const tw_copy* copy) {
  tw_checked_copies* engine = (tw_checked_copies*)user;
  const int is_full = engine->pending == TW_CHECKED_COPIES;
  engine->faults += channel < 0 || channel >= TW_COPY_CHANNELS || !copy->bytes || !copy->rows || !copy->planes;
  tw_checked_move(copy, !is_full);
  if (is_full) {
    ++engine->early;
    return;
  }
  engine->copies[engine->pending] = *copy;
  engine->channels[engine->pending++] = channel;
}

static inline void tw_checked_wait(void* user, int channel) {
  tw_checked_copies* engine = (tw_checked_copies*)user;
  size_t kept = 0;
  for (size_t n = 0; n < engine->pending; ++n) {
    if (engine->channels[n] == channel) {
      tw_checked_move(&engine->copies[n], 0);
    } else {
      engine->copies[kept] = engine->copies[n];
      engine->channels[kept++] = engine->channels[n];
    }
  }
  engine->pending = kept;
}

static inline void tw_use_checked_copies(tw_context* context, tw_checked_copies* engine) {
  context->copy_start = tw_checked_start;
  context->copy_wait = tw_checked_wait;
  context->user = engine;
}

/* After a run: whether every copy was sound, and was waited for. */
static inline int tw_checked_copies_passed(const tw_checked_copies* engine) {
  return !engine->pending && !engine->faults;
}

#endif
