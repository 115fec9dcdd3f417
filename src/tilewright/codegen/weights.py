"""The weights file, and the small unit that links it in. As C text, the weights would take minutes to compile."""

from __future__ import annotations

import numpy as np

from tilewright.tree.nodes import Program

VECTOR_ALIGNMENT = 128


def weight_offsets(program: Program) -> tuple[dict[str, tuple[int, int]], int]:
    """Each constant's offset and alignment, and the size, as C++ lays out a struct of them."""
    offsets, end, widest = {}, 0, 1
    for name, values in program.constants.items():
        alignment = max(values.itemsize, min(VECTOR_ALIGNMENT, 1 << max(values.nbytes, 1).bit_length() - 1))
        start = -(-end // alignment) * alignment
        offsets[name] = start, alignment
        end, widest = start + max(values.nbytes, values.itemsize), max(widest, alignment)
    return offsets, -(-end // widest) * widest


def weights_file(program: Program) -> bytes:
    offsets, size = weight_offsets(program)
    pieces: list[bytes | memoryview] = []
    end = 0
    for name, (offset, _) in offsets.items():
        values = program.constants[name]
        stored = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
        pieces += [bytes(offset - end), stored.data]
        end = offset + stored.size
    return b"".join([*pieces, bytes(size - end)])


def weights_unit(name: str, size: int) -> str:
    return f"""\
// Links {name}_weights.bin into the program. The assembler finds that file on the include path.
#define TW_STRING(text) #text
#define TW_SYMBOL(prefix, name) TW_STRING(prefix) name
#define WEIGHTS TW_SYMBOL(__USER_LABEL_PREFIX__, "{name}_weights")

#if defined(__APPLE__)
#define SECTION ".const_data\\n.private_extern " WEIGHTS "\\n"
#elif defined(_WIN32)
#define SECTION ".section .rdata\\n"
#else
#define SECTION ".section .rodata.{name}_weights, \\"a\\"\\n.hidden " WEIGHTS "\\n"
#endif

__asm__(SECTION
        ".balign {VECTOR_ALIGNMENT}\\n"
        ".globl " WEIGHTS "\\n" WEIGHTS ":\\n"
        ".incbin \\"{name}_weights.bin\\", 0, {size}\\n"
        ".text\\n");
"""
