"""Element types."""

from __future__ import annotations

from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from tilewright.core.affine import Symbolic

Array = npt.NDArray[Any]
Shape = tuple[int, ...]
Number = bool | int | float


class DType(Enum):
    """An element type, named as NumPy names it."""

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    F32 = "float32"
    F64 = "float64"
    BF16 = "bfloat16"

    def __init__(self, name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
        self.kind: str = "f" if name == "bfloat16" else self.numpy.kind
        """NumPy's letter: b(ool), i(nteger), u(nsigned) or f(loat)."""
        self.size: int = self.numpy.itemsize
        self.bits: int = 8 * self.size
        self.is_float: bool = self.kind == "f"
        self.is_integer: bool = self.kind in "iu"
        self.is_signed: bool = self.kind in "if"

    __hash__ = object.__hash__  # An enumeration's own is a call into Python, and every expression's hash needs it.

    @staticmethod
    def of(dtype: npt.DTypeLike) -> DType:
        """The type for a NumPy type. Raises `ValueError` if there is none."""
        return DType(np.dtype(dtype).name)

    @property
    def lowest(self) -> Number:
        """The identity of `max`."""
        if self is DType.BOOL:
            return False
        return -float("inf") if self.is_float else int(np.iinfo(self.numpy).min)

    @property
    def highest(self) -> Number:
        """The identity of `min`."""
        if self is DType.BOOL:
            return True
        return float("inf") if self.is_float else int(np.iinfo(self.numpy).max)

    @property
    def arithmetic(self) -> DType:
        """The type in which values of this type are computed: float16 and bfloat16 are only storage formats."""
        return DType.F32 if self in (DType.F16, DType.BF16) else self

    def __str__(self) -> str:
        return self.name.lower()

    def __repr__(self) -> str:
        return f"DType.{self.name}"


PORT_TYPES: tuple[DType, ...] = tuple(dtype for dtype in DType if dtype is not DType.BF16)
"""The types that a user's model or loop nest may have. bfloat16 only comes from quantization."""


def convert(values: Any, dtype: DType) -> Array:
    """Converts as the generated code does: integers wrap, and floats truncate and saturate, with NaN giving 0."""
    array = np.asarray(values)
    if array.dtype == DType.BF16.numpy:
        array = array.astype(np.float32)
    with np.errstate(all="ignore"):
        if array.dtype.kind != "f" or not dtype.is_integer:
            return array.astype(dtype.numpy)
        wide = array.astype(np.float64)
        above, below = wide >= float(dtype.highest), wide <= float(dtype.lowest)
        inside = np.where(above | below | np.isnan(wide), 0, wide).astype(dtype.numpy)
        highest, lowest = dtype.numpy.type(dtype.highest), dtype.numpy.type(dtype.lowest)
        return np.asarray(np.where(above, highest, np.where(below, lowest, inside)))


def format_shape(shape: Shape) -> str:
    return (" x " if any(isinstance(extent, Symbolic) for extent in shape) else "x").join(map(str, shape)) or "scalar"
