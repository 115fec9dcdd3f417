// Runs a model once. The inputs are read from standard input and the outputs written to standard output, each as raw
// little-endian values, in the model's order. If there is no input at all, the inputs are zero.
// A model that draws random numbers takes 8 more bytes as its seed, if they are there.
// Weights that are not linked in come from their file in the working folder, or from the one that NAME_WEIGHTS names.
//
// What it measures goes to standard error, on lines that start with "tilewright". The routines here that stand in for
// a copy engine count their bytes, and leave their own time out of the count.
#include "platform.h"
#include "runner_model.h"

#ifdef TW_WEIGHTS_FILE
#include <stdio.h>
#include <stdlib.h>

#include "../weights_file.h"
#endif

namespace {

constexpr int short_input = 254;

// After the inputs may come requests, in the order of the layers, to write some memory when a layer ends.
struct Request {
  int32_t layer;
  uint32_t memory, offset, bytes;
};

struct Totals {
  uint64_t count, copied;
};

Request request;
bool requested;
Totals totals, at_last_probe;
uint32_t resumed;

size_t read_all(void* data, size_t bytes) {
  size_t done = 0;
  while (const size_t more = done < bytes ? tw_platform::read(static_cast<char*>(data) + done, bytes - done) : 0) {
    done += more;
  }
  return done;
}

void write_all(tw_platform::Stream stream, const void* data, size_t bytes) {
  size_t done = 0;
  while (const size_t more = done < bytes ? write(stream, static_cast<const char*>(data) + done, bytes - done) : 0) {
    done += more;
  }
}

// By subtraction, since dividing 64 bits would need the compiler's support library.
char* append_number(char* text, uint64_t number) {
  uint64_t powers[19] = {1};
  int place = 0;
  for (; place < 18 && powers[place] * 10 <= number; ++place) powers[place + 1] = powers[place] * 10;
  for (; place >= 0; --place, ++text) {
    for (*text = '0'; number >= powers[place]; ++*text) {
      number -= powers[place];
      __asm__("" : "+r"(number));  // or the compiler turns the loop back into a division
    }
  }
  return text;
}

char* append(char* text, const char* word, uint64_t number) {
  while (*word) *text++ = *word++;
  return append_number(text, number);
}

void report(const char* heading, uint32_t number, Totals measured) {
  char line[128];
  char* end = append(append(append(line, heading, number), " count ", measured.count), " copied ", measured.copied);
  *end++ = '\n';
  write_all(tw_platform::log, line, end - line);
}

// The count stands still while one of these exists.
struct Pause {
  Pause() { totals.count += tw_platform::counter() - resumed; }
  ~Pause() { resumed = tw_platform::counter(); }
};

__attribute__((noinline)) void copy_now(const tw_copy& copy) {
  for (size_t plane = 0; plane < copy.planes; ++plane) {
    char* to = static_cast<char*>(copy.to) + static_cast<ptrdiff_t>(plane) * copy.to_plane_stride;
    const char* from = static_cast<const char*>(copy.from) + static_cast<ptrdiff_t>(plane) * copy.from_plane_stride;
    for (size_t row = 0; row < copy.rows; ++row, to += copy.to_row_stride, from += copy.from_row_stride) {
      __builtin_memcpy(to, from, copy.bytes);
      totals.copied += copy.bytes;
    }
  }
}

void start_copy(void*, int, const tw_copy* copy) {
  const Pause pause;
  copy_now(*copy);
}

void wait_for_copies(void*, int) {}

}  // namespace

namespace tw {

void probe(int layer) {
  const Pause pause;
  if (layer < 0) return;
  report("tilewright layer ", layer, {totals.count - at_last_probe.count, totals.copied - at_last_probe.copied});
  at_last_probe = totals;
  for (; requested && request.layer <= layer; requested = read_all(&request, sizeof request) == sizeof request) {
    const char* memory = static_cast<char*>(tw_model::memories[request.memory]);
    if (request.layer == layer) write_all(tw_platform::output, memory + request.offset, request.bytes);
  }
}

}  // namespace tw

int tw_platform::run() {
  size_t got = 0, wanted = 0;
  totals = at_last_probe = {};  // A WebAssembly module is run many times.
  for (int i = 0; i < tw_model::input_count; ++i) {
    got += read_all(tw_model::memories[i], tw_model::sizes[i]);
    wanted += tw_model::sizes[i];
  }
  if (got && got != wanted) {
    char line[80];
    char* end = append(line, "the input is too short: the bytes expected are ", wanted);
    *end++ = '\n';
    write_all(log, line, end - line);
    return short_input;
  }
  tw_context context{};
#ifdef TW_WEIGHTS_FILE
  const char* const weights = getenv(TW_WEIGHTS_VARIABLE) ? getenv(TW_WEIGHTS_VARIABLE) : TW_WEIGHTS_FILE;
  if (tw_open_weights(&context, weights) != 0) {
    perror(weights);
    return short_input;
  }
#endif
  if (tw_model::is_random) read_all(&context.seed, sizeof context.seed);
  constexpr int last = tw_model::input_count + tw_model::output_count - 1;
  if (tw_model::has_state) read_all(tw_model::memories[last], tw_model::sizes[last]);
  requested = tw_model::has_probes && read_all(&request, sizeof request) == sizeof request;

  context.workspace = tw_model::workspace;
  context.scratchpad = tw_model::scratchpad;
  if (tw_model::has_own_copies) {
    context.copied_bytes = &totals.copied;
  } else {
    context.copy_start = start_copy;
    context.copy_wait = wait_for_copies;
  }
  resumed = counter();
  const int status = tw_model::run(tw_model::memories, tw_model::memories + tw_model::input_count, &context);
  totals.count += counter() - resumed;

#ifdef TW_WEIGHTS_FILE
  if (status == TW_WRONG_WEIGHTS) {
    fprintf(stderr, "%s is cut short, or of another build\n", weights);
    return short_input;
  }
#endif
  report("tilewright status ", status, totals);
  for (int i = tw_model::input_count; !status && i < tw_model::input_count + tw_model::output_count; ++i) {
    write_all(output, tw_model::memories[i], tw_model::sizes[i]);
  }
  return status < short_input ? status : short_input - 1;
}
