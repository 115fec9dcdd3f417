import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.gpu.checks import assert_agrees, normal, onnx_model, product, traffic
from tests.harness import assert_close, source_of
from tests.random_graphs.case import model_of
from tests.random_graphs.check import mismatch
from tests.random_graphs.generator import BATCH, generate


def layers(kind, dtype):
    """A product, a convolution and attention, at sizes that no tile divides."""
    text = f"""g ({kind}[70,40] a, {kind}[1,32,9,9] x, {kind}[2,40,32] q) => ({kind}[70,36] y, {kind}[1,32,9,9] z,
                  {kind}[2,40,32] o) {{
        p = MatMul(a, w)  y = Relu(p)
        c = Conv<pads=[1,1,1,1]>(x, k)  z = Add(c, x)
        t = Transpose<perm=[0,2,1]>(q)  s = MatMul(q, t)  e = Softmax(s)  m = MatMul(e, q)  o = LayerNormalization(m, g)
    }}"""
    weights = {"w": (40, 36), "k": (32, 32, 3, 3), "g": (32,)}
    inputs = {"a": (70, 40), "x": (1, 32, 9, 9), "q": (2, 40, 32)}
    weights, inputs = ({x: normal(*shape, dtype=dtype) / 2 for x, shape in y.items()} for y in (weights, inputs))
    return onnx_model(text, **weights), inputs


@pytest.mark.parametrize(
    ("kind", "dtype", "float_mode", "tolerance", "instruction"),
    [("float", np.float32, "fast", 1e-5, ""), ("float16", np.float16, "fast", 0, "mma_f16"),
     ("float", np.float32, "fastest", 5e-3, "mma_tf32")],
)  # fmt: skip
@pytest.mark.tools
def test_tiled_layers_agree_and_move_the_predicted_bytes(kind, dtype, float_mode, tolerance, instruction):
    source, inputs = layers(kind, dtype)
    model = tw.compile(source, "cuda-sm80", float_mode=float_mode)
    assert_agrees(model, inputs, tolerance)
    assert traffic(model) == "exact"
    assert all(part in source_of(model) for part in ("copy_async", "__syncthreads", "across_threads"))
    assert instruction in model.schedule if instruction else "mma" not in model.schedule
    assert source_of(tw.compile(source, "cuda-sm80", float_mode=float_mode, schedule=model.schedule)) == source_of(
        model
    )


def test_float16_attention_multiplies_on_tensor_cores_unless_it_must_be_exact():
    text = """<ir_version: 10, opset_import: ["": 23]>
    g (float16[1,24,128] q, float16[1,40,64] k, float16[1,40,64] v, bool[24,40] m) => (float16[1,24,128] y) {
        y = Attention<q_num_heads=4, kv_num_heads=2>(q, k, v, m)
    }"""
    source, shapes = onnx.parser.parse_model(text), {"q": (1, 24, 128), "k": (1, 40, 64), "v": (1, 40, 64)}
    inputs = {x: normal(*shape, dtype=np.float16) for x, shape in shapes.items()} | {"m": normal(24, 40) > 0}
    inputs["v"], inputs["m"][3] = inputs["v"][:, ::-1].copy(), False
    model, exact = (tw.compile(source, "cuda-sm80", float_mode=x) for x in ("fast", "exact"))
    assert source_of(model).count("multiply_tiles<uint16_t") == 2 and "multiply_tiles" not in source_of(exact)
    assert_close(model.run(inputs)["y"], exact.evaluate(inputs)["y"], 2e-3)
    assert traffic(model) == "exact"


def test_a_long_sum_with_few_results_is_shared_among_blocks():
    model = tw.compile(
        onnx_model("g (float[32,2048] a) => (float[32,32] c) { c = MatMul(a, b) }", b=normal(2048, 32)), "cuda-sm90"
    )
    assert "split_sum" in model.schedule
    assert_agrees(model, {"a": normal(32, 2048)})


def test_exact_mode_gives_the_bits_of_the_processor():
    inputs = {"a": normal(40, 50), "b": normal(50, 33)}
    found, wanted = (tw.compile(product(40, 33, 50), x, float_mode="exact").run(inputs) for x in ("cuda-sm80", "host"))
    np.testing.assert_array_equal(found["c"], wanted["c"])


def test_one_build_takes_every_size_of_its_ranges():
    text = "g (float[N,40] a, float[N,T] s) => (float[N,36] y, float[N,T] p) { y = MatMul(a, w)  p = Softmax(s) }"
    model = tw.compile(onnx_model(text, w=normal(40, 36)), "cuda-sm80", dims={"N": (1, 64), "T": (1, 128)})
    for n, t in ((1, 1), (37, 90), (64, 128)):
        assert_agrees(model, {"a": normal(n, 40), "s": normal(n, t)})


def test_branches_loops_checks_and_measured_sizes_stay_on_the_device():
    text = """g (float[5,4] a, int64[3] i, bool c) => (float[3,4] y, int64[2,?] z, float[5,4] b, float[5,4] l) {
        y = Gather(a, i)  p = Greater(a, zero)  z = NonZero(p)
        b = If(c)<then_branch = t () => (float[5,4] u) { u = Sin(a) },
                  else_branch = e () => (float[5,4] v) { v = Erf(a) }>
        l = Loop(n, c, a)<body = f (int64 k, bool g, float[5,4] x) => (bool h, float[5,4] s) {
            h = Not(g)  s = Add(x, a)
        }>
    }"""
    model = tw.compile(onnx_model(text, zero=np.float32(0), n=np.int64(3)), "cuda-sm80")
    with pytest.raises(tw.TilewrightError, match="index"):
        model.run({"a": normal(5, 4), "i": np.array([0, 5, 1]), "c": np.array(True)})
    for taken in (True, False):
        assert_agrees(model, {"a": normal(5, 4), "i": np.array([0, -1, 3]), "c": np.array(taken)})
        assert traffic(model) == "bound"


def test_a_loop_without_a_bound_waits_for_its_condition():
    text = """g (float[4] x, int64 n) => (float[4] y) {
        y = Loop(n, yes, x)<body = f (int64 k, bool g, float[4] a) => (bool h, float[4] b) {
            h = Identity(g)  b = Add(a, x)
        }>
    }"""
    model = tw.compile(onnx_model(text, yes=True), "cuda-sm80", name="net")
    assert b"NET_RUN_WAITS 1" in model.project.files["net.h"]
    for n in (0, 300):
        assert_agrees(model, {"x": normal(4), "n": np.array(n)})
    assert model.report["predicted"]["global_bytes_accuracy"] == "estimate"


def test_traffic_is_exact_where_data_choose_only_values():
    text = """g (float[9,4] a, float[9,4] b, bool[9,4] c, int64[3] i) => (float[9,4] w, float[9,4] p, float[3,4] y) {
        d = Greater(a, b)  e = And(c, d)  w = Where(e, a, slope)  p = PRelu(b, slope)  y = Gather(a, i)
    }"""
    model = tw.compile(onnx_model(text, slope=normal(4)), "cuda-sm80")
    for sign in (1, -1):
        a = sign * normal(9, 4)
        assert_agrees(model, {"a": a, "b": -a, "c": a < 1, "i": sign * np.array([0, 1, 3])})
        assert traffic(model) == "exact"


@pytest.mark.tools
@pytest.mark.parametrize("first", range(0, 3 * BATCH, BATCH))
def test_random_graphs_agree(first):
    cases = [generate(seed) for seed in range(first, first + BATCH)]
    model = tw.compile(model_of(*cases), "cuda-sm80")
    results = model.run({x: y for case in cases for x, y in case.feeds().items()})
    assert [mismatch(case, results) for case in cases] == [None] * BATCH
    assert traffic(model) != "estimate"
