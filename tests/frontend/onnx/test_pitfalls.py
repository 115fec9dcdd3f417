"""Kinds of fault that users have met in other ONNX compilers, each through the generated C++."""

import itertools
import logging
import os
import shutil
import subprocess

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontend.onnx.models import assert_agrees, floats, one_node, parse, problems_of
from tests.harness import assert_close, build, compile_and_run, run_guarded, source_of
from tilewright.frontend.onnx.importer import import_model


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_softmax_before_opset_13_flattens_from_axis_1(op_type):
    (y,) = assert_agrees(*one_node(op_type, [floats(2, 3, 4)], opset=11), compiled=True)
    np.testing.assert_allclose((y if op_type == "Softmax" else np.exp(y)).reshape(2, 12).sum(1), 1, 1e-5)


@pytest.mark.parametrize("include", [0, 1])
def test_the_divisor_of_an_average_counts_no_cell_beyond_the_padding(include):
    attributes = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": include}
    y = compile_and_run(*one_node("AveragePool", [np.ones((1, 1, 11, 11), np.float32)], **attributes))["y0"]
    assert_close(y, np.ones((1, 1, 6, 6), np.float32))


def test_the_source_of_a_nearest_resize_is_clamped():
    operands = [np.float32([10, 20, 30]), None, np.float32([2])]
    y = compile_and_run(*one_node("Resize", operands, [2], nearest_mode="floor"))["y0"]
    assert y.tolist() == [10, 10, 10, 20, 20, 30]


@pytest.mark.parametrize(
    ("mode", "dilation", "expected"),
    [
        ("SAME_UPPER", 3, [30, 41, 52, 3, 4]),
        ("SAME_LOWER", 3, [20, 30, 41, 52, 3]),
        ("SAME_UPPER", 1, [21, 32, 43, 54, 5]),
    ],
)
def test_auto_pad_fits_the_dilated_kernel_and_places_the_odd_cell(mode, dilation, expected):
    operands = [np.float32([[[1, 2, 3, 4, 5]]]), np.float32([[[1, 10]]])]
    y = compile_and_run(*one_node("Conv", operands, [1], auto_pad=mode, dilations=[dilation]))["y0"]
    assert y.ravel().tolist() == expected


def test_an_input_with_an_empty_name_is_absent():
    model, inputs = one_node("Clip", [np.float32([-5, 5]), None, np.float32(1)])
    assert compile_and_run(model, inputs)["y0"].tolist() == [-5, 1]


def test_backward_and_empty_slices_flow_through():
    model = parse(
        """(float[2,3] x) => (float[] y, float[] nothing, float[] total) {
            shape = Shape (x)
            backward = Slice (shape, minus_one, lowest, zero, minus_one)
            none = Slice (shape, one, one)
            new_shape = Concat <axis = 0> (none, backward)
            flipped = Slice (x, minus_one, lowest, one, minus_one)
            nothing = Slice (x, one, zero, one)
            joined = Concat <axis = 1> (nothing, flipped)
            y = Reshape (joined, new_shape)
            total = ReduceSum (nothing, one)
        }""",
        minus_one=[-1],
        lowest=[-(2**63)],
        zero=[0],
        one=[1],
    )
    y, nothing, _ = assert_agrees(model, {"x": floats(2, 3)}, compiled=True)
    assert (y.shape, nothing.shape) == ((3, 2), (2, 0))


def test_any_text_is_a_name(tmp_path):
    names = [
        "a.b",
        "a/b",
        "a_b",
        "0",
        "int",
        "x:0",
        "*/ #error",
        "line\n#error",
        "slash\\",
        "<script>x</script>",
        "??/",
    ]
    helper = onnx.helper
    nodes = [helper.make_node("Softmax", [name], [f"{name}{name}"], name=name) for name in names]
    inputs, outputs = ([helper.make_tensor_value_info(name * n, 1, [3]) for name in names] for n in (1, 2))
    model = helper.make_model(
        helper.make_graph(nodes, "*/", inputs, outputs), ir_version=10, opset_imports=[helper.make_opsetid("", 21)]
    )
    assert_agrees(model, {name: floats(3, seed=seed) for seed, name in enumerate(names)}, compiled=True)
    assert source_of(build(model)) == source_of(build(model))
    build(model).save(tmp_path)
    assert "<script>x" not in (tmp_path / "report.html").read_text()


def test_nodes_out_of_order_weights_as_inputs_and_odd_dimensions(caplog):
    model = parse(
        "(float[1,3] x, float[3] w) => (float[] y) { y = Relu (a)  a = Mul (x, w) }", w=np.float32([1, -1, 2])
    )
    leading, trailing = model.graph.input[0].type.tensor_type.shape.dim
    leading.dim_value, trailing.dim_param = -1, "?"
    assert "--shape x=1xN" in problems_of(model)[0]
    with caplog.at_level(logging.WARNING, "tilewright"):
        y = compile_and_run(model, {"x": np.ones((2, 3), np.float32)})["y"]
    assert y.tolist() == [[1, 0, 2]] * 2 and "frozen: 'w'" in caplog.text


def test_external_weights_are_found_beside_the_model_and_nowhere_else(tmp_path, monkeypatch):
    w, folder = floats(20, 20), tmp_path / "model"
    folder.mkdir()
    path, model = folder / "net.onnx", parse("(float[1,20] x) => (float[] y) { y = MatMul (x, w) }", w=w)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    monkeypatch.chdir(tmp_path)
    assert_close(compile_and_run("model/net.onnx", {"x": floats(1, 20)})["y"], floats(1, 20) @ w)

    shutil.move(folder / "weights.bin", tmp_path)
    assert "'weights.bin' is missing" in problems_of(path)[0]
    (folder / "link.bin").symlink_to(tmp_path / "weights.bin")
    (folder / "short.bin").write_bytes(bytes(100))
    outside = dict.fromkeys(("../weights.bin", str(tmp_path / "weights.bin"), "link.bin"), "outside the model's folder")
    for location, words in {**outside, "short.bin": "has 100 bytes"}.items():
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        assert words in problems_of(path)[0]
    assert "was not loaded with the model" in problems_of(model)[0]


def test_a_download_cache_may_link_the_model_and_its_weights(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    model = parse("(float[1,20] x) => (float[] y) { y = MatMul (x, w) }", w=floats(20, 20))
    onnx.save(model, blobs / "net.onnx", save_as_external_data=True, location="weights.bin")
    for name in ("net.onnx", "weights.bin"):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / f"{len(name)}"))
    np.testing.assert_array_equal(import_model(snapshot / "net.onnx").nodes[0].inputs[1].constant, floats(20, 20))


@pytest.mark.parametrize(
    ("model_links", "data_links", "loads"),
    [
        (["repo/blobs/m", "blobs/aa/m"], ["repo/blobs/d", "blobs/bb/d"], True),
        (["repo/blobs/m"], ["repo/blobs/d", "blobs/bb/d"], True),
        (["repo/blobs/m", "blobs/aa/m"], ["repo/blobs/d"], True),
        (["blobs/aa/m"], ["blobs/bb/d"], True),
        (["repo/blobs/m"], ["repo/blobs/d", "private/d"], False),
        ([], ["blobs/bb/d"], False),
    ],
)
def test_a_download_cache_may_keep_them_in_different_folders_of_blobs(tmp_path, model_links, data_links, loads):
    path = tmp_path / "repo/snapshots/main/onnx/net.onnx"
    path.parent.mkdir(parents=True)
    model = parse("(float[1,20] x) => (float[] y) { y = MatMul (x, w) }", w=floats(20, 20))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    for file, links in ((path, model_links), (path.with_name("weights.bin"), data_links)):
        for link, target in itertools.pairwise([file, *(tmp_path / name for name in links)]):
            target.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(link.rename(target), link.parent))
    if loads:
        np.testing.assert_array_equal(import_model(path).nodes[0].inputs[1].constant, floats(20, 20))
    else:
        assert "outside the model's folder" in problems_of(path)[0]


@pytest.mark.parametrize(
    ("shape", "layer", "kernel"),
    [
        ("3,5", "Gemm <alpha = 0.5, beta = 3.0>", (5, 6)),
        ("1,4,3,3", "ConvTranspose <group = 2, strides = [2, 2]>", (4, 3, 3, 3)),
    ],
)
def test_batch_normalization_after_a_scaled_bias_or_groups(shape, layer, kernel):
    statistics = {
        name: np.abs(floats(6, seed=seed)) for seed, name in enumerate(("c", "scale", "bias", "mean", "variance"))
    }
    text = f"""(float[{shape}] x) => (float[] y) {{
        a = {layer} (x, w, c)
        y = BatchNormalization (a, scale, bias, mean, variance)
    }}"""
    assert_agrees(
        parse(text, w=floats(*kernel), **statistics), {"x": floats(*map(int, shape.split(",")))}, compiled=True
    )


@pytest.mark.parametrize(("op_type", "operand"), [("Expand", [20_000, 4_000]), ("Tile", [20_000, 2])])
def test_a_huge_constant_result_is_not_folded(op_type, operand):
    text = f"(int64[3] i) => (float[] y) {{ huge = {op_type} (row, operand)  y = Gather (huge, i) }}"
    assert build(parse(text, row=floats(1, 4_000), operand=operand)).report["weights_bytes"] < 100_000


def test_nan_and_infinity_keep_their_meaning():
    text = "(float[4] x) => (float[] a, float[] b, float[] c) { a = Mul (x, zero)  b = Div (x, x)  c = Sub (x, x) }"
    results = assert_agrees(parse(text, zero=np.float32(0)), {"x": np.float32([np.nan, np.inf, 0, 2])}, compiled=True)
    assert [int(np.isnan(result).sum()) for result in results] == [2, 3, 2]


def test_inputs_and_constants_as_outputs_and_one_tensor_as_two():
    text = """(float[8] x) => (float[] x, float[] a, float[] b, float[] c, float[] w) {
        a = Relu (x)  b = Identity (a)  c = Neg (a)
    }"""
    x, w = floats(8), floats(3)
    results = run_guarded(build(parse(text, w=w)), {"x": x})
    for name, expected in {"x": x, "a": x.clip(0), "b": x.clip(0), "c": -x.clip(0), "w": w}.items():
        np.testing.assert_array_equal(results[name], expected)


TWO_MODELS = """
#include <stdio.h>
#include "first/first.h"
#include "second/second.h"
alignas(FIRST_WORKSPACE_ALIGN) static char
    workspace[1 + (FIRST_WORKSPACE_BYTES > SECOND_WORKSPACE_BYTES ? FIRST_WORKSPACE_BYTES : SECOND_WORKSPACE_BYTES)];
int main() {
  float x[4] = {1, -2, 3, -4}, y[4], z[4];
  const void *first_in[] = {x}, *second_in[] = {y};
  void *first_out[] = {y}, *second_out[] = {z};
  if (first_run(first_in, first_out, workspace) || second_run(second_in, second_out, workspace)) return 1;
  for (float value : z) printf("%.8g ", value);
}
"""


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("c++")), reason="needs CMake and a C++ compiler")
def test_two_models_link_into_one_program_and_share_a_workspace(tmp_path):
    text = "(float[4] x) => (float[] y) { a = MatMul (x, w)  b = Tanh (a)  y = MatMul (b, w) }"
    expected = np.float32([1, -2, 3, -4])
    for seed, name in enumerate(("first", "second")):
        w = floats(4, 4, seed=seed)
        tw.compile(parse(text, w=w), name=name).save(tmp_path / name)
        expected = np.tanh(expected @ w) @ w
    (tmp_path / "both.cpp").write_text(TWO_MODELS)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(both CXX)\nadd_subdirectory(first)\nadd_subdirectory(second)\n"
        "add_executable(both both.cpp)\ntarget_link_libraries(both first second)\n"
    )
    for command in ("cmake -S . -B build", "cmake --build build --target both", "build/both"):
        printed = subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert_close(np.float32(printed.split()), expected)
