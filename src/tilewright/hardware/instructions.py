"""The one table of the optional instructions that a target can offer.

Rewrites read it to group a sum, `tensorize` to check its statement, the cost model to count, and the printer to find
the header that implements each.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilewright.core.dtypes import DType

_I8, _U8, _I16, _BF16 = DType.I8, DType.U8, DType.I16, DType.BF16
NARROW = (_I8, _U8, _I16)
MOVE_CYCLES, ROW_CYCLES = 3, 45
"""The instructions of `pad_row` for each word or vector that it moves, and for each call."""


@dataclass(frozen=True, slots=True)
class Instruction:
    name: str
    kind: Literal["dot", "window", "sum", "widening", "transpose", "pad", "quantize", "fma", "mma"]
    """A `dot` adds the products of a group of neighbouring inputs and a group of weights to each accumulator. A `sum`
    adds up a run of bytes. `widening` multiplies and adds operands that fit 16 bits, and `transpose` turns a tile. A
    `window` adds a window's products to each of a few neighbouring results, and `pad` copies a row with its padding."""
    header: str = ""
    """The header of the compute library that implements it."""
    macro: str = ""
    """What a compiler for a microcontroller defines if the processor has it."""
    implied_by: str = ""
    """Other instructions, with spaces between them, whose targets have this one too."""
    group: int = 1
    input: DType = _I8
    """The type of a dot product's broadcast operand, or one of the size that a transpose moves."""
    weights: tuple[DType, ...] = (_I8,)
    """The types that its other operand may have."""
    accumulator: DType = DType.I32
    slots: int = 1
    """How many machine instructions it takes."""
    unpacks: int = 0
    """How many of those unpack each operand, which the other products of a tile can then use as it is."""
    aligned: bool = False
    """Whether it is much slower unless each group of inputs is aligned."""
    scalar_registers: int = 0
    """If its accumulators are scalars: how many accumulators and operands a tile may hold.

    On a core with vectors, the lanes of one vector of results are summed in scalars, and joined at the end."""
    rows: int = 0
    """The most rows that a tile may have, if that is fewer than its registers allow."""
    accumulators: int = 0
    """The most results that a tile may have, if only some registers can hold them."""
    unroll: int = 1
    """The groups in an iteration, which share the slots that are idle at its start and its end."""

    def allows(self, height: int, width: int) -> bool:
        return height <= (self.rows or height) and height * width <= (self.accumulators or height * width)

    def is_among(self, offered: frozenset[str]) -> bool:
        return self.name in offered or not offered.isdisjoint(self.implied_by.split())


_CORTEX_M = "dot_i8_i8_scalar dot_i8_i8_across"
_TABLE = (
    Instruction("fma", "fma"),
    # Hexagon's vrmpy, with the inputs in a scalar register. With more rows, Clang gives each its own pointer.
    Instruction("dot_i8_u8", "dot", "dot_hvx.h", group=4, weights=(_U8,), aligned=True, rows=8, unroll=4),
    Instruction("sum_bytes", "sum", "dot_hvx.h", implied_by="dot_i8_u8", aligned=True),
    # Helium's vmladava, which adds to even registers only. For short sums it takes 8 bytes, widened as they are loaded.
    Instruction(
        "dot_i8_i8_across", "dot", "dot_cortex_m.h", "__ARM_FEATURE_MVE", group=16, scalar_registers=9, accumulators=4,
    ),
    Instruction(
        "dot_i8_i8_across_8", "dot", "dot_cortex_m.h", implied_by="dot_i8_i8_across", group=8, scalar_registers=9,
        accumulators=4,
    ),
    # The Cortex-M4's smlad, for which each operand is unpacked into two registers.
    Instruction(
        "dot_i8_i8_scalar", "dot", "dot_cortex_m.h", "__ARM_FEATURE_DSP", group=4, slots=5, unpacks=2,
        scalar_registers=8, rows=2, accumulators=4,
    ),
    Instruction("window_i8", "window", "window_cortex_m.h", implied_by=_CORTEX_M, scalar_registers=9),
    Instruction("pad_row", "pad", "pad_row.h", implied_by=_CORTEX_M),
    Instruction("dot_i8_i8", "dot", "dot.h", group=4),
    # NEON's smull and sadalp. It reads the weights as the last one does, so one library can have both.
    Instruction("dot_i8_i8_pairs", "dot", "dot.h", implied_by="dot_i8_i8", group=4, slots=4),
    Instruction("dot_u8_i8", "dot", "dot.h", group=4, input=_U8),
    Instruction("dot_i16_i16", "dot", "dot.h", group=2, input=_I16, weights=NARROW, slots=2),
    # AVX-512's vdpbf16ps and Arm's bfdot.
    Instruction("dot_bf16", "dot", "bfloat16.h", group=2, input=_BF16, weights=(_BF16,), accumulator=DType.F32),
    # The product of pairs serves too, with one of each pair zero.
    Instruction("widening_i16", "widening", "dot.h", implied_by="dot_i16_i16 dot_i8_i8_across"),
    # For vectors without floats: a division by a constant and its rounding to a byte, in integers.
    Instruction("quantize_f32", "quantize", "quantize.h", group=32, slots=34),
    Instruction("transpose_i8", "transpose", "transpose.h"),
    # Any vector unit for floats has the shuffles that turn a square of 4-byte elements.
    Instruction("transpose_32", "transpose", "transpose_words.h", implied_by="fma", input=DType.F32),
    # A GPU's tensor cores. TF32 keeps only 10 bits of each float32 operand's fraction.
    Instruction("mma_f16", "mma", "gpu_tensor_cores.h", input=DType.F16, accumulator=DType.F32),
    Instruction("mma_tf32", "mma", "gpu_tensor_cores.h", input=DType.F32, accumulator=DType.F32),
)  # fmt: skip
INSTRUCTIONS = {instruction.name: instruction for instruction in _TABLE}
"""Of the dot products that a target offers, the first that fits is used."""


def offered(names: frozenset[str], kind: str) -> list[Instruction]:
    """The instructions of one kind that a target has, given the `names` in its file."""
    return [instruction for instruction in _TABLE if instruction.kind == kind and instruction.is_among(names)]
