"""Types, conversions and the meaning of the scalar functions at their edges."""

import math

import numpy as np
import pytest

from tilewright.core import scalar
from tilewright.core.dtypes import DType, convert
from tilewright.core.names import MAX_LENGTH, Namer, identifier
from tilewright.core.scalar import Const, Operand, apply, select


def computed(name, dtype, *numbers):
    return scalar.evaluate(apply(name, *(Const(number, dtype) for number in numbers)), None).item()


@pytest.mark.parametrize(
    ("name", "dtype", "numbers", "expected"),
    [
        ("div", DType.I32, (-7, 2), -3),
        ("div", DType.I32, (7, 0), 0),
        ("div", DType.I8, (-128, -1), -128),
        ("div", DType.I64, (2**63 - 1, 3), (2**63 - 1) // 3),
        ("floor_div", DType.I32, (-7, 2), -4),
        ("mod", DType.I32, (-7, 2), 1),
        ("fmod", DType.I32, (-7, 2), -1),
        ("add", DType.U8, (200, 100), 44),
        ("pow", DType.I32, (2, -1), 0),
        ("pow", DType.I32, (-1, -3), -1),
        ("shift_left", DType.U8, (1, 8), 0),
        ("shift_right", DType.I32, (-8, 40), -1),
        ("round", DType.F32, (2.5,), 2.0),
        ("max", DType.F32, (math.nan, 1), math.nan),
        ("min", DType.F32, (1, math.nan), math.nan),
        ("sigmoid", DType.F32, (-1e4,), 0.0),
        ("add", DType.F16, (2048, 1), 2048.0),
    ],
)
def test_functions_at_their_edges(name, dtype, numbers, expected):
    assert repr(computed(name, dtype, *numbers)) == repr(expected)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_integer])
def test_floats_truncate_and_saturate(dtype):
    values = np.array([2.9, -0.9, np.nan, 1e30, -np.inf], np.float32)
    assert convert(values, dtype).tolist() == [2, 0, 0, dtype.highest, dtype.lowest]


def test_constants_compare_by_their_bits():
    assert Const(math.nan, DType.F32) == Const(math.nan, DType.F32)
    assert Const(0.0, DType.F32) != Const(-0.0, DType.F32)
    assert Const(0.1, DType.F32) == Const(np.float32(0.1), DType.F32)


def test_nothing_converts_implicitly():
    x, n = Operand(0, DType.F32), Operand(1, DType.I32)
    for build in (lambda: x + n, lambda: apply("sqrt", n), lambda: select(x, x, 0), lambda: apply("add", x)):
        with pytest.raises(TypeError):
            build()


def test_any_text_gives_distinct_identifiers():
    texts = ["a.b", "a/b", "a_b", "a_b_2", "0", "", "x:0", "*/", "new\nline\\", "größe", "变量", "deep/" * 40 + "end"]
    namer = Namer()
    names = [namer(identifier(text)) for text in texts]
    assert len(set(names)) == len(texts)
    assert all(name.isascii() and name.isidentifier() and "__" not in name for name in names)
    assert names[-1].endswith("end") and len(names[-1]) <= MAX_LENGTH
