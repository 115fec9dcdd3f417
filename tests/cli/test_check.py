import json
from pathlib import Path

import onnx
import pytest

from tests.frontend.onnx.models import floats, parse

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"


@pytest.fixture
def saved(tmp_path):
    def save(text, **weights):
        onnx.save(parse(text, **weights), tmp_path / "net.onnx")
        return tmp_path / "net.onnx"

    return save


def test_a_good_model(cli, saved):
    path = saved("(float[N,3] x) => (float[] y) { y = MatMul (x, w) }", w=floats(3, 4))
    status, out, err = cli("check", path)
    assert status == 0 and "output 'y': float32 1x4" in out and "No problems" in out and "--dim N=N" in err
    assert json.loads(cli("check", path, "--dim", "N=5", "--json")[1])["macs"] == 60


def test_compile_refuses_with_the_same_list(cli, saved, tmp_path):
    path = saved("(float[2,3] x, float[1,T] z) => (float[] a, float[] b) { a = MatMul (x, x)  b = my.Odd (z) }")
    status, out, _ = cli("check", path, "--json")
    problems = json.loads(out)["problems"]
    assert status == 1 and [problem["where"] for problem in problems] == [
        "input 'z'",
        "node 'a' (MatMul)",
        "node 'b' (Odd)",
    ]
    listed, refused = cli("check", path), cli("compile", path, "-o", tmp_path / "out")
    assert (listed[0], refused[0]) == (1, 2) and "3 problems" in listed[1] and not (tmp_path / "out").exists()
    for problem in problems:
        assert problem["remedy"] and problem["docs"]
        assert all(problem[key] in listed[1] and problem[key] in refused[2] for key in ("where", "what", "remedy"))
        assert problem["docs"].partition("#")[2] in listed[1]


def test_faults_in_quantization(cli, saved):
    path = saved(
        """(float[2,3] x) => (uint8[] a, uint8[] b) {
            zero = Constant <value = float {0}> ()
            a = QuantizeLinear (x, zero)
            b = QuantizeLinear (x, scales)
        }""",
        scales=floats(5),
    )
    status, out, _ = cli("check", path)
    assert status == 1 and "the scale is zero" in out and "one entry for each" in out


def test_a_ram_budget(cli, saved):
    path = saved("(float[64,64] x) => (float[] y) { a = MatMul (x, x)  y = MatMul (a, a) }")
    assert cli("check", path, "--max-ram", "1MiB")[0] == 0
    status, out, _ = cli("check", path, "--max-ram", "1KiB")
    assert status == 1 and "RAM" in out


def test_bad_input_and_usage_have_the_status_2(cli, saved, tmp_path):
    path = saved("(float[2] x) => (float[] y) { y = Relu (x) }")
    for arguments in (
        [tmp_path / "absent.onnx"],
        [path, "--shape", "z=2"],
        [path, "--shape", "x"],
        [path, "--target", "no"],
        [path, "--quantize", "int3"],
        [path, "--max-ram", "much"],
        [path, "--tune", "1"],
    ):
        status, out, err = cli("check", *arguments)
        assert (status, out) == (2, "") and err.startswith("error: ")


def test_the_nodes_that_would_stay_in_floating_point_are_named(cli, saved):
    path = saved("(float[N,3,3] x) => (float[] y) { a = MatMul (x, w)  [volume] y = Det (a) }", w=floats(3, 3))
    status, out, err = cli("check", path, "--quantize", "int8")
    assert status == 0 and "node 'volume': the operation has no integer form" in out and err.count("--dim N=N") == 1


QUANTIZED = """(float[2,3] x) => (float[] y) {
    scale = Constant <value = float {0.1}> ()  q = QuantizeLinear (x, scale)  y = DequantizeLinear (q, scale)
}"""
RECURRENT = "(float[2,3] x, float[2,3] h) => (float[] y, float[] next) { next = Add (x, h)  y = Relu (next) }"


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (QUANTIZED, ["--quantize", "int8"], "already quantized"),
        (RECURRENT, ["--state", "h=absent"], "'absent'"),
        (RECURRENT, ["--last-row", "absent"], "'absent'"),
    ],
)
def test_an_option_that_compile_refuses_is_a_problem(text, options, cause, cli, saved, tmp_path):
    path = saved(text)
    listed, refused = cli("check", path, *options), cli("compile", path, *options, "-o", tmp_path / "out")
    assert (listed[0], refused[0]) == (1, 2) and cause in listed[1] and listed[1].splitlines()[0] in refused[2]


def test_random_samples_leave_out_the_state_and_are_announced(cli, saved):
    status, out, err = cli("check", saved(RECURRENT), "--state", "h=next", "--quantize", "int8")
    assert status == 0 and "'h'" not in out and "--calibration" in err


def test_a_workload_file(cli, tmp_path):
    path = tmp_path / "product.yaml"
    path.write_text("version: 1\nworkload:\n  dimensions: {m: 4, k: 3}\n  statements:\n    - Y[m] += A[m, k] * X[k]\n")
    status, out, _ = cli("check", path, "--dim", "m=6")
    assert status == 0 and "input 'A': float32 6x3" in out and "No problems" in out
    path.write_text(path.read_text().replace("X[k]", "X[j]"))
    (status, out, _), refused = cli("check", path), cli("compile", path, "-o", tmp_path / "out")
    assert status == 1 and out.splitlines()[0] in refused[2]
    assert cli("check", tmp_path / "absent.yaml")[0] == 2


def test_the_example_in_the_manual(cli, saved, monkeypatch):
    monkeypatch.chdir(saved("(float[1,samples] audio) => (float[] y) { y = my.Denoise (audio) }").parent)
    assert f"$ tilewright check net.onnx\n{cli('check', 'net.onnx')[1]}```" in MANUAL.read_text()
