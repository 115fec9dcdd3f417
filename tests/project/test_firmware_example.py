"""The example firmware goes from a `.tflite` file and a clip to a word, by the commands of its page."""

import re
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw

pytestmark = pytest.mark.tools

EXAMPLE = Path(__file__).parents[2] / "examples" / "firmware"


def features(samples):
    """The recipe that the model was trained with, in the terms of TensorFlow's `signal` module."""
    frames = np.lib.stride_tricks.sliding_window_view(samples / samples.max(), 480)[::320]
    spectra = np.abs(np.fft.rfft(frames * np.hanning(481)[:-1], 512))
    mels = 1127 * np.log1p(np.array([20, 4000, *np.linspace(0, 8000, 257)]) / 700)
    edges, bins = np.linspace(*mels[:2], 42), mels[2:, None]
    bands = np.maximum(0, np.minimum(bins - edges[:-2], edges[2:] - bins) / (edges[1] - edges[0]))
    cosines = np.cos(np.pi * np.arange(10) * (np.arange(40)[:, None] + 0.5) / 40)
    return np.log(spectra @ bands + 1e-6) @ cosines * np.sqrt(2 / 40)


def test_the_firmware_classifies_a_clip_as_the_model_does(data, cli, tmp_path, monkeypatch):
    with (
        wave.open(str(data / "models" / "silero_test.wav")) as source,
        wave.open(str(tmp_path / "yes.wav"), "w") as clip,
    ):
        source.setpos(16000)
        clip.setparams(source.getparams())
        clip.writeframes(samples := source.readframes(16000))
    model = shutil.copy(data / "tflite" / "kws_ref_model.tflite", tmp_path)
    shutil.copytree(EXAMPLE, tmp_path / "examples" / "firmware")
    monkeypatch.chdir(tmp_path)
    first, *others = re.search(r"```sh\n(.*?)\n```", (EXAMPLE / "README.md").read_text(), re.S)[1].splitlines()
    assert cli(*first.split()[1:])[0] == 0
    for command in others:
        result = subprocess.run(command.split(), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0 and "warning:" not in result.stderr.replace("qemu-system-arm: warning:", ""), (
            result
        )
    said = dict(line.split(": ", 1) for line in (result.stdout + result.stderr).splitlines())

    header = Path("build/firmware/kws/kws.h").read_text()
    scale, zero = (float(re.search(rf"KWS_INPUT_0_{x} \(?([-\d.e]+)", header)[1]) for x in ("SCALE", "ZERO_POINT"))
    steps = np.clip(np.rint(features(np.frombuffer(samples, "<i2")) / scale) + zero, -128, 127).astype(np.int8)
    compiled = tw.compile(model, schedule="none")
    (expected,) = compiled.evaluate({compiled.interface.inputs[0].name: steps.reshape(1, 49, 10, 1)}).values()
    # A feature that is computed in float32 may round to the next step.
    np.testing.assert_allclose(np.array(said["scores"].split(), int), expected[0], atol=6)
    words = ["down", "go", "left", "no", "off", "on", "right", "stop", "up", "yes", "silence", "unknown"]
    assert said["word"].startswith(words[expected.argmax()])
    # This board's SysTick has a tick for every 40 instructions.
    assert 3e6 < 40 * int(said["cycles"]) < 6e6
