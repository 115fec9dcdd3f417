import ctypes

import numpy as np
import pytest

from tests.fuzz import readers, texts
from tests.fuzz.readers import READERS, Reader, is_accepted, write_case
from tests.fuzz.soak import soak
from tilewright.frontend.c.clang import read_c
from tilewright.frontend.c.regions import marked_regions
from tilewright.frontend.c.sized import sized_nest
from tilewright.tree.verifier import verify_function

CASES = {"onnx-files": 400, "onnx-nodes": 600, "onnx-compiled": 30, "nests": 200, "schedules": 300}
CASES |= {"arrays": 300, "calibration": 300, "options": 200, "nests-compiled": 20, "targets-compiled": 8}
CASES |= {"tflite-files": 200, "tflite-operators": 300, "tflite-compiled": 15, "c-files": 12, "kept-schedules": 20}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.tools
def test_damaged_input_is_read_or_refused(name, tmp_path):
    count, accepted = CASES.get(name, 70), 0
    for number in range(count):
        write_case(name, 0, number, tmp_path / "case")
        accepted += is_accepted(name, tmp_path / "case")
    assert count // 20 < accepted < count


def test_the_undamaged_studies_are_accepted(tmp_path):
    for number, files in enumerate(texts.foreign_studies()):
        (folder := tmp_path / str(number)).mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
        texts.read_study(folder)


def test_billions_of_empty_samples_are_refused_at_once(tmp_path):
    with (tmp_path / "input").open("wb") as file:
        np.save(file, np.zeros((2**33, 0, 3), np.float32))
    assert not is_accepted("arrays", tmp_path)


def test_a_pointer_may_lead_into_the_middle_of_an_array(tmp_path):
    region = "#pragma scop\nfor (int i = 1; i < n; i++) x[-i] += 1;\n#pragma endscop"
    (tmp_path / "nest.c").write_text(f"void f(int n, int *x) {{\n{region}\n}}\n")
    (marked,) = marked_regions(read_c(str(tmp_path / "nest.c")))
    verify_function(sized_nest(marked, {})[0])


def spin():
    while True:
        pass


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("fault", "kind"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (spin, "hang"), (lambda: ctypes.string_at(0), "SIGSEGV")],
)
def test_each_kind_of_failure_is_kept(fault, kind, tmp_path, monkeypatch):
    monkeypatch.setitem(readers.READERS, "faulty", Reader(lambda _: {"file": b"text"}, lambda _: fault()))
    # One collection of garbage in the forked process can take longer than the patience for a hang.
    assert soak("faulty", 0, 0.2, tmp_path, patience=0.1 if fault is spin else 60).findings == {kind}
    assert (tmp_path / f"faulty.{kind}/case/file").read_bytes() == b"text"
