"""The generated code that is checked in as an example is what the compiler writes now."""

import os
from pathlib import Path

import tilewright as tw
from tests.harness import source_of

DIGITS = Path(__file__).parents[2] / "examples" / "digits"


def test_the_checked_in_example_is_current():
    """To bring it up to date, run this test with TILEWRIGHT_UPDATE=1."""
    model = tw.compile(DIGITS / "digits.onnx", "x86-64-v3", dims={"batch": 1})
    for name in ("digits.h", "digits.cpp"):
        path = DIGITS / "generated" / name
        if os.environ.get("TILEWRIGHT_UPDATE"):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(model.project.files[name])
        assert path.read_text() == model.project.files[name].decode()
    assert max(map(len, source_of(model).splitlines())) <= 120
