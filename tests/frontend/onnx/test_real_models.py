"""Whole exported models, compiled, against ONNX Runtime."""

import wave

import numpy as np

from benchmarks.models import MODELS
from tests.frontend.onnx.models import onnx_runtime
from tests.harness import assert_close, build, compile_and_run


def test_minilm():
    path, inputs = MODELS["minilm"].path(), MODELS["minilm"].inputs()
    (hidden,) = compile_and_run(path, inputs).values()
    assert_close(hidden, onnx_runtime(path).run(None, inputs)[0], 1e-4)


def test_silero_vad_streamed_with_its_state_fed_back(data):
    with wave.open(str(data / "models" / "silero_test.wav")) as recording:
        audio = np.frombuffer(recording.readframes(recording.getnframes()), np.int16).astype(np.float32) / 32768
    path = data / "models" / "silero_vad.onnx"
    model, session = (
        build(path, shapes={"input": (1, 576), "state": (2, 1, 128)}, consts={"sr": 16000}),
        onnx_runtime(path),
    )
    ours = theirs = np.zeros((2, 1, 128), np.float32)
    probabilities = []
    # Each window is 512 new samples after the last 64 of the one before.
    for window in np.lib.stride_tricks.sliding_window_view(np.pad(audio, (64, 0)), 576)[::512, None]:
        speech, ours = model.run({"input": window, "state": ours}).values()
        expected, theirs = session.run(None, {"input": window, "state": theirs, "sr": np.array(16000)})
        probabilities.append((speech.item(), expected.item()))
    speech, expected = np.transpose(probabilities)
    assert expected.min() < 0.1 and expected.max() > 0.9
    np.testing.assert_allclose(speech, expected, atol=1e-4)
    assert_close(ours, theirs, 1e-3)
