"""Operators on tensors whose extents are run-time sizes, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.harness import assert_close, build, run_guarded
from tilewright.frontend.onnx.importer import import_model

HEAD = '<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]> g '
WEIGHTS = {"w_in": (2, 12, 5), "w_again": (2, 12, 3), "window": (8,), "gamma": (8,), "kernel": (2, 3, 3, 3)}
WEIGHTS |= {"joined": (8, 24), "bias": (24,)}
MODELS = {
    "attention": "(float[b, 4, n, 3] q, float[b, 2, m, 3] k, float[n, m] mask) => (float[] y) "
    "{ y = Attention (q, k, k, mask) }",
    "causal attention": "(float[b, n, 8] q) => (float[] y) "
    "{ y = Attention <is_causal = 1, q_num_heads = 2, kv_num_heads = 2> (q, q, q) }",
    "lstm": "(float[n, b, 5] x) => (float[] y, float[] h) "
    '{ y, h = LSTM <hidden_size = 3, direction = "bidirectional"> (x, w_in, w_again) }',
    "stft": "(float[b, long, 1] x) => (float[] y) <int64 step = {3}> { y = STFT (x, step, window) }",
    "grid sample": "(float[b, 2, n, m] x, float[b, m, 3, 2] grid) => (float[] y, float[] z) "
    '{ y = GridSample (x, grid)  z = GridSample <padding_mode = "reflection"> (x, grid) }',
    "affine grid": "(float[b, 2, n, m] x, float[b, 2, 3] theta) => (float[] y) "
    "{ size = Shape (x)  grid = AffineGrid (theta, size)  y = GridSample (x, grid) }",
    "einsum": '(float[b, n, m] x, float[m, n] z) => (float[] y) { y = Einsum <equation = "bij,ji->bi"> (x, z) }',
    "group normalization": "(float[b, 8, n, m] x) => (float[] y) "
    "{ y = GroupNormalization <num_groups = 2> (x, gamma, gamma) }",
    "transposed": "(float[b, 2, n, m] x) => (float[] y) { y = ConvTranspose <strides = [2, 2]> (x, kernel) }",
    "integer product": "(int8[n, m] x, int8[m, b] z) => (int32[] y) <int8 zero = {5}> "
    "{ y = MatMulInteger (x, z, zero, zero) }",
    "skip normalization": "(float[b, n, 8] x, float[b, n, 8] skip) => (float[] y) "
    "{ y = com.microsoft.SkipLayerNormalization (x, skip, gamma, gamma) }",
    "fused attention": "(float[b, n, 8] x) => (float[] y) "
    "{ y = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x, joined, bias) }",
    "several heads": "(float[b, n, 8] q, float[b, m, 8] k) => (float[] y) "
    "{ y = com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, k) }",
    "scan": """(float[b] start, float[n, b] x) => (float[] last, float[] y) {
        last, y = Scan <num_scan_inputs = 1, scan_input_directions = [1], body = body (float[b] s, float[b] row)
            => (float[b] t, float[b] u) { t = Add (s, row)  u = Tanh (t) }> (start, x)
    }""",
}
RANGES = {"b": (1, 3), "n": (1, 9), "m": (1, 6), "long": (8, 30)}
GROWING = """(float[n, 2] start, float[1, 2] row, float limit) => (float[?, 2] grown) <bool yes = {1}> {
    grown = Loop ("", yes, start) <body = body (int64 i, bool go, float[?, 2] rows) => (bool more, float[?, 2] longer) {
        longer = Concat <axis = 0> (rows, row)
        total = ReduceSum <keepdims = 0> (longer)
        more = Less (total, limit)
    }>
}"""


def parse(text):
    model, generator = onnx.parser.parse_model(HEAD + text), np.random.default_rng(0)
    read = {name for node in model.graph.node for name in node.input}
    for name in sorted(read & WEIGHTS.keys()):
        model.graph.initializer.append(
            numpy_helper.from_array(generator.standard_normal(WEIGHTS[name], np.float32), name)
        )
    return model


def reference(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


@pytest.mark.parametrize("name", MODELS)
def test_an_operator_agrees_at_both_ends_and_between(name):
    source, generator = parse(MODELS[name]), np.random.default_rng(0)
    types = {x.name: x.type.tensor_type for x in source.graph.input}
    ranges = {x.dim_param: RANGES[x.dim_param] for t in types.values() for x in t.shape.dim if x.dim_param}
    model = build(source, "generic", dims=ranges)
    for pick in (min, max, lambda ends: sum(ends) // 2):
        feed = {}
        for key, declared in types.items():
            shape = [x.dim_value or pick(ranges[x.dim_param]) for x in declared.shape.dim]
            values = generator.standard_normal(shape, np.float32)
            feed[key] = values if declared.elem_type == onnx.TensorProto.FLOAT else (30 * values).astype(np.int8)
        for found, wanted in zip(model.evaluate(feed).values(), reference(source, feed), strict=True):
            assert_close(found, wanted)


def test_a_loop_grows_a_result_until_its_condition_or_its_bound_stops_it():
    source = parse(GROWING)
    with pytest.raises(tw.TilewrightError, match=r"--dim grown=0\.\.N"):
        build(source, dims={"n": (1, 4)})
    model = build(source, dims={"n": (1, 4), "grown": (0, 12)})
    for rows, limit in ((1, 0), (4, 11), (2, 24)):
        feed = {"start": np.ones((rows, 2), "f"), "row": np.float32([[0.5, 1.5]]), "limit": np.array(limit, "f")}
        assert_close(run_guarded(model, feed)["grown"], reference(source, feed)[0])
    for run in (model.run, model.evaluate):
        with pytest.raises(tw.TilewrightError, match="outgrows its bound of 12"):
            run({**feed, "limit": np.array(25, "f")})


def test_an_extent_that_is_1_in_a_run_is_broadcast():
    source = parse("""(float[n, 2, k] x, float[m, 2, 3] z, float[m, 3, 2] w, float[n, 1, 3] v) => (
        float[] sum, float[] product, float[] expanded, float[] kept
    ) {
        sum = Add (x, z)  product = MatMul (v, w)
        large = Shape (z)  expanded = Expand (x, large)
        small = Shape (x)  kept = Expand (z, small)
    }""")
    model, generator = build(source, "generic", dims={"n": (1, 5), "m": (2, 4), "k": (0, 3)}), np.random.default_rng(0)

    def feed(n, m, k):
        shapes = {"x": (n, 2, k), "z": (m, 2, 3), "w": (m, 3, 2), "v": (n, 1, 3)}
        return {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    for given in (feed(1, 4, 1), feed(1, 2, 3), feed(3, 3, 1), feed(4, 4, 3)):
        for results in (run_guarded(model, given), model.evaluate(given)):
            for found, wanted in zip(results.values(), reference(source, given), strict=True):
                assert_close(found, wanted)
    for given in (feed(2, 3, 3), feed(5, 4, 3), feed(1, 2, 2), feed(1, 2, 0)):
        with pytest.raises(tw.TilewrightError, match="do not broadcast"):
            model.run(given)


def test_a_dimension_may_be_a_numpy_integer():
    graph = import_model(
        parse("(float[b, n] x) => (float[] y) { y = Relu (x) }"), dims={"b": np.int64(2), "n": np.int32(3)}
    )
    assert graph.inputs[0].shape == (2, 3)


def test_an_operator_that_needs_a_fixed_extent_is_refused_by_name():
    with pytest.raises(tw.TilewrightError, match="DFT needs a fixed extent, and it depends on n"):
        build(parse("(float[1, n, 1] x) => (float[] y) { y = DFT (x) }"), dims={"n": (2, 9)})


def test_inputs_that_disagree_or_leave_the_range_are_refused():
    model = build(parse("(float[n] x, float[n] z) => (float[] y) { y = Add (x, z) }"), dims={"n": (2, 9)})
    for sizes, message in (((3, 4), r"'n' \(2 to 9\), but input 'x' has 3"), ((10, 10), "its range of 2 to 9")):
        with pytest.raises(tw.TilewrightError, match=message):
            model.run({name: np.zeros(size, "f") for name, size in zip("xz", sizes, strict=True)})
