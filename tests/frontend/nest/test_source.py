"""A nest is compiled from the text and the outer names that Python would use, or it is refused."""

import importlib.util

import numpy as np
import pytest

import tilewright as tw

NEST = "def f(a):\n    for i in range(len(a)):\n        a[i] = max(a[i], 0.0) * GAIN\n"
INPUTS = {"a": np.ones(3)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"GAIN = 2.0\nfrom local import *\n{NEST}", "may be replaced by `from local import \\*` on line 2"),
        (f"GAIN = 2.0\ntry:\n    from .local import *\nexcept ImportError:\n    pass\n{NEST}", "on line 3"),
        (f"from pylab import *\nGAIN = 2.0\n{NEST}", "max may be replaced"),
        (f"def set():\n    global GAIN\n    GAIN = 3.0\nGAIN = 2.0\nset()\n{NEST}", "GAIN is declared `global`"),
        (f"GAIN = 2.0\nglobals().update(GAIN=3.0)\n{NEST}", "through `globals` on line 2"),
        (f"GAIN = 2.0\nexec(open('local.py').read())\n{NEST}", "through `exec` on line 2"),
        (f"GAIN = 2.0\nif True:\n    def max(a, b):\n        return a + b\n{NEST}", "max is not a plain number"),
        (f"GAIN = 2.0\n{NEST}f = wrapped(f)\n", ":5: f may be replaced here"),
    ],
    ids=range(8),
)
def test_a_name_that_the_file_may_change_is_refused(text, message, tmp_path):
    (path := tmp_path / "nest.py").write_text(text)
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile(f"{path}:f", inputs=INPUTS)


def test_a_constant_that_is_set_after_a_star_import_is_known(tmp_path):
    nest = NEST.replace("max(a[i], 0.0)", "sqrt(a[i])")
    (path := tmp_path / "nest.py").write_text(f"from local import *\nGAIN = 3.0\nfrom math import *\n{nest}")
    assert tw.compile(path, inputs=INPUTS).evaluate(INPUTS)["a"].tolist() == [3, 3, 3]


@pytest.mark.parametrize("edit", [("0.0", "5.0"), ("*", "+"), ("max", "min")])
def test_a_function_whose_file_was_edited_since_its_import_is_refused(edit, tmp_path):
    (path := tmp_path / "nest.py").write_text(f"GAIN = 2.0\n{NEST}")
    specification = importlib.util.spec_from_file_location("edited", path)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    assert tw.compile(module.f, inputs=INPUTS).evaluate(INPUTS)["a"].tolist() == [2, 2, 2]
    path.write_text(f"GAIN = 2.0\n{NEST.replace(*edit)}# edited\n")
    with pytest.raises(tw.TilewrightError, match="not in its file as it was imported"):
        tw.compile(module.f, inputs=INPUTS)


def test_nothing_that_is_saved_says_where_the_source_is_kept(tmp_path):
    scale = 2

    def quotient(a, n, m):
        assert len(a) == 3
        for i in range(n):
            a[i + m] = scale / int(a[i])

    (path := tmp_path / "private_folder" / "nest.py").parent.mkdir()
    path.write_text(f"GAIN = 2.0\n{NEST}")
    for source, folder, name in ((quotient, "frontend/nest", "test_source.py"), (path, "private_folder", "nest.py")):
        tw.compile(source, inputs=INPUTS).save(out := tmp_path / f"{name}.out")
        texts = {file.name: file.read_text(errors="replace") for file in out.rglob("*") if file.is_file()}
        assert [file for file, text in texts.items() if folder in text] == []
        assert name in texts["report.json"]
