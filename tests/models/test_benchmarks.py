"""The benchmarks' own checks: a wrong result must not pass, and an absent model must not fail."""

import math

import numpy as np
import pytest

from benchmarks import speed
from benchmarks.agreement import relative_error
from benchmarks.models import MODELS, Unavailable, select


def test_the_error_is_a_share_of_each_outputs_largest_value():
    expected = [np.array([1000.0, 0.0]), np.array([-2.0, 0.0])]
    assert relative_error([np.array([1000.0, 1.0]), np.array([-2.0, 0.5])], expected) == 0.25
    assert relative_error([np.int8([127])], [np.int8([-128])]) == 255 / 128


@pytest.mark.parametrize("result", [np.float32([1, np.nan]), np.float32([[1, 2]]), np.float64([1, 2])])
def test_another_shape_or_type_or_a_nan_never_agrees(result):
    assert relative_error([result], [np.float32([1, 2])]) == math.inf


def test_groups_stand_for_their_models_once_each():
    assert [model.name for model in select(["mobilenetv2_int8", "int8"])] == ["mobilenetv2_int8", "resnet18_int8"]


def test_absent_data_is_a_reason_to_skip(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_DATA", str(tmp_path))
    with pytest.raises(Unavailable, match="TILEWRIGHT_DATA"):
        MODELS["mnist"].path()


@pytest.mark.parametrize(("scale", "status"), [(1.0, 0), (1.01, 1)])
def test_only_a_right_result_is_timed(scale, status, data, monkeypatch, capsys):
    reference = speed.peers.reference
    monkeypatch.setattr(speed.peers, "reference", lambda *arguments: [x * scale for x in reference(*arguments)])
    monkeypatch.setattr("sys.argv", ["speed", "mnist", "--threads", "1", "--seconds", "0.001"])
    assert speed.main() == status
    assert ("FAILED" in capsys.readouterr().out) == bool(status)
