"""From a model to a saved mapping, and from that to its cost and to running code."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests.frontend.onnx.models import parse

EXAMPLES = Path(__file__).parents[2] / "examples/mappings"

NESTS = """\
import math

def chain(A, B, D, E):
    for m in range(A.shape[0]):
        for l in range(B.shape[1]):
            total = 0.0
            for k in range(A.shape[1]):
                total += A[m, k] * B[k, l]
            for n in range(D.shape[1]):
                E[m, n] += math.tanh(total) * D[l, n]

def triangle(A):
    for i in range(8):
        for j in range(i):
            A[i, j] = 0.0

def sweeps(A, B):
    for t in range(4):
        for i in range(8):
            B[i] = A[i] + t
        for i in range(8):
            A[i] = B[7 - i]
"""
BRANCH = """
<ir_version: 9, opset_import: ["": 18]>
choose (float[4] x, bool c) => (float[4] y) {
    y = If(c) <then_branch = a () => (float[4] p) { p = Relu(x) }, else_branch = b () => (float[4] q) { q = Neg(x) }>
}
"""


def run(cli, *arguments):
    status, output, errors = cli(*arguments, "--json")
    assert status == 0, errors
    return json.loads(output)


def test_the_three_examples_are_costed_and_give_numpys_result(cli):
    rng = np.random.default_rng(0)
    a, b, d = (rng.normal(size=shape).astype(np.float32) / 4 for shape in ((96, 32), (32, 100), (100, 24)))
    traffic = {}
    for name in ("unfused", "fused", "pipelined"):
        report = run(cli, "simulate", EXAMPLES / f"{name}.yaml")
        assert report["computes"] == 96 * 100 * (32 + 1 + 24)
        traffic[name] = sum(report["levels"]["DRAM"]["tensors"][x]["reads"] for x in ("C", "C_1"))
        result = tw.compile(EXAMPLES / f"{name}.yaml").run({"A": a, "B": b, "D": d})
        np.testing.assert_allclose(result["E"], np.exp(a @ b) @ d, atol=1e-4)
    assert traffic == {"unfused": 2 * 96 * 100, "fused": 0, "pipelined": 0}
    assert cli("validate", EXAMPLES / "pipelined.yaml")[0] == 0


def test_an_explanation_adds_up_and_a_page_is_written(cli, tmp_path):
    status, output, _ = cli("simulate", EXAMPLES / "fused.yaml", "--explain", "--html", tmp_path / "page.html")
    assert status == 0 and "tile @DRAM m1 in 0..2" in output
    assert "6,144 fills for product: 4 tiles of up to 1,536 make 6,144" in output
    assert "global_buffer" in (tmp_path / "page.html").read_text()


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[1, 4, 21, 19] x, int64[3] picks) => (float[1, 3] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
            b = Relu(a)
            c = Conv<pads = [1, 1, 1, 1], strides = [2, 2], group = 2>(b, w2)
            d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
            e = Sigmoid(d)
            f = Concat<axis = 1>(d, e)
            g = Flatten(f)
            h = Gemm(g, w3)
            p = Softmax(h)
            y = Gather<axis = 1>(p, picks)
        }
    """)
    rng, shapes = np.random.default_rng(0), {"w1": (6, 4, 3, 3), "b1": (6,), "w2": (4, 3, 3, 3), "w3": (200, 5)}
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=shape).astype("f") / 8, name))
    path = tmp_path_factory.mktemp("network") / "net.onnx"
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(("target", "threads"), [("eyeriss", 1), ("systolic-npu", 1), ("gpu", 1), ("host", 2)])
@pytest.mark.tools
def test_a_models_mapping_is_saved_simulated_and_compiled(target, threads, network, cli, tmp_path):
    saved, options = tmp_path / "mapping.yaml", ("--target", target, "--threads", threads)
    found = run(cli, "map", network, *options, "-o", saved, "--effort", 0.1)
    again = run(cli, "simulate", network, saved, *options)
    assert again == {key: found[key] for key in again}
    assert found["lower_bound_cycles"] <= found["cycles"]
    inputs = {"x": np.random.default_rng(1).normal(size=(1, 4, 21, 19)).astype("f"), "picks": np.array([4, 0, -2])}
    result = tw.compile(network, threads=threads, schedule=str(saved)).run(inputs)["y"]
    np.testing.assert_allclose(result, ReferenceEvaluator(str(network)).run(None, inputs)[0], atol=1e-5)


def test_a_mapping_of_a_model_with_packed_weights_fits_its_build(cli, tmp_path):
    text = """(float[4, 32] x) => (float[4, 8] y) {
        y = com.microsoft.MatMulNBits <K = 32, N = 8, bits = 4, block_size = 32> (x, packed, scales) }"""
    packed = np.random.default_rng(0).integers(0, 256, (8, 1, 16), np.uint8)
    onnx.save(parse(text, packed=packed, scales=np.ones(8, np.float32)), path := tmp_path / "net.onnx")
    run(cli, "map", path, "--target", "eyeriss", "-o", tmp_path / "saved.yaml", "--effort", 0.05)
    assert tw.compile(path, schedule=tmp_path / "saved.yaml").report["macs"] == 4 * 32 * 8


def test_a_loop_nest_is_mapped_and_compiled(cli, tmp_path):
    (tmp_path / "nests.py").write_text(NESTS)
    nest, saved = f"{tmp_path / 'nests.py'}:chain", tmp_path / "mapping.yaml"
    shapes = [f"--shape={x}" for x in ("A=37x12", "B=12x50", "D=50x9", "E=37x9")]
    assert (
        run(cli, "map", nest, *shapes, "--target", "eyeriss", "-o", saved, "--effort", 0.2)["computes"] >= 37 * 50 * 21
    )
    assert run(cli, "validate", nest, *shapes, "--schedule", saved)["passed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{nests}:triangle", "--shape=A=8x8"], "nests.py:15: this cannot be mapped: the bounds of j are not constant"),
        (["{nests}:sweeps", "--shape=A=8", "--shape=B=8"], "the loop over t carries B"),
        (["{branch}"], "(If): this cannot be mapped: what it runs depends on the data"),
        (["{fused}", "--target=gpu", "--objective=energy", "--from-scratch"], "gpu has no energy figures"),
        (["{fused}", "--objective=latancy"], "Did you mean 'latency'"),
        (["{fused}", "-o", "{fused}"], "this is one of the inputs"),
        (["{fused}", "--dim=q=3"], "no dimension named 'q'"),
        (["missing.yaml"], "missing.yaml: cannot read it"),
    ],
)
def test_what_cannot_be_mapped_is_refused(arguments, message, cli, tmp_path):
    (tmp_path / "nests.py").write_text(NESTS)
    (tmp_path / "fused.yaml").write_text((EXAMPLES / "fused.yaml").read_text())
    onnx.save(onnx.parser.parse_model(BRANCH), tmp_path / "if.onnx")
    paths = {"nests": tmp_path / "nests.py", "branch": tmp_path / "if.onnx", "fused": tmp_path / "fused.yaml"}
    status, output, errors = cli("map", *(argument.format(**paths) for argument in arguments))
    assert (status, output) == (2, "")
    assert message in errors


def test_targets_are_listed_and_printed_as_files(cli, tmp_path):
    assert {"host", "eyeriss", "gpu"} <= {line.split()[0] for line in cli("targets")[1].splitlines()}
    (tmp_path / "mine.yaml").write_text(cli("targets", "eyeriss")[1])
    mine, builtin = (
        run(cli, "simulate", EXAMPLES / "fused.yaml", "--target", x) for x in (tmp_path / "mine.yaml", "eyeriss")
    )
    assert mine == builtin and mine["arithmetic"]["units"] == 168
