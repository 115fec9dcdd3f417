"""A compiled nest refuses an argument whose type would make Python compute something else."""

import numpy as np
import pytest

import tilewright as tw


def scaled(a, k, out):
    for i in range(len(a)):
        out[i] = a[i] * k


def repeated(a, gain, steps):
    for _ in range(steps):
        for i in range(len(a)):
            a[i] *= gain


BYTES = {"a": np.full(4, 100, np.int8), "k": 2, "out": np.zeros(4)}


@pytest.mark.parametrize("k", [2.0, np.int64(2), np.array(2), np.float32(2)], ids=repr)
@pytest.mark.parametrize("consts", [{}, {"k": 2}])
def test_a_scalar_of_another_type_is_refused_where_it_matters(k, consts):
    model = tw.compile(scaled, inputs={x: y for x, y in BYTES.items() if x not in consts}, consts=consts)
    assert model.evaluate(BYTES)["out"].tolist() == [-56] * 4
    with pytest.raises(tw.TilewrightError, match=r"input 'k': has the type .* compiled for int"):
        model.evaluate({**BYTES, "k": k})
    assert tw.compile(scaled, inputs={**BYTES, "k": k}).evaluate({**BYTES, "k": k})["out"].tolist() == [200] * 4


def test_an_array_of_another_type_is_refused():
    with pytest.raises(tw.TilewrightError, match="input 'a': is int64, and the nest was compiled for int8"):
        tw.compile(scaled, inputs=BYTES).run({**BYTES, "a": np.full(4, 100)})


@pytest.mark.parametrize(
    "changes", [{"gain": 2}, {"steps": np.int64(3)}, {"steps": np.int32(3), "gain": np.float32(2)}]
)
def test_a_scalar_of_another_type_is_taken_where_it_changes_nothing(changes):
    inputs = {"a": np.ones(4, np.float32), "gain": 2.0, "steps": 3}
    assert tw.compile(repeated, inputs=inputs).evaluate(inputs | changes)["a"].tolist() == [8] * 4
