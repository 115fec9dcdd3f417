// digits, compiled by Tilewright 0.1.0 for x86-64-v3 and one thread.
#include "digits.h"

// Multiply-adds are fused, whatever the compiler's flags.
#if defined(__clang__)
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

#include "tilewright/activations.h"
#include "tilewright/arithmetic.h"
#include "tilewright/denormals.h"
#include "tilewright/processor.h"

namespace digits {

// The contents of digits_weights.bin, each array in the order that its layer reads it.
struct Weights {
  struct {
    alignas(128) float kernel[3][3][16];
    alignas(64) float bias[16];
  } conv1;
  struct {
    alignas(128) float kernel[2][16][16][16];
    alignas(128) float bias[32];
  } conv2;
  struct {
    alignas(128) float weight_parts[10][64][8];
    alignas(32) float bias[10];
  } fc;
};
static_assert(sizeof(Weights) == 54144);
extern "C" const Weights digits_weights;
static constexpr const Weights& weights = digits_weights;
bool has_weights_for_92c866eb06cd5ad3();  // in digits_weights.cpp

namespace {

using tw::In, tw::InOut, tw::Out, tw::Scratch, tw::Vec;

// conv1 (Conv) + relu1 (Relu)
// convolution 3x3 pads 1,1 1,1: 1x1x8x8 -> 1x16x8x8
// Stored as input[h: 8][w: 8], kernel[r: 3][s: 3][k: 16], output[h: 8][w: 8][k: 16].
// Schedule: padded computed for each hb; tiles of 4 w x 16 k in registers.
TW_LAYER void conv1(In<float, 8, 8> input, In<float, 3, 3, 16> kernel, In<float, 16> bias, Out<float, 8, 8, 16> output,
    Scratch<float, 6, 10> padded) {
  for (int hb = 0; hb < 2; ++hb) {
    for (int h = 0; h < 6; ++h) {
      padded[h][0] = 0.0f;
      tw::store(padded[h][1], 4 * hb + h >= 1 && 4 * hb + h < 9 ? tw::load<8>(input[4 * hb + h - 1][0]) :
          tw::splat<8>(0.0f));
      padded[h][9] = 0.0f;
    }
    for (int h = 0; h < 4; ++h) {
      for (int wo = 0; wo < 2; ++wo) {
        Vec<float, 8> sum[4][2];
        TW_UNROLL for (int w = 0; w < 4; ++w) {
          TW_UNROLL for (int k = 0; k < 2; ++k) sum[w][k] = Vec<float, 8>{};
        }
        for (int r = 0; r < 3; ++r) {
          TW_ROLLED for (int s = 0; s < 3; ++s) {
            TW_UNROLL for (int w = 0; w < 4; ++w) {
              TW_UNROLL for (int k = 0; k < 2; ++k) {
                sum[w][k] += padded[h + r][4 * wo + s + w] * tw::load<8>(kernel[r][s][8 * k]);
              }
            }
          }
        }
        TW_UNROLL for (int w = 0; w < 4; ++w) {
          TW_UNROLL for (int k = 0; k < 2; ++k) {
            tw::store(output[4 * hb + h][4 * wo + w][8 * k], tw::max(sum[w][k] + tw::load<8>(bias[8 * k]), 0.0f));
          }
        }
      }
    }
  }
}

// conv2 (Conv) + relu2 (Relu)
// convolution 3x3 pads 1,1 1,1: 1x16x8x8 -> 1x32x8x8
// Stored as input[h: 8][w: 8][c: 16], kernel[k / 16: 2][e: 16][c: 16][k % 16: 16], output[h: 8][w: 8][k: 32].
// Schedule: Winograd F(2x2, 3x3); products computed for each ks; spectrum computed for each ps; products in tiles of 6
//   p x 16 k in registers.
TW_LAYER void conv2(In<float, 8, 8, 16> input, In<float, 2, 16, 16, 16> kernel, In<float, 32> bias,
    Out<float, 8, 8, 32> output, Scratch<float, 16, 16, 16> products, Scratch<float, 16, 16, 16> spectrum) {
  // Transform each patch of the input.
  for (int p = 0; p < 16; ++p) {
    const int p_div_4 = p / 4;
    const int p_mod_4 = p % 4;
    for (int c = 0; c < 2; ++c) {
      Vec<float, 8> patch[4][4];
      TW_UNROLL for (int j = 0; j < 4; ++j) {
        Vec<float, 8> line[4];
        TW_UNROLL for (int i = 0; i < 4; ++i) {
          const auto inside = 2 * p_div_4 + i >= 1 && 2 * p_div_4 + i < 9 && 2 * p_mod_4 + j >= 1 &&
              2 * p_mod_4 + j < 9;
          line[i] = inside ? tw::load<8>(input[2 * p_div_4 + i - 1][2 * p_mod_4 + j - 1][8 * c]) : tw::splat<8>(0.0f);
        }
        patch[0][j] = line[2] - line[0];
        patch[1][j] = line[2] + line[1];
        patch[2][j] = line[2] - line[1];
        patch[3][j] = line[3] - line[1];
      }
      TW_UNROLL for (int i = 0; i < 4; ++i) {
        Vec<float, 8> row[4];
        row[0] = patch[i][2] - patch[i][0];
        row[1] = patch[i][2] + patch[i][1];
        row[2] = patch[i][2] - patch[i][1];
        row[3] = patch[i][3] - patch[i][1];
        TW_UNROLL for (int j = 0; j < 4; ++j) tw::store(spectrum[p][4 * i + j][8 * c], row[j]);
      }
    }
  }
  for (int ks = 0; ks < 2; ++ks) {
    // Multiply point by point, summing over the channels.
    for (int e = 0; e < 16; ++e) {
      for (int po = 0; po < 3; ++po) {
        const auto tile = [&](auto size) TW_TILE {
          constexpr int p_count = size[0];
          Vec<float, 8> sum[6][2];
          TW_UNROLL for (int p = 0; p < p_count; ++p) {
            TW_UNROLL for (int k = 0; k < 2; ++k) sum[p][k] = Vec<float, 8>{};
          }
          TW_ROLLED for (int c = 0; c < 16; ++c) {
            TW_UNROLL for (int p = 0; p < p_count; ++p) {
              TW_UNROLL for (int k = 0; k < 2; ++k) {
                sum[p][k] += spectrum[6 * po + p][e][c] * tw::load<8>(kernel[ks][e][c][8 * k]);
              }
            }
          }
          TW_UNROLL for (int p = 0; p < p_count; ++p) {
            TW_UNROLL for (int k = 0; k < 2; ++k) {
              tw::store(products[6 * po + p][e][8 * k], sum[p][k]);
            }
          }
        };
        if (po < 2) {
          tile(tw::size<6>);
        } else {
          tile(tw::size<4>);
        }
      }
    }
    for (int p = 0; p < 16; ++p) {
      for (int k = 0; k < 2; ++k) {
        Vec<float, 8> patch[2][4];
        TW_UNROLL for (int j = 0; j < 4; ++j) {
          Vec<float, 8> line[4];
          TW_UNROLL for (int i = 0; i < 4; ++i) {
            line[i] = tw::load<8>(products[p][4 * i + j][8 * k]);
          }
          patch[0][j] = line[0] + (line[1] + line[2]);
          patch[1][j] = line[3] + (line[1] - line[2]);
        }
        TW_UNROLL for (int i = 0; i < 2; ++i) {
          Vec<float, 8> row[2];
          row[0] = patch[i][0] + (patch[i][1] + patch[i][2]);
          row[1] = patch[i][3] + (patch[i][1] - patch[i][2]);
          TW_UNROLL for (int j = 0; j < 2; ++j) {
            tw::store(output[2 * (p / 4) + i][2 * (p % 4) + j][16 * ks + 8 * k],
                tw::max(row[j] + tw::load<8>(bias[16 * ks + 8 * k]), 0.0f));
          }
        }
      }
    }
  }
}

// pool (MaxPool)
// maximum over windows 2x2 stride 2x2: 1x32x8x8 -> 1x32x4x4
// Stored as input[h: 8][w: 8][c: 32], output[h: 4][w: 4][c: 32].
// Schedule: tiles of 4 w x 16 c in registers.
TW_LAYER void pool(In<float, 8, 8, 32> input, Out<float, 4, 4, 32> output) {
  for (int h = 0; h < 4; ++h) {
    for (int co = 0; co < 2; ++co) {
      Vec<float, 8> largest[4][2];
      TW_UNROLL for (int w = 0; w < 4; ++w) {
        TW_UNROLL for (int c = 0; c < 2; ++c) largest[w][c] = tw::splat<8>(-tw::infinity);
      }
      for (int r = 0; r < 2; ++r) {
        TW_ROLLED for (int s = 0; s < 2; ++s) {
          TW_UNROLL for (int w = 0; w < 4; ++w) {
            TW_UNROLL for (int c = 0; c < 2; ++c) {
              largest[w][c] = tw::max(largest[w][c], tw::load<8>(input[2 * h + r][2 * w + s][16 * co + 8 * c]));
            }
          }
        }
      }
      TW_UNROLL for (int w = 0; w < 4; ++w) {
        TW_UNROLL for (int c = 0; c < 2; ++c) {
          tw::store(output[h][w][16 * co + 8 * c], largest[w][c]);
        }
      }
    }
  }
}

// flatten (Flatten)
// reshape: 1x32x4x4 -> 1x512
// Stored as input[axis2: 4][axis3: 4][axis1: 32].
TW_LAYER void flatten(In<float, 16, 32> input, Out<float, 512> output) {
  for (int j = 0; j < 64; ++j) {
    tw::store(output[8 * j], tw::gather<8>([&](int lane) -> float { return input[8 * (j % 2) + lane][j / 2]; }));
  }
}

// fc (Gemm)
// product mk,nk->mn: 1x512 -> 1x10
// Stored as weight_parts[n: 10][k: 64][kp: 8].
// Schedule: partial_sums in tiles of 10 n x 8 kp in registers.
TW_LAYER void fc(In<float, 512> input, In<float, 10> bias, In<float, 10, 64, 8> weight_parts, Out<float, 10> output,
    Scratch<float, 10, 8> partial_sums) {
  {
    Vec<float, 8> sum[10];
    TW_UNROLL for (int n = 0; n < 10; ++n) sum[n] = Vec<float, 8>{};
    TW_ROLLED for (int k = 0; k < 64; ++k) {
      TW_UNROLL for (int n = 0; n < 10; ++n) {
        sum[n] += tw::load<8>(input[8 * k]) * tw::load<8>(weight_parts[n][k][0]);
      }
    }
    TW_UNROLL for (int n = 0; n < 10; ++n) tw::store(partial_sums[n][0], sum[n]);
  }
  for (int n = 0; n < 2; ++n) {
    const int lanes = tw::min(8, 10 - 8 * n);
    const auto x = tw::gather<8>([&](int lane) -> float { return partial_sums[8 * n + lane][0]; }, lanes) +
        tw::gather<8>([&](int lane) -> float { return partial_sums[8 * n + lane][1]; }, lanes) +
        tw::gather<8>([&](int lane) -> float { return partial_sums[8 * n + lane][2]; }, lanes);
    const auto x_2 = x + tw::gather<8>([&](int lane) -> float { return partial_sums[8 * n + lane][3]; }, lanes);
    const auto x_3 = x_2 + tw::gather<8>([&](int lane) -> float { return partial_sums[8 * n + lane][4]; }, lanes);
    const auto x_4 = x_3 + tw::gather<8>([&](int lane) -> float { return partial_sums[8 * n + lane][5]; }, lanes);
    const auto x_5 = x_4 + tw::gather<8>([&](int lane) -> float { return partial_sums[8 * n + lane][6]; }, lanes);
    const auto x_6 = x_5 + tw::gather<8>([&](int lane) -> float { return partial_sums[8 * n + lane][7]; }, lanes);
    tw::store(output[8 * n], x_6 + tw::load<8>(bias[8 * n], lanes), lanes);
  }
}

// softmax (Softmax)
// softmax: 1x10 -> 1x10
TW_LAYER void softmax(In<float, 10> input, Out<float, 10> output, Scratch<float> peak, Scratch<float, 10> powers,
    Scratch<float> scale) {
  {
    float largest;
    largest = -tw::infinity;
    {
      Vec<float, 8> partial_largest{};
      partial_largest = tw::splat<8>(-tw::infinity);
      for (int j = 0; j < 2; ++j) {
        const int count = tw::min(8, 10 - 8 * j);
        partial_largest = tw::blend(tw::max(partial_largest, tw::load<8>(input[8 * j], count)), partial_largest, count);
      }
      largest = tw::max(largest, tw::reduce_max(partial_largest));
    }
    peak = largest;
  }
  for (int j = 0; j < 2; ++j) {
    const int count = tw::min(8, 10 - 8 * j);
    tw::store(powers[8 * j], tw::exp_to_one(tw::load<8>(input[8 * j], count) - peak), count);
  }
  {
    float sum;
    sum = 0.0f;
    {
      Vec<float, 8> partial_sum{};
      partial_sum = Vec<float, 8>{};
      for (int j = 0; j < 2; ++j) {
        const int count = tw::min(8, 10 - 8 * j);
        partial_sum = tw::blend(partial_sum + tw::load<8>(powers[8 * j], count), partial_sum, count);
      }
      sum += tw::reduce_add(partial_sum);
    }
    scale = 1.0f / sum;
  }
  for (int j = 0; j < 2; ++j) {
    const int count = tw::min(8, 10 - 8 * j);
    tw::store(output[8 * j], tw::load<8>(powers[8 * j], count) * scale, count);
  }
}

}  // namespace

namespace for_x86_64_v3 {

TW_ANY_PROCESSOR bool runs_here() { return tw::runs_here(); }

int run(const float* image, float* probabilities, const tw_context& context) {
  if (!image || !probabilities || !context.workspace ||
      reinterpret_cast<uintptr_t>(context.workspace) % DIGITS_WORKSPACE_ALIGN) return TW_BAD_ARGUMENT;
  const tw::Extent extents[] = {{image, 256}, {probabilities, 40}};
  if (tw::outputs_overlap(extents, 1)) return TW_BAD_ARGUMENT;
  if (!has_weights_for_92c866eb06cd5ad3()) return TW_WRONG_WEIGHTS;
  void* const workspace = context.workspace;
  tw::Denormals denormals;  // restores the caller's mode on return
  const auto conv1_out = tw::tensor<float>(workspace, 40960);
  const auto padded = tw::tensor<float>(workspace, 0);
  denormals.flush();
  conv1(tw::tensor(image), weights.conv1.kernel, weights.conv1.bias, conv1_out, padded);
  const auto conv2_out = tw::tensor<float>(workspace, 32768);
  const auto products = tw::tensor<float>(workspace, 0);
  const auto spectrum = tw::tensor<float>(workspace, 16384);
  conv2(conv1_out, weights.conv2.kernel, weights.conv2.bias, conv2_out, products, spectrum);
  const auto pool_out = tw::tensor<float>(workspace, 0);
  pool(conv2_out, pool_out);
  const auto flatten_out = tw::tensor<float>(workspace, 2048);
  flatten(pool_out, flatten_out);
  const auto fc_out = tw::tensor<float>(workspace, 320);
  const auto partial_sums = tw::tensor<float>(workspace, 0);
  fc(flatten_out, weights.fc.bias, weights.fc.weight_parts, fc_out, partial_sums);
  const auto peak = tw::tensor<float>(workspace, 40);
  const auto powers = tw::tensor<float>(workspace, 0);
  const auto scale = tw::tensor<float>(workspace, 44);
  denormals.keep();
  softmax(fc_out, tw::tensor(probabilities), peak, powers, scale);
  return TW_OK;
}

}  // namespace for_x86_64_v3

TW_ANY_PROCESSOR int run(const float* image, float* probabilities, const tw_context& context) {
  if (for_x86_64_v3::runs_here()) return for_x86_64_v3::run(image, probabilities, context);
  return TW_WRONG_PROCESSOR;
}

TW_ANY_PROCESSOR int run(const float* image, float* probabilities, void* workspace) {
  tw_context context{};
  context.workspace = workspace;
  return run(image, probabilities, context);
}

}  // namespace digits

TW_ANY_PROCESSOR int digits_run_with(const void* const* inputs, void* const* outputs, const tw_context* context) {
  if (!inputs || !outputs || !context) return TW_BAD_ARGUMENT;
  return ::digits::run(static_cast<const float*>(inputs[0]), static_cast<float*>(outputs[0]), *context);
}

TW_ANY_PROCESSOR int digits_run(const void* const* inputs, void* const* outputs, void* workspace) {
  tw_context context{};
  context.workspace = workspace;
  return digits_run_with(inputs, outputs, &context);
}

TW_ANY_PROCESSOR void digits_stop_threads(void) {}

TW_ANY_PROCESSOR const char* digits_target(void) {
  if (::digits::for_x86_64_v3::runs_here()) return "x86-64-v3";
  return nullptr;
}

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "-ffast-math and -Ofast change the results. Add -fno-fast-math for this file."
#endif
