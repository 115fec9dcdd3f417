"""Generated projects build without a warning, and are right, with the oldest GCC and Clang that are installed."""

import shutil

import numpy as np
import pytest

import tilewright as tw
from benchmarks.application import WARNINGS, execute
from tests.project.support import DIGITS, ROOT, digit, require

OLDEST = {"g++": 11, "clang++": 14}


def oldest_installed(family):
    """`.ci/run` installs the oldest version, from the promised one on, that the system's packages have."""
    return next(filter(shutil.which, (f"{family}-{version}" for version in range(OLDEST[family], 40))), family)


def test_these_are_the_versions_that_the_manual_promises():
    page = " ".join((ROOT / "docs" / "generated-code.md").read_text(encoding="utf-8").split())
    assert f"GCC {OLDEST['g++']} or Clang {OLDEST['clang++']} and later" in page


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("family", OLDEST)
def test_a_model_builds_and_is_right(family, quantize, tmp_path):
    require("cmake", compiler := oldest_installed(family))
    model = tw.compile(DIGITS, inputs=digit(), quantize=quantize, calibration=[digit()] if quantize else None)
    model.save(tmp_path / "out")
    settings = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_FLAGS={' '.join(WARNINGS)}"]
    execute("cmake", "-S", tmp_path / "out", "-B", tmp_path / "build", *settings)
    execute("cmake", "--build", tmp_path / "build")
    digit()["image"].tofile(tmp_path / "image")
    printed = execute(tmp_path / "build" / "digits_example", tmp_path / "image").split(":")[1]
    np.testing.assert_allclose(np.array(printed.split(), float), model.evaluate(digit())["probabilities"][0], atol=1e-5)
