"""The number formats that a layer can have."""

from __future__ import annotations

from enum import Enum

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import DType

DOCS = "docs/quantization.md"


class Precision(Enum):
    """The narrowest comes first. `int8` has any scale and a zero point, and fixed point only a power of two."""

    FX8 = "fx8"
    INT8 = "int8"
    FX16 = "fx16"
    FX32 = "fx32"
    FLOAT = "float"
    BF16 = "bf16"
    """It stands apart: it needs no calibration, and is mixed only with float."""

    @staticmethod
    def named(name: object, where: str) -> Precision:
        choices = [precision.value for precision in Precision]
        if not isinstance(name, str) or name.lower() not in choices:
            raise TilewrightError(f"{name!r} is not a precision", where, suggest(str(name), choices), DOCS)
        return Precision(name.lower())

    @property
    def rank(self) -> int:
        return list(Precision).index(self)

    @property
    def dtype(self) -> DType:
        return {"fx8": DType.I8, "int8": DType.I8, "fx16": DType.I16}.get(self.value, DType.I32)

    @property
    def headroom(self) -> int:
        """The bits above the calibrated range."""
        return {8: 0, 16: 1, 32: 4}[self.dtype.bits]

    @property
    def wider(self) -> Precision:
        return Precision.FX16 if self.dtype.bits == 8 else Precision.FX32

    @property
    def between_layers(self) -> Precision:
        """The precision of stored tensors that no convolution or product reads."""
        return Precision.FX16 if self.dtype.bits <= 16 else Precision.FX32
