"""`--input` and `--calibration` take the same files, and `run` writes what it is asked to."""

import json

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import tilewright as tw
import tilewright.backend
from tilewright.api.batches import run_all
from tilewright.api.samples import read_runs
from tilewright.core.dtypes import DType
from tilewright.graph.nodes import TensorType, Value
from tilewright.quantize.samples import read_samples
from tilewright.samples.columns import Declared

X = np.arange(36, dtype=np.float32).reshape(12, 3) / 7
DOUBLE = "(float[1,3] x) => (float[1,3] y) { y = Add(x, x) }"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, path="m.onnx", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> m {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
    onnx.save(model, path)
    return path


def save_tensor(path, array, name=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(onnx.numpy_helper.from_array(array, name).SerializeToString())


def test_both_readers_take_every_form(tmp_path):
    (tmp_path / "each").mkdir()
    for number, row in enumerate(X):
        np.save(f"each/{number}.npy", row)
        save_tensor(tmp_path / f"sets/test_data_set_{number}/input_0.pb", row[None])
        save_tensor(tmp_path / f"sets/test_data_set_{number}/output_0.pb", -row[None])
    np.savez("any.npz", whatever=X)
    np.savez("labelled.npz", x=X[:, None], labels=np.array(["cat"] * 12))
    np.save("bare.npy", X[0])
    save_tensor(tmp_path / "all.pb", X, "other")
    for path in ("each", "sets", "any.npz", "labelled.npz", "all.pb", "bare.npy"):
        wanted = X[:1, None] if path == "bare.npy" else X[:, None]
        runs = read_runs([path], Declared({"x": (1, 3)}))
        calibration = read_samples(path, [Value("x", TensorType(DType.F32, (1, 3)))])
        np.testing.assert_array_equal([sample["x"] for sample in runs.samples], wanted, path, strict=True)
        np.testing.assert_array_equal([x for (x,) in calibration], wanted, path, strict=True)


def test_calibration_uses_the_samples_that_do_not_fill_a_batch():
    np.savez_compressed("x.npz", x=X)
    for source in ("x.npz", X):
        batches = [x for (x,) in read_samples(source, [Value("x", TensorType(DType.F32, (5, 3)))])]
        np.testing.assert_array_equal(batches, [X[:5], X[5:10], X[7:]])


def test_files_go_to_their_inputs():
    for name, array in {"a": X[0], "b": X[1], "first": X[2], "second": X[3]}.items():
        np.save(f"{name}.npy", array)
    np.savez("numbered.npz", X[0], X[1])

    def read(*files):
        runs = read_runs(files, Declared({"a": (3,), "b": (3,), "bias": (3,)}, ["bias"]))
        return [[sample["a"][0], sample["b"][0]] for sample in runs.samples]

    a, b, first, second = X[:4, 0]
    assert read("b.npy", "a.npy") == read("numbered.npz") == [[a, b]]
    assert read("b=first.npy", "second.npy") == [[second, first]]
    assert read("a.npy", "b.npy", "first.npy", "second.npy") == [[a, b], [first, second]]
    np.savez("typo.npz", a=X[0], b=X[1], bais=X[2])
    for files, message in {
        ("a.npy", "b.npy", "first.npy"): "2 of 'a', 1 of 'b'",
        ("c=a.npy",): "no input 'c'",
        ("a.npy",): "no samples of the input 'b'",
        ("typo.npz",): "Did you mean 'bias'",
    }.items():
        with pytest.raises(tw.TilewrightError, match=message):
            read(*files)


def test_repeated_inputs_are_all_run_and_each_format_is_written(cli):
    np.save("a.npy", X[:1])
    np.save("b.npy", X[1:2])
    readers = {
        "out.npz": lambda path: np.load(path)["y"],
        "out.NPY": np.load,
        "out.csv": lambda path: np.loadtxt(path, np.float32, delimiter=",")[:, None],
        "out.pb": lambda path: onnx.numpy_helper.to_array(onnx.load_tensor(path)),
    }
    for path, read in readers.items():
        assert cli("run", saved(DOUBLE), "--input", "a.npy", "--input", "b.npy", "-o", path)[0] == 0
        np.testing.assert_array_equal(read(path), 2 * X[:2, None], strict=True)
    assert "cannot be saved as .mat" in cli("run", "m.onnx", "--input", "a.npy", "-o", "out.mat")[2]
    two = saved("(float[1,3] x) => (float[1,3] y, float[1,3] z) { y = Neg(x) z = Abs(x) }")
    assert "has 2 outputs" in cli("run", two, "--input", "a.npy", "-o", "two.npy")[2]


def test_channels_last_is_named(cli):
    model = saved("(float[N,3,8,6] x) => (float[N,3,8,6] y) { y = Conv(x, k) }", k=np.ones((3, 3, 1, 1)))
    np.save("image.npy", image := np.zeros((1, 8, 6, 3), np.float32))
    for arguments in (("run", "--input"), ("quantize", "-o", "q.onnx", "--calibration")):
        status, _, errors = cli(arguments[0], model, *arguments[1:], "image.npy")
        assert status == 2 and "in NHWC" in errors and "transpose(0, 3, 1, 2)" in errors and "export" not in errors
    with pytest.raises(tw.TilewrightError, match="in NHWC"):
        tw.compile(model).run({"x": image})


RANDOM = np.random.default_rng(0)
WEIGHTS = {"w": RANDOM.random((3, 3)), "table": RANDOM.random((4, 3)), "ones": np.ones((4, 3))}
WEIGHTS |= {"W": RANDOM.random((1, 8, 3)), "R": RANDOM.random((1, 8, 2)), "k": RANDOM.random((2, 1, 2))}
ZERO, ONE = "a = Constant<value_ints=[0]>()", "a = Constant<value_ints=[1]>()"


def run_in_parts(size, body, rank):
    """Returns our result from a model of `size` rows, and ONNX Runtime's from one that takes all of them."""
    shape = ",".join(f"d{axis}" for axis in range(rank))
    used = {name: x for name, x in WEIGHTS.items() if f" {name}," in body or f" {name})" in body}
    whole = saved(f"(float[N,3] x) => (float[{shape}] y) {{ {body} }}", "whole.onnx", **used)
    model = tw.compile(saved(f"(float[{size},3] x) => (float[{shape}] y) {{ {body} }}", **used), schedule="none")
    model.run = model.evaluate
    np.save("x.npy", X)
    ours = run_all(model, "m.onnx", read_runs(["x.npy"], Declared({"x": (size, 3)})), {})["y"]
    return ours, lambda: onnxruntime.InferenceSession(whole).run(None, {"x": X})[0]


@pytest.mark.parametrize(
    ("size", "body", "rank"),
    [
        (4, "p = MatMul(x, w) y = Softmax<axis=1>(p)", 2),
        (1, "p = MatMul(x, w) y = Softmax<axis=1>(p)", 2),
        (4, "y = Transpose(x)", 2),
        (4, "s = Constant<value_ints=[-1]>() y = Reshape(x, s)", 1),
        (4, f"{ONE} u = Unsqueeze(x, a) c = Conv(u, k) y = Concat<axis=2>(c, c)", 3),
        (4, f"{ZERO} u = Unsqueeze(x, a) r = Concat<axis=0>(u, u, u) s, y = LSTM<hidden_size=2>(r, W, R)", 3),
    ],
)
def test_a_batch_is_cut(size, body, rank):
    ours, reference = run_in_parts(size, body, rank)
    np.testing.assert_allclose(ours, reference(), rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("size", "body", "rank"),
    [
        (4, f"{ZERO} y = ReduceSum(x, a)", 2),
        (1, f"{ZERO} y = ReduceSum(x, a)", 2),
        (4, "y = Softmax<axis=0>(x)", 2),
        (4, "a = Constant<value_int=0>() y = CumSum(x, a)", 2),
        (4, "y = Add(x, table)", 2),
        (4, "t = Transpose(x) y = MatMul(x, t)", 2),
        (4, "y = Concat<axis=0>(x, x)", 2),
        (4, f"{ONE} u = Unsqueeze(x, a) y = LSTM<hidden_size=2>(u, W, R)", 4),
        (1, f"{ONE} u = Unsqueeze(x, a) y = LSTM<hidden_size=2>(u, W, R)", 4),
    ],
)
def test_time_steps_are_not_cut(size, body, rank):
    with pytest.raises(tw.TilewrightError, match="not a batch"):
        run_in_parts(size, body, rank)


def test_a_constant_that_is_alike_for_every_entry_leaves_a_batch():
    np.testing.assert_array_equal(run_in_parts(4, "y = Add(x, ones)", 2)[0], X + 1)


def test_a_value_replaces_a_default(cli):
    model = saved("(float[3] x, float[3] bias) => (float[3] y) { y = Add(x, bias) }", bias=[1, 1, 1])
    np.savez("both.npz", x=X[0], bias=X[1])
    printed = json.loads(cli("run", model, "--input", "both.npz", "--json")[1])
    np.testing.assert_array_equal(np.float32(printed["outputs"]["y"]["values"]), X[0] + X[1])
    for compiled in (tw.compile(model), tw.compile(model, inputs={"bias": X[1]})):
        np.testing.assert_array_equal(compiled.run({"x": X[0], "bias": X[2]})["y"], X[0] + X[2])
        np.testing.assert_array_equal(compiled.evaluate({"x": X[0]})["y"], X[0] + 1)
    prepared = tilewright.backend.prepare(onnx.load(model))
    np.testing.assert_array_equal(prepared.run({"x": X[0], "bias": X[2]})[0], X[0] + X[2])


def test_a_value_replaces_a_default_that_decides_a_shape():
    model = tw.compile(saved("(float[12,3] x, int64[2] s = {6, 6}) => (float[A,B] y) { y = Reshape(x, s) }"))
    for shape in ((4, 9), (9, 4), (4, 9)):
        assert model.evaluate({"x": X, "s": np.array(shape)})["y"].shape == shape
    assert model.evaluate({"x": X})["y"].shape == (6, 6)


def test_no_output_overwrites_a_file_that_is_read(cli, tmp_path):
    model = onnx.load(saved("(float[1,3] x) => (float[1,3] y) { y = MatMul(x, w) }", w=WEIGHTS["w"]))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.onnx.data", size_threshold=0)
    (tmp_path / "samples").mkdir()
    np.save("samples/0.npy", X[0])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for arguments in (
        ("run", "--input", "samples", "-o", "m.onnx.data"),
        ("run", "--input", "samples", "-o", "samples/0.npy"),
        ("run", "--input", "x=samples/0.npy", "-o", "samples/0.npy"),
        ("bench", "--html", "m.onnx.data"),
        ("quantize", "--calibration", "samples", "-o", "m.onnx.data"),
        ("quantize", "--calibration", "samples", "-o", "q.onnx", "--report", "samples/0.npy"),
        ("map", "-o", "m.onnx.data"),
        ("map", "--samples", "samples", "-o", "samples/0.npy"),
        ("simulate", "--html", "m.onnx.data"),
    ):
        status, _, errors = cli(arguments[0], "m.onnx", *arguments[1:])
        assert status == 2 and "one of the inputs" in errors, arguments
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
