"""Every option is used or refused."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import tilewright as tw
import tilewright.backend

NEST = "def scale(A, B):\n    for i in range(A.shape[0]):\n        B[i] = 2 * A[i]\n"
WORKLOAD = """
version: 1
workload:
  dimensions: {m: 8, n: 8, k: 8}
  statements: ["T[m, n] += A[m, k] * B[k, n]", "E[m, n] = exp(T[m, n])"]
"""
TARGET = """
version: 1
name: small
memories:
  - {name: DRAM, bandwidth: 1}
  - {name: buffer, size: 4 KiB, fanout: {x: 4}, keeps: [%s]}
"""
SHAPES = "--shape A=4 --shape B=4"


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = '<ir_version: 8, opset_import: ["": 17]> m (float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }'
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.random((16, 16), np.float32), "w"))
    onnx.save(model, "m.onnx")
    samples = random.random((64, 16), np.float32)
    samples[0, 0] = 40
    np.save("x.npy", samples)
    np.savez("ab.npz", A=np.ones(4), B=np.ones(4))
    Path("nest.py").write_text(NEST)
    Path("work.yaml").write_text(WORKLOAD)
    Path("small.yaml").write_text(TARGET % "inputs, B, Outputs")


@pytest.fixture
def printed(cli):
    def run(command):
        status, output, errors = cli(*command.split(), "--json")
        assert status == 0, errors
        return json.loads(output)

    return run


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile m.onnx -o out --dtype x=float64", "--dtype does not apply to an ONNX model"),
        ("quantize m.onnx -o q.onnx --calibration x.npy --dtype x=int8", "--dtype"),
        ("compile m.onnx -o out --cxx g++", "nothing is built"),
        ("map m.onnx --dtype x=int8", "--dtype"),
        ("compile m.onnx -o out --calibration x.npy", "not used without --quantize"),
        ("map m.onnx --calibration x.npy", "not used without --quantize"),
        ("bench m.onnx --min-snr 30", "not used without --quantize"),
        ("compile m.onnx -o out --float-mode quick", "'exact', 'fused', 'fast'"),
        ("compile m.onnx -o out --tune 1 --schedule none", "only the automatic schedule"),
        (f"compile nest.py -o out {SHAPES} --dim n=4", "--dim"),
        (f"dependences nest.py {SHAPES} --custom-ops nest.py", "--custom-ops"),
        (f"compile nest.py -o out {SHAPES} --calibration-method min-max", "does not apply to a loop nest"),
        ("run nest.py --input ab.npz --dtype A=float32", "are float64, not float32"),
        ("compile work.yaml -o out --shape A=4x4", "does not apply to a workload file"),
        ("compile work.yaml -o out --const Z=1", "no input 'Z'"),
        ("compile work.yaml -o out --tuning record.json", "--tuning"),
        ("map work.yaml --target small.yaml --threads 4", "not a processor"),
        ("explore work.yaml --jobs 2 --scheduler cluster.json", "--jobs or --scheduler"),
        ("quantize m.onnx -o q.onnx --calibration x.npy --calibration=ab.npz", "--calibration: is given twice"),
        ("compile m.onnx -o out --mapping a.yaml --schedule none", "--schedule: is given twice"),
        ("compile m.onnx -o out --schedule BLOCKS", "no scratchpad"),
        ("targets eyeriss --schema target", "one of the two"),
    ],
)
def test_an_option_without_effect_is_refused(cli, command, message):
    status, _, errors = cli(*command.split())
    assert status == 2 and message in errors


def test_arguments_in_python():
    for source, arguments, message in [
        ("m.onnx", {"inputs": {"x": np.ones((2, 16))}, "shapes": {"x": (3, 16)}}, "pinned to 3x16"),
        ("m.onnx", {"shapes": {"x": 3}}, "not a shape"),
        ("m.onnx", {"precisions": {"*": "fx16"}}, "precisions= in Python"),
        ("m.onnx", {"float_mode": ""}, "float mode cannot be"),
        ("nest.py", {"dims": {"n": 4}}, "dims= in Python"),
        ("work.yaml", {"inputs": {"A": np.ones((4, 4), np.float32)}}, "has the shape 4x4"),
    ]:
        with pytest.raises(tw.TilewrightError, match=message):
            tw.compile(source, **arguments)
    nest = tw.compile("nest.py", shapes={"A": (3,), "B": (3,)}, schedule="NONE")
    assert nest.evaluate({"A": np.ones(3, np.float32), "B": np.ones(3, np.float32)})["B"].tolist() == [2, 2, 2]
    with pytest.raises(tw.TilewrightError, match="Did you mean 'threads'"):
        tilewright.backend.prepare(onnx.load("m.onnx"), thread=2)


@pytest.mark.parametrize("names", ["inputs, weigths, outputs", "input, weight, output", "inputs, b"])
def test_a_kept_name_that_matches_nothing_is_refused(cli, names):
    Path("small.yaml").write_text(TARGET % names)
    word = names.split(", ")[1]
    for command in (["map", "--target"], ["map"], ["explore", "--target"]):
        status, _, errors = cli(command[0], "work.yaml", *command[1:], "small.yaml")
        assert status == 2 and "small.yaml" in errors and f"keeps {word!r}" in errors


@pytest.mark.parametrize(("count", "extent", "limit"), [(25, 2, "24 dimensions"), (3, 2**30, "2**62 iterations")])
def test_a_workload_over_a_limit_is_named(cli, count, extent, limit):
    names = [f"d{number}" for number in range(count)]
    extents = ", ".join(f"{name}: {extent}" for name in names)
    line = f"Total[d0] += A[{' + '.join(names)}]"
    Path("work.yaml").write_text(f"version: 1\nworkload: {{dimensions: {{{extents}}}, statements: ['{line}']}}")
    assert f"Total is over the limit of {limit}" in cli("map", "work.yaml")[2]


def test_the_options_of_compile(printed):
    def code(command):
        printed(f"compile {command} -o out --name net")
        return "".join(Path("out", name).read_text() for name in ("net.h", "net.cpp", "CMakeLists.txt"))

    assert code("m.onnx --float-mode FAST --emit CPP") == code("m.onnx") != code("m.onnx --float-mode exact")
    assert "double" in code(f"nest.py {SHAPES} --dtype A=float64") and "double" not in code(f"nest.py {SHAPES}")
    printed("compile m.onnx -o out --dump-ir passes")
    assert any("Contract" in path.read_text() for path in Path("passes").glob("00-*.txt"))
    np.save("x.npy", np.concatenate([np.load("x.npy"), np.full((40_000, 16), 0.5, np.float32)]))
    quantized = "m.onnx --dim N=4096 --quantize INT8 --calibration x.npy --calibration-method"
    assert code(f"{quantized} min-max") != code(f"{quantized} percentile")


def test_the_options_of_tuning(cli):
    assert cli("compile", "m.onnx", "-o", "out", "--dim", "N=8", "--tune", 0.01, "--tuning", "record.json")[0] == 0
    assert json.loads(Path("record.json").read_text())["layers"] and not Path("m.tuning.json").exists()
    assert "1 of 1 layers are as tuned" in cli("compile", "m.onnx", "-o", "out", "--dim=N=8", "--tuning=record.json")[2]


def test_the_options_of_a_search(cli, printed):
    search = "work.yaml --target small.yaml --effort 0.05"
    fused, apart = printed(f"map {search} -o found.yaml"), printed(f"map {search} --no-fusion")
    assert [x["levels"]["DRAM"]["tensors"]["T"]["reads"] for x in (fused, apart)] == [0, 64]
    for counting in ("exact", "TIMELOOP"):
        assert printed(f"simulate found.yaml --target small.yaml --counting {counting}")["counting"] == counting.lower()
    assert "changes nothing" in cli("map", "found.yaml", "--target", "small.yaml", "--objective", "energy")[2]
    assert "without its levels" in cli("compile", "work.yaml", "--mapping", "found.yaml", "-o", "out")[2]
    (point,) = printed(f"explore {search} --jobs 1")["points"]
    assert point["cycles"] == fused["cycles"]
