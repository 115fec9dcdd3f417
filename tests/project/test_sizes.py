"""The C interface of a model with run-time sizes."""

import subprocess

import pytest

from tests.harness import build

MODEL = """<ir_version: 10, opset_import: ["" : 18]>
net (float[rows, width] x, int64 count) => (float[rows, 4, ?] quarters, int64[?] steps)
<int64[3] shape = {0, 4, -1}, int64 zero = {0}, int64 one = {1}> {
    soft = Softmax (x)
    parts = Reshape (soft, shape)
    quarters = Softmax (parts)
    steps = Range (zero, count, one)
}"""

PROGRAM = r"""
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#define CHECK(condition) if (!(condition)) return fprintf(stderr, "line %d\n", __LINE__), 1

static float x[NET_INPUT_0_ELEMENTS], quarters[NET_OUTPUT_0_ELEMENTS];
static int64_t count, steps[NET_OUTPUT_1_ELEMENTS], stepped;

static int run(net_sizes sizes) {
  const void* inputs[NET_INPUTS] = {x, &count, &sizes};
  void* outputs[NET_OUTPUTS] = {quarters, steps, &stepped};
  void* workspace = NULL;
  if (posix_memalign(&workspace, NET_WORKSPACE_ALIGN, net_workspace_bytes(&sizes))) return 99;
  quarters[0] = -1, steps[0] = stepped = -1;
  const int status = net_run(inputs, outputs, workspace);
  free(workspace);
  return status;
}

int main(void) {
  const net_sizes small = {2, 8}, least = {1, 4}, largest = {64, 40};
  const net_sizes refused[] = {{0, 8}, {65, 8}, {2, 44}, {2, 10}, {-1, 8}};
  int32_t shape[NET_OUTPUT_0_RANK];
  CHECK(net_output_shape(&small, 0, shape) == TW_OK && shape[0] == 2 && shape[1] == 4 && shape[2] == 2);
  CHECK(net_output_shape(&small, NET_OUTPUTS, shape) == TW_BAD_ARGUMENT && net_check_sizes(NULL) == TW_BAD_ARGUMENT);
  CHECK(net_workspace_bytes(&largest) == NET_WORKSPACE_BYTES);
  CHECK(4 * net_workspace_bytes(&least) < NET_WORKSPACE_BYTES && net_workspace_bytes(&small) < NET_WORKSPACE_BYTES);
  count = 5;
  CHECK(run(least) == TW_OK && quarters[3] == 1 && quarters[4] == 0);
  CHECK(run(small) == TW_OK && quarters[15] == 0.5f && quarters[16] == 0 && stepped == 5 && steps[4] == 4);
  CHECK(run(largest) == TW_OK && fabsf(quarters[NET_OUTPUT_0_ELEMENTS - 1] - 0.1f) < 1e-6f);
  for (int i = 0; i < 5; ++i) {
    CHECK(run(refused[i]) == TW_BAD_SIZE && quarters[0] == -1 && steps[0] == -1 && stepped == -1);
    CHECK(net_workspace_bytes(&refused[i]) == 0 && net_output_shape(&refused[i], 0, shape) == TW_BAD_SIZE);
  }
  count = 10;
  CHECK(run(small) > TW_BAD_ARGUMENT && quarters[0] == -1 && steps[0] == -1 && stepped == -1);
  return 0;
}
"""


@pytest.mark.parametrize(("c", "cxx"), [("gcc", "g++"), ("clang", "clang++")])
def test_a_c_program_gets_shapes_workspaces_and_refusals(c, cxx, tmp_path):
    model = build(MODEL, "generic", dims={"rows": (1, 64), "width": (4, 40), "count": (0, 9)}, name="net")
    model.save(tmp_path)
    (tmp_path / "program.c").write_text(PROGRAM)
    strict = ["-Wall", "-Wextra", "-Werror", "-fsanitize=address", "-I."]
    for command in (
        [c, "-std=c99", "-D_POSIX_C_SOURCE=200112L", *strict, "-c", "program.c"],
        [cxx, "-std=c++17", *strict, "-fsyntax-only", "main.cpp"],
        [cxx, "-std=c++17", *strict, "program.o", *model.project.units, "-o", "program"],
        ["./program"],
    ):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
