"""The voice activity example, built as its page says, against ONNX Runtime with the state passed by hand."""

import re
import shlex
import subprocess
import wave

import numpy as np

from benchmarks.application import execute
from tests.frontend.onnx.models import onnx_runtime
from tests.project.support import ROOT, require, tilewright

EXAMPLE = ROOT / "examples" / "vad"


def expected_probabilities(model, samples):
    session, state, found = onnx_runtime(str(model)), np.zeros((2, 1, 128), np.float32), []
    padded = np.pad(samples / np.float32(32768), (64, -len(samples) % 512))
    for start in range(0, len(samples), 512):
        feed = {"input": padded[None, start : start + 576], "state": state, "sr": np.array(16000)}
        probability, state = session.run(None, feed)
        found.append(probability.item())
    return np.array(found)


def write_wav(path, samples, channels=1, rate=16000):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.repeat(samples, channels).tobytes())
    return path


def test_a_recording_is_streamed_through_the_state(data, tmp_path):
    require("cmake", "g++")
    command = re.search(r"tilewright (compile .*?)\ncmake", (EXAMPLE / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "silero_vad.onnx").symlink_to(data / "models" / "silero_vad.onnx")
    done = tilewright(*shlex.split(command.replace("\\\n", "")), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    build = tmp_path / "build" / "vad"
    execute("cmake", "-S", EXAMPLE, "-B", build, "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror")
    execute("cmake", "--build", build)
    with wave.open(str(data / "models" / "silero_test.wav")) as file:
        samples = np.frombuffer(file.readframes(100_000), np.int16)
    expected = expected_probabilities(tmp_path / "silero_vad.onnx", samples)
    for channels in (1, 2):
        printed = execute(build / "speech", "--probabilities", write_wav(tmp_path / "clip.wav", samples, channels))
        np.testing.assert_allclose(np.loadtxt(printed.splitlines())[:, 1], expected, atol=1e-4)

    times = np.array(re.findall(r"from (\S+) s to (\S+) s", execute(build / "speech", tmp_path / "clip.wav")), float)
    moments = 0.032 * np.arange(len(expected)) + 0.006  # The times are rounded, and the last frame has 10 ms.
    is_inside = ((times[:, :1] < moments) & (moments < times[:, 1:])).any(0)
    assert is_inside[expected > 0.5].all() and len(times) > 1 and not is_inside.all()

    wrong = subprocess.run([build / "speech", write_wav(tmp_path / "cd.wav", samples, rate=44100)], capture_output=True)
    assert wrong.returncode == 2 and b"sample rate" in wrong.stderr
