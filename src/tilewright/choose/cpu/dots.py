"""The dot-product instructions that targets can offer: one row each.

`codegen/instructions.py` names the header that implements each.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core.dtypes import DType
from tilewright.hardware.machine import Machine

GROUP = "part"
"""The loop over one group."""


@dataclass(frozen=True, slots=True)
class Dot:
    """Adds the products of a group of neighbouring inputs and a group of weights to each of its accumulators."""

    name: str
    group: int
    input: DType
    """What the instruction takes as its broadcast operand."""
    takes: tuple[DType, ...]
    """The types from which that is staged."""
    weights: tuple[DType, ...]
    offset: int = 0
    """Added to the inputs, to make them unsigned."""
    instructions: int = 1
    weights_offset: int = 0
    """Added to the weights, to make them unsigned."""
    aligned: bool = False
    """Whether it is much slower unless each group of inputs is aligned."""
    scalar_registers: int = 0
    """If its one accumulator is a scalar: how many accumulators and operands a tile may hold."""
    rows: int = 0
    """The most rows that a tile may have, if fewer than its registers allow."""
    accumulators: int = 0
    """The most results that a tile may have, if only some registers can hold them."""
    unroll: int = 1
    """Groups in an iteration, which share the slots that are idle at its start and its end."""

    def allows(self, height: int, width: int) -> bool:
        return height <= (self.rows or height) and height * width <= (self.accumulators or height * width)


_I8, _U8, _I16 = DType.I8, DType.U8, DType.I16
_SMALL = (_I8, _U8, _I16)
DOTS = (
    # Hexagon's vrmpy, with the inputs in a scalar register. With more rows, Clang gives each its own pointer.
    Dot("dot_i8_u8", 4, _I8, (_I8,), (_I8,), weights_offset=128, aligned=True, rows=8, unroll=4),
    Dot("dot_i8_u8", 4, _I8, (_I8,), (_U8,), aligned=True, rows=8, unroll=4),
    # Helium's vmladava, which adds to even registers only, and the Cortex-M4's smlad, for which each operand is
    # unpacked into two registers.
    Dot("dot_i8_i8_across", 16, _I8, (_I8,), (_I8,), scalar_registers=9, accumulators=6),
    Dot("dot_i8_i8_scalar", 4, _I8, (_I8,), (_I8,), instructions=5, scalar_registers=8, rows=2, accumulators=4),
    Dot("dot_i8_i8", 4, _I8, (_I8,), (_I8,)),
    Dot("dot_u8_i8", 4, _U8, (_U8,), (_I8,)),
    Dot("dot_u8_i8", 4, _U8, (_I8,), (_I8,), offset=128),
    Dot("dot_i16_i16", 2, _I16, _SMALL, _SMALL, instructions=2),
)
"""The first that fits is used."""


def dot_named(name: str) -> Dot:
    return next(dot for dot in DOTS if dot.name == name)


def machine_for(instruction: str, machine: Machine) -> Machine:
    """The machine with the registers that the instruction's accumulators are in."""
    if not instruction or not (registers := dot_named(instruction).scalar_registers):
        return machine
    unit = replace(machine.target.vector, bytes=0, registers=registers)
    return replace(machine, target=replace(machine.target, vector=unit))
