/* digits, compiled by Tilewright 0.1.0 for x86-64-v3 and one thread. */
#ifndef DIGITS_TILEWRIGHT_H
#define DIGITS_TILEWRIGHT_H

#include <stdint.h>

#include "tilewright/context.h"

/* The caller owns the workspace. Its contents do not matter, and runs at the same time need one each. */
#define DIGITS_WORKSPACE_BYTES 45056
#define DIGITS_WORKSPACE_ALIGN 128

/* Tensors are dense and row-major. No output may overlap another tensor. */
#define DIGITS_INPUTS 1
#define DIGITS_INPUT_0_BYTES 256 /* image: float32 1x1x8x8 */
#define DIGITS_INPUT_0_ELEMENTS 64
#define DIGITS_OUTPUTS 1
#define DIGITS_OUTPUT_0_BYTES 40 /* probabilities: float32 1x10 */
#define DIGITS_OUTPUT_0_ELEMENTS 10

#ifdef __cplusplus
extern "C" {
#endif

/* The name of the target whose code runs on this processor. Null means that runs are refused. */
const char* digits_target(void);

/* Both return TW_OK (0), TW_BAD_ARGUMENT, TW_WRONG_PROCESSOR or TW_WRONG_WEIGHTS. */
int digits_run(const void* const* inputs, void* const* outputs, void* workspace);
int digits_run_with(const void* const* inputs, void* const* outputs, const tw_context* context);

/* Ends the threads that all models share, if this one uses them. The next run starts them again. */
void digits_stop_threads(void);

#ifdef __cplusplus
}

namespace digits {

/* Of the right size and alignment, also from `new` in C++17. Pass its address as `workspace`. */
struct alignas(DIGITS_WORKSPACE_ALIGN) Workspace {
  unsigned char bytes[DIGITS_WORKSPACE_BYTES];
};

int run(const float* image, float* probabilities, void* workspace);
int run(const float* image, float* probabilities, const tw_context& context);

}  /* namespace digits */
#endif

#endif
