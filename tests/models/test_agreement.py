"""Whole models against ONNX Runtime, run twice on a workspace of junk that has exactly the reported size."""

import numpy as np
import pytest

import tilewright as tw
from benchmarks.agreement import relative_error, tolerance
from benchmarks.application import WARNINGS, execute
from benchmarks.models import MODELS, Unavailable, samples
from benchmarks.peers import reference
from tests.harness import run_guarded
from tests.project.support import DIGITS, require
from tilewright.toolchain.files import write_files

pytestmark = pytest.mark.tools


def path_of(model):
    try:
        return model.path()
    except Unavailable as reason:
        pytest.skip(str(reason))


def peak_of_live_bytes(report):
    live = np.zeros(len(report["layers"]) + 1, np.int64)
    for buffer in report["buffers"]:
        live[buffer["first"] : buffer["last"] + 1] += buffer["bytes"]
    return live.max()


@pytest.mark.parametrize(
    ("name", "batch", "threads"),
    [*((name, 1, 1) for name in MODELS), ("resnet8", 3, 2), ("kws_dscnn", 5, 3), ("ad_autoencoder", 10, 2)],
)
def test_a_model_is_right_in_a_tight_workspace_and_has_no_warnings(name, batch, threads, tmp_path):
    model = MODELS[name]
    path, inputs = path_of(model), model.inputs(batch)
    compiled = tw.compile(path, inputs=inputs, consts=model.consts, threads=threads)
    expected = reference(path, model.with_consts(inputs))
    assert relative_error(run_guarded(compiled, inputs).values(), expected) <= tolerance(model.quantized)
    report = compiled.report
    assert report["ram_lower_bound_bytes"] <= peak_of_live_bytes(report)
    assert report["ram_lower_bound_bytes"] <= report["ram_bytes"] <= 1.1 * report["ram_lower_bound_bytes"]

    require("g++")
    write_files(tmp_path, {file: text for file, text in compiled.project.files.items() if not file.endswith(".bin")})
    execute("g++", "-std=c++17", "-march=native", "-fsyntax-only", *WARNINGS, tmp_path / f"{report['name']}.cpp")


def test_int8_mobilenet_runs_in_256_kib_with_the_same_results_and_work():
    model = MODELS["mobilenetv2_int8"]
    inputs = model.inputs()
    compiled = tw.compile(path_of(model), inputs=inputs, max_ram=256 * 1024)
    assert compiled.report["ram_bytes"] <= 256 * 1024
    assert compiled.report["executed_macs"] <= 1.01 * compiled.report["macs"]
    np.testing.assert_array_equal(*run_guarded(compiled, inputs).values(), *compiled.evaluate(inputs).values())


def test_silero_follows_a_recording_with_its_state_fed_back():
    import onnxruntime

    model = MODELS["silero_vad"]
    session = onnxruntime.InferenceSession(path_of(model))
    compiled = tw.compile(model.path(), inputs=model.inputs(), consts=model.consts)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(samples.recording(), (64, 0)), 576)[::512, np.newaxis]

    def stream(step):
        state = np.zeros((2, 1, 128), np.float32)
        for window in windows:
            probability, state = step({"input": window, "state": state})
            yield probability.item()

    expected = list(stream(lambda inputs: session.run(None, model.with_consts(inputs))))
    assert min(expected) < 0.1 and max(expected) > 0.9, "the recording has both silence and speech"
    np.testing.assert_allclose(list(stream(lambda inputs: compiled.run(inputs).values())), expected, atol=1e-3)


def test_the_demo_reads_197_of_its_200_digits(cli, tmp_path):
    held_out = DIGITS.with_name("samples.npz")
    assert cli("run", DIGITS, "--input", held_out, "--output", tmp_path / "out.npz")[0] == 0
    guesses = np.load(tmp_path / "out.npz")["probabilities"].reshape(200, 10).argmax(axis=1)
    assert (guesses == np.load(DIGITS.with_name("labels.npy"))).sum() == 197
    assert cli("validate", DIGITS, "--input", held_out, "--reference", "onnx")[0] == 0
