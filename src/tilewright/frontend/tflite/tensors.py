"""The tensors that operators take: a value of the graph, and what its integers mean."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.dtypes import PORT_TYPES, Array, DType, Shape
from tilewright.frontend.limits import check_shape
from tilewright.frontend.tflite.reader import TensorRecord
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import OperandError, Quantization, TensorType, Value, expect
from tilewright.graph.ops.quantized import flipped

_DTYPES = {dtype.value.upper(): dtype for dtype in PORT_TYPES}
_PACKED_BITS = {"INT4": 4, "INT2": 2}


@dataclass(frozen=True, slots=True)
class Tensor:
    """Quantized uint8 is held as int8, with a zero point that is less by 128, so that operators know one sign only."""

    value: Value
    quantization: Quantization | None = None
    variable: str = ""
    """The name of the state that a variable tensor holds, or that a resource handle refers to."""
    is_flipped: bool = False
    """Whether the file has it as uint8."""
    name: str = ""
    """The file's name for it. A value that stands in for the tensor, such as a transpose, has another."""

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def rank(self) -> int:
        return self.value.rank

    @property
    def is_quantized(self) -> bool:
        return self.dtype in (DType.I8, DType.I16)

    @property
    def scale(self) -> float:
        (scale, *others), name = self._parameters.scale, self.name
        expect(not others, f"the tensor {name!r} has a scale for each channel, where it can have only one")
        expect(0 < scale < math.inf, f"the tensor {name!r} has the scale {scale}")
        return scale

    @property
    def zero_point(self) -> int:
        first, *others = self.quantization.zero_point if self.quantization and self.dtype.is_integer else (0,)
        expect(set(others) <= {first}, f"the tensor {self.name!r} has a zero point for each channel")
        fits = self.dtype.lowest <= first <= self.dtype.highest
        expect(fits, f"the zero point {first} of the tensor {self.name!r} does not fit {self.dtype.value}")
        return first

    def scales(self, axis: int) -> Array:
        """Returns one scale, or one for each entry along `axis`, as a vector of float64."""
        scales, name = np.array(self._parameters.scale), self.name
        fits = scales.size == 1 or (self._parameters.axis == axis and scales.size == self.shape[axis])
        expect(fits, f"the {scales.size} scales of the tensor {name!r} are not along its axis {axis}")
        expect(bool(((scales >= 0) & (scales < math.inf)).all()), f"a scale of {name!r} is negative or not finite")
        return scales

    @property
    def _parameters(self) -> Quantization:
        if self.quantization is None:
            raise OperandError(f"the {self.dtype.value} tensor {self.name!r} has no scale and zero point")
        return self.quantization

    def holding(self, value: Value) -> Tensor:
        return replace(self, value=value)

    def known(self, role: str) -> Array:
        """Returns the contents of an operand that decides a shape."""
        if self.value.constant is None:
            raise OperandError(f"{role} ({self.name!r}) must be a constant, or an input frozen with --const")
        expect(self.dtype.is_integer, f"{role} must be integers, not {self.dtype.value}")
        return self.value.constant

    def integers(self, role: str, count: int | None = None) -> list[int]:
        values: list[int] = self.known(role).ravel().tolist()
        expect(count in (None, len(values)), f"{role} has {len(values)} entries, not {count}")
        return values

    def axis(self, number: int, extra: int = 0) -> int:
        """Returns an axis that may be counted from the end. `extra` is how many axes the operator adds."""
        rank = self.rank + extra
        expect(-rank <= number < rank, f"{self.value.type} has no axis {number}")
        return number % rank

    def axis_from(self, operand: Tensor, extra: int = 0) -> int:
        return self.axis(operand.integers("the axis", 1)[0], extra)

    def expect_rank(self, *ranks: int) -> None:
        expect(self.rank in ranks, f"{self.name!r} has {self.rank} axes, not {' or '.join(map(str, ranks))}")

    def as_stored(self, b: Builder) -> Value:
        """Returns the value in the type that the file gives it."""
        return b.map(flipped, self.value) if self.is_flipped else self.value

    def from_stored(self, b: Builder, value: Value) -> Tensor:
        return self.holding(b.map(flipped, value) if self.is_flipped and value.dtype is DType.U8 else value)


def declared(record: TensorRecord, name: str) -> Tensor:
    """Returns the tensor as the file declares it: a constant, or else a value that no node has produced."""
    if record.element_type == "RESOURCE":
        return Tensor(Value(name, TensorType(DType.BOOL, ())))
    is_packed = record.element_type in _PACKED_BITS and record.data is not None
    if (dtype := DType.I8 if is_packed else _DTYPES.get(record.element_type)) is None:
        raise OperandError(f"the tensor {name!r} has the element type {record.element_type}, which is not supported")
    expect(not record.is_sparse, f"the tensor {name!r} is stored as a sparse one, which is not supported")
    check_shape(record.shape)
    quantization = record.quantization if dtype.is_integer else None
    contents = None if record.is_variable else _contents(record, dtype, name)
    is_flipped = dtype is DType.U8 and quantization is not None
    if quantization and is_flipped:
        quantization = replace(quantization, zero_point=tuple(zero - 128 for zero in quantization.zero_point))
        dtype, contents = DType.I8, None if contents is None else np.asarray(contents ^ 128).view(np.int8)
    return Tensor(
        Value(name, TensorType(dtype, record.shape), contents), quantization, is_flipped=is_flipped, name=name
    )


def _contents(record: TensorRecord, dtype: DType, name: str) -> Array | None:
    count, bits = math.prod(record.shape), _PACKED_BITS.get(record.element_type, dtype.bits)
    if record.data is None:
        return None if count else np.zeros(record.shape, dtype.numpy)
    needed = -(-count * bits // 8)
    what = (
        f"the tensor {name!r} of {count:,} {record.element_type} needs {needed:,} bytes, but has {record.data.size:,}"
    )
    expect(record.data.size >= needed, f"{what}: the file is damaged, or has compressed weights")
    data = record.data[:needed]
    if bits < 8:  # The first element is in the lowest bits.
        fields = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return np.asarray(fields.view(np.int8) >> 8 - bits).ravel()[:count].reshape(record.shape)
    return (data != 0 if dtype is DType.BOOL else data.copy().view(dtype.numpy)).reshape(record.shape)
