"""A .tflite file in the commands and in `tw.compile`: its ports, its options, custom operators and errors."""

import json

import numpy as np
import pytest
from flatbuffers import flexbuffers

import tilewright as tw
from tests.frontend.tflite.cases import add_case
from tests.frontend.tflite.models import Graph, run_litert
from tests.harness import source_of
from tilewright.frontend.tflite import reader
from tilewright.frontend.tflite.importer import import_tflite
from tilewright.graph.evaluator import evaluate


def classifier(dtype="int8"):
    """A convolution, a pool and a dense layer, whose batch is open."""
    g = Graph()
    is_float = dtype == "float32"

    def weights(*shape):
        values = g.values(shape, dtype, -0.3, 0.3) if is_float else g.values(shape, "int8", -127)
        return g.constant(values, dtype, (None, 0) if is_float else (0.002, 0))

    x = g.input((1, 8, 8, 4), dtype, (None, 0) if is_float else (0.03125, -3))
    g.table.tensors[x.number].shapeSignature = [-1, 8, 8, 4]
    bias = g.constant(np.zeros(8), "float32" if is_float else "int32", (x.scale and x.scale * 0.002, 0))
    y = g.add("CONV_2D", [x, weights(8, 3, 3, 4), bias], g.result((1, 8, 8, 8), dtype), "Conv2D", strideH=1, strideW=1)
    window = {"strideH": 4, "strideW": 4, "filterHeight": 4, "filterWidth": 4}
    y = g.add("MAX_POOL_2D", [y], g.like(y, (1, 2, 2, 8)), "Pool2D", **window)
    result = g.tensor((1, 5), dtype, (None, 0) if is_float else (0.1, 12))
    return g.output(g.add("FULLY_CONNECTED", [y, weights(5, 32), None], result, "FullyConnected"))


def refusal(path, **options):
    with pytest.raises(tw.TilewrightError) as raised:
        tw.compile(path, **options)
    return str(raised.value)


def test_the_commands_take_the_file(cli, tmp_path):
    g = classifier()
    path, samples = g.save(tmp_path / "net.tflite"), [g.sample() for _ in range(3)]
    assert "input 't_0': int8 1x8x8x4" in cli("check", path)[1]
    assert cli("compile", path, "-o", tmp_path / "out")[0] == 0
    header = (tmp_path / "out" / "net.h").read_text()
    for line in ("INPUT_0_SCALE 0.03125f", "INPUT_0_ZERO_POINT (-3)", "OUTPUT_0_SCALE 0.1f", "OUTPUT_0_ZERO_POINT 12"):
        assert f"#define NET_{line}" in header
    np.savez(tmp_path / "in.npz", t_0=np.concatenate([x["t_0"] for x in samples]))
    assert cli("run", path, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz")[0] == 0
    expected = np.concatenate([x for (x,) in run_litert(g.contents(), samples)])
    assert np.abs(np.load(tmp_path / "out.npz")[g.outputs[0]].astype(int) - expected).max() <= 1
    assert cli("map", path, "--target", "eyeriss", "--effort", "0.05")[0] == 0
    status, _, error = cli("quantize", path, "--calibration", tmp_path / "in.npz", "-o", tmp_path / "q.onnx")
    assert status == 2 and "compile --quantize" in error


@pytest.mark.parametrize(
    ("reference", "title", "tolerance"),
    [
        pytest.param("auto", "TFLite Micro", 0, marks=pytest.mark.x86_64),
        ("litert", "LiteRT", 0.1),
        ("numpy", "Tilewright's NumPy evaluation of the file", 0),
    ],
)
def test_validate_follows_a_session(reference, title, tolerance, cli, tmp_path):
    path = add_case(classifier(), "SVDF", "int8_int16").save(tmp_path / "net.tflite")
    status, printed, _ = cli("validate", path, "--reference", reference, "--layers", "--json")
    result = json.loads(printed)
    assert (status, result["reference"], result["tolerance"]) == (0, title, tolerance)
    assert all(x["passed"] for x in result["layers"]) and (reference == "numpy" or len(result["layers"]) >= 3)


def test_single_rounding_is_within_a_step_of_each_layer(tmp_path):
    g = Graph(seed=5)
    for name in ("CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL", "MEAN", "BATCH_MATMUL"):
        add_case(add_case(g, name, "int8"), name, "int16")
    path, sample = g.save(tmp_path / "net.tflite"), g.sample()
    single, double = (import_tflite(path, rounding=rounding) for rounding in ("single", "double"))
    for once, twice in zip(*(evaluate(x, list(sample.values())) for x in (single, double)), strict=True):
        assert np.abs(once.astype(int) - twice).max() <= 1
    path = classifier().save(tmp_path / "net.tflite")
    assert "rescale" in source_of(tw.compile(path)) and "rescale" not in source_of(tw.compile(path, rounding="single"))


def test_an_open_batch_takes_the_shape_of_an_example(tmp_path):
    g = classifier()
    path, batch = g.save(tmp_path / "net.tflite"), np.concatenate([g.sample()["t_0"] for _ in range(3)])
    rows = [x for row in batch for x in tw.compile(path).evaluate({"t_0": row[None]}).values()]
    (result,) = tw.compile(path, inputs={"t_0": batch}).evaluate({"t_0": batch}).values()
    np.testing.assert_array_equal(result, np.concatenate(rows))
    assert "channels first" in refusal(path, shapes={"t_0": (1, 4, 8, 8)})
    assert "a range of sizes does not apply" in refusal(path, shapes={"t_0": ((1, 4), 8, 8, 4)})
    assert "state already" in refusal(path, state="auto")


def test_a_float_model_can_be_quantized_with_integer_inputs_and_outputs(cli, tmp_path):
    g = classifier("float32")
    path, samples = g.save(tmp_path / "net.tflite"), [g.sample() for _ in range(20)]
    model = tw.compile(path, quantize="int8", calibration=samples, integer_io=True)
    (given,), (result,) = model.report["inputs"], model.report["outputs"]
    assert given["dtype"] == result["dtype"] == "int8" and "NET_OUTPUT_0_SCALE" in model.project.files["net.h"].decode()
    steps = np.clip(np.rint(samples[0]["t_0"] / given["scale"]) + given["zero_point"], -128, 127).astype(np.int8)
    values = (model.evaluate({"t_0": steps})[result["name"]].astype(int) - result["zero_point"]) * result["scale"]
    assert np.abs(values - run_litert(g.contents(), samples[:1])[0][0]).max() < 4 * result["scale"]
    np.savez(tmp_path / "in.npz", t_0=np.concatenate([x["t_0"] for x in samples]))
    assert cli("validate", path, "--quantize", "int8", "--calibration", tmp_path / "in.npz", "--integer-io")[0] == 0
    assert "not used without --quantize" in refusal(path, integer_io=True)


def test_float_work_between_conversions_stays_in_float(tmp_path):
    g = Graph()
    steps = g.add("QUANTIZE", [g.input([6], "float32")], g.tensor([6], "int8", (0.5, 0)))
    squares = g.add("SQUARE", [g.add("DEQUANTIZE", [steps], g.tensor([6], "float32"))], g.tensor([6], "float32"))
    steps = g.add("QUANTIZE", [squares], g.tensor([6], "uint8", (0.5, 1)))
    model = tw.compile(g.output(g.add("DEQUANTIZE", [steps], g.tensor([6], "float32"))).save(tmp_path / "net.tflite"))
    (result,) = model.run(
        {"t_0": np.float32([0.25, -0.25, 1.25, np.nextafter(np.float32(0.25), 0), -99, np.nan])}
    ).values()
    assert result.tolist() == [0.5, 0.5, 2.5, 0, 127, 0]


def test_uint8_parts_on_other_grids_are_joined_as_litert_does(tmp_path):
    g = Graph()
    parts = [g.input([200], "uint8", grid) for grid in ((0.02, 100), (0.05, 128))]
    g.output(g.add("CONCATENATION", parts, g.tensor([400], "uint8", (0.05, 128)), "Concatenation"))
    sample = g.sample()
    (result,) = evaluate(import_tflite(g.save(tmp_path / "net.tflite")), list(sample.values()))
    assert result.dtype == np.uint8 and np.abs(result.astype(int) - run_litert(g.contents(), [sample])[0][0]).max() <= 1


def test_a_variable_tensor_keeps_what_an_operator_writes_to_it(tmp_path):
    g = Graph()
    x, total = g.input([2], "int8", (1.0, 0)), g.tensor([2], "int8", (1.0, -100), variable=True)
    g.output(g.add("ADD", [x, total], total, "Add"))
    session = tw.compile(g.save(tmp_path / "net.tflite")).session()
    assert [session.run({"t_0": np.int8([1, 5])})["t_1"].tolist() for _ in range(2)] == [[-99, -95], [-98, -90]]


def test_a_custom_operator_gets_its_options_and_scales(tmp_path):
    g = Graph()
    x = g.input([4], "int8", (0.5, 3))
    moved = g.add("Shift", [x], g.like(x), custom=flexbuffers.Dumps({"by": 2.0, "taps": [1, 2]}))
    path = g.output(g.add("TILE", [moved, g.constant([2])], g.like(x, [8]))).save(tmp_path / "net.tflite")
    message = refusal(path)
    assert "custom operator 'Shift' is not supplied" in message and "operator 'TILE' is not supported" in message

    def repeat(x, times, y):
        for i in range(8):
            y[i] = x[i % 4]

    shift = tw.CustomOp(
        "Shift",
        outputs=lambda x: x,
        attributes={"by": None, "taps": None, "input_scales": None},
        arguments=lambda x, by, taps, input_scales: int(by * sum(taps) / input_scales[0]),
        source="void Shift(const int8_t* x, int8_t* y, int64_t n) { for (int i = 0; i < 4; ++i) y[i] = x[i] + n; }",
    )
    tile = tw.CustomOp("TILE", outputs=lambda x, times: ((8,), x.dtype), body=repeat)
    (result,) = tw.compile(path, custom_ops=[shift, tile]).run({"t_0": np.int8([0, 1, 2, 3])}).values()
    assert result.tolist() == [12, 13, 14, 15] * 2


def test_a_model_for_an_npu_is_named_as_one(tmp_path):
    g = Graph()
    x = g.input([4], "int8")
    message = refusal(g.output(g.add("ethos-u", [x], g.like(x), custom=b"\1\2\3")).save(tmp_path / "net.tflite"))
    assert "already compiled for an Arm Ethos-U NPU" in message and "from before that step" in message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda contents: b"", "the file is empty"),
        (lambda contents: contents[:5], "truncated or damaged"),
        (lambda contents: contents[: len(contents) // 2], "truncated or damaged"),
        (lambda contents: contents[:-40], "truncated or damaged"),
        (lambda contents: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda contents: b"\x08\x09 an ONNX model", "ends in .onnx"),
        (lambda contents: "".join(f"0x{byte:02x}, " for byte in contents).encode(), "written as a C array"),
    ],
)
def test_a_file_that_is_no_model_is_named_with_the_cause(change, words, cli, tmp_path):
    (path := tmp_path / "net.tflite").write_bytes(change(classifier().contents()))
    for command in (["check"], ["validate"], ["compile", "-o", tmp_path / "out"]):
        status, _, error = cli(*command, path)
        assert status == 2 and words in error and "net.tflite" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda g: setattr(g.file.buffers[2], "data", [1, 2]), "needs 288 bytes, but has 2"),
        (lambda g: setattr(g.table.tensors[0], "quantization", None), "'t_0' has no scale"),
        (lambda g: setattr(g.table.tensors[2], "type", 8), "element type COMPLEX64"),
        (lambda g: setattr(g.table.tensors[3], "shape", [1, 8, 8, 9]), "not 1x8x8x9 as declared"),
        (lambda g: setattr(g.table.operators[0].builtinOptions, "strideH", 0), "must be positive"),
        (lambda g: setattr(g.table.operators[1], "inputs", [99]), "refers to tensor 99"),
        (lambda g: g.table.operators.reverse(), "nothing computes it first"),
    ],
)
def test_a_malformed_model_is_refused_with_the_cause(change, words, tmp_path):
    change(g := classifier())
    assert words in refusal(g.save(tmp_path / "net.tflite"))


def test_a_layer_without_channels_is_refused(tmp_path):
    g = Graph()
    operands = [g.input((1, 6), "int8", (0.1, -128)), g.constant(np.zeros((0, 6)), "int8", (0.01, 0)), None]
    g.output(g.add("FULLY_CONNECTED", operands, g.tensor((1, 0), "int8", (0.1, -128)), "FullyConnected"))
    assert "no channels" in refusal(g.save(tmp_path / "net.tflite"))


def test_a_pool_that_declares_a_wider_result_is_refused(tmp_path):
    g, window = Graph(), {"strideH": 1, "strideW": 1, "filterHeight": 1, "filterWidth": 1}
    x, y = g.input((1, 2, 2, 1), "int8", (0.1, 0)), g.tensor((1, 2, 2, 1), "int32", (0.1, 0))
    g.output(g.add("MAX_POOL_2D", [x], y, "Pool2D", **window))
    assert "not int32 as declared" in refusal(g.save(tmp_path / "net.tflite"))


def test_subgraphs_that_call_each_other_without_end_are_refused(tmp_path, monkeypatch):
    def calling(g, number):
        flag = g.input([1], "bool")
        return g.output(
            g.add("IF", [flag, flag], g.like(flag), "If", thenSubgraphIndex=number, elseSubgraphIndex=number)
        )

    assert "calls itself" in refusal(calling(Graph(), 0).save(tmp_path / "net.tflite"))
    g = calling(Graph(), 1)
    for number in range(2, 26):
        calling(Graph(parent=g), number)
    (last := Graph(parent=g)).output(last.input([1], "bool"))
    monkeypatch.setattr("tilewright.frontend.tflite.translator.MAX_OPERATORS", 500)
    assert "over the limit of 500 operators" in refusal(g.save(tmp_path / "net.tflite"))
    monkeypatch.setattr(reader, "MAX_TABLES", 20)
    assert "over the limit of 20 subgraphs" in refusal(tmp_path / "net.tflite")


def test_floats_for_a_quantized_input_are_refused_with_the_formula(tmp_path):
    model = tw.compile(classifier().save(tmp_path / "net.tflite"))
    with pytest.raises(tw.TilewrightError, match=r"np.clip\(np.round\(x / 0.03125\) - 3, -128, 127\)"):
        model.evaluate({model.report["inputs"][0]["name"]: np.full((1, 8, 8, 4), 0.5, np.float32)})


def test_a_hybrid_layer_that_is_quantized_measures_no_range_in_each_run(tmp_path):
    g = Graph()
    x, weights = g.input((1, 32), "float32", (None, 0)), g.values((5, 32), "int8", -127)
    operands = [x, g.constant(weights, "int8", (0.002, 0)), None]
    g.output(g.add("FULLY_CONNECTED", operands, g.tensor((1, 5), "float32", (None, 0)), "FullyConnected"))
    path, rows = g.save(tmp_path / "net.tflite"), np.random.default_rng(0).random((8, 1, 32), np.float32)
    name = import_tflite(path).inputs[0].name
    model = tw.compile(path, quantize="int8", calibration=[{name: row} for row in rows])
    (result,) = model.evaluate({name: rows[0]}).values()
    np.testing.assert_allclose(result, rows[0] @ weights.T * 0.002, atol=0.02)
    assert len(model.report["layers"]) <= 3  # the layer, and the conversions of its input and output
