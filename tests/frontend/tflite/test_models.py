"""Published models, whole: MLPerf Tiny's and TFLite Micro's examples."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tilewright as tw
from tests.devices import on
from tests.frontend.tflite.models import Graph, run_litert, run_micro
from tests.harness import assert_close

SMALL = ["micro_speech_quantized", "trained_lstm_int8"]
LARGE = ["ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8"]
LARGE += ["dtln_noise_suppression", "hello_world_int8", "keyword_scrambled"]


def samples_for(model, count):
    """Noise of several strengths around several levels, so that the models' results vary."""
    rng, (port,) = np.random.default_rng(0), model.interface.inputs
    reach = 8 if port.dtype.is_float else port.dtype.highest
    for _ in range(count):
        values = rng.normal(rng.uniform(-0.5, 0.5) * reach, rng.choice([0.03, 0.2, 0.8]) * reach, port.shape)
        yield {port.name: np.clip(values, -reach - 1, reach).astype(port.dtype.numpy)}


def assert_agrees(path, count, target="host", reference=run_micro, tolerance=1e-4):
    model = tw.compile(path, target)
    runner, samples = model.session() if model.interface.state else model, list(samples_for(model, count))
    expected = reference(path.read_bytes(), samples)
    for sample, (wanted,) in zip(samples, expected, strict=True):
        assert_close(*runner.run(sample).values(), wanted, tolerance)
    assert_close(*model.evaluate(samples[0]).values(), expected[0][0], tolerance)
    return model


@pytest.mark.x86_64
@pytest.mark.parametrize("name", [*SMALL, *(pytest.param(name, marks=pytest.mark.tools) for name in LARGE)])
def test_an_integer_model_gives_the_bits_of_tflite_micro(name, data):
    model = assert_agrees(data / "tflite" / f"{name}.tflite", 100 if name in SMALL else 20)
    assert model.report["float_ops"] == 0


@pytest.mark.x86_64
@pytest.mark.tools
def test_each_layer_of_the_scrambled_model_gives_those_bits(data, tmp_path):
    """Its weights are random, so that its own output hardly varies."""
    file = schema.ModelT.InitFromPackedBuf((data / "tflite" / "keyword_scrambled.tflite").read_bytes())
    file.subgraphs[0].outputs = [operator.outputs[0] for operator in file.subgraphs[0].operators]
    (g := Graph()).file = file
    model = tw.compile(g.save(tmp_path / "layers.tflite"))
    session, samples = model.session(), list(samples_for(model, 1000))
    expected = run_micro(g.contents(), samples)
    assert len({layers[1].tobytes() for layers in expected}) > 100
    for sample, layers in zip(samples, expected, strict=True):
        assert [x.tobytes() for x in session.run(sample).values()] == [x.tobytes() for x in layers]


@pytest.mark.x86_64
@pytest.mark.large
@pytest.mark.parametrize("name", SMALL + LARGE)
def test_an_integer_model_gives_those_bits_on_a_thousand_inputs(name, data):
    assert_agrees(data / "tflite" / f"{name}.tflite", 1000)


@pytest.mark.x86_64
@pytest.mark.large
@on("cortex-m0plus", "cortex-m4", "cortex-m55")
@pytest.mark.parametrize("name", SMALL + LARGE)
def test_an_integer_model_gives_those_bits_on_a_microcontroller(name, target, data):
    assert_agrees(data / "tflite" / f"{name}.tflite", 3, target)


@pytest.mark.tools
@pytest.mark.parametrize(
    ("name", "tolerance"), [("pretrainedResnet", 1e-4), ("trained_lstm", 1e-4), ("kws_ref_model_float32", 1e-2)]
)
def test_a_float_or_hybrid_model_agrees_with_litert(name, tolerance, data):
    """In a hybrid model, the last bit of a float can move a quantized activation by a step."""
    assert_agrees(data / "tflite" / f"{name}.tflite", 10, reference=run_litert, tolerance=tolerance)


def test_each_custom_operator_of_the_audio_front_end_is_named_once(data, cli):
    status, printed, _ = cli("check", data / "tflite" / "audio_preprocessor_int8.tflite")
    names = "Window FftAutoScale Rfft Energy PCAN FilterBank"
    names += " FilterBankSquareRoot FilterBankSpectralSubtraction FilterBankLog"
    assert status == 1 and "9 problems" in printed
    assert [printed.count(f"'Signal{name}'") for name in names.split()] == [1] * 9
