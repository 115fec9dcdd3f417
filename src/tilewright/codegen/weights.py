"""The weights file, and the small unit that links it in. As C text, the weights would take minutes to compile.

Two digests keep the files of different compiles from running together. The unit defines a function that is named after
the digest of the code, so other code does not link. That function compares the digest at the end of the weights file
with the unit's own, so `run` refuses other weights.
For weights that are given at run time, the unit has only that function.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from tilewright.core.contents import Fingerprint, Piece, Streamed
from tilewright.tree.nodes import Buffer, Program

VECTOR_ALIGNMENT = 128
DIGEST_BYTES = 8
LINK_LIMIT = 1920 << 20
"""Code on x86-64 reaches its static data within 2 GiB, of which the rest of a program needs some."""
WEIGHTS_DOCS = "docs/weights.md#weights-at-run-time"


def weight_groups(program: Program) -> dict[str, dict[str, str]]:
    """The constants of each layer, by the layer's name for them: `conv1_bias` is `bias` of `conv1`.

    A constant that is named otherwise is a group of its own, whose one member has the empty name.
    """
    roles = {buffer.name for function in program.functions for buffer in function.parameters} | program.shared_roles
    groups: dict[str, dict[str, str]] = {}
    buffers = {buffer.name: buffer for buffer in program.entry.parameters}
    for name in program.constants:
        cuts = (p for p, letter in enumerate(name) if letter == "_" and name[p + 1 :] in roles)
        cut = next((p for p in cuts if name[:p] not in program.constants), len(name))
        groups.setdefault(name[:cut], {})[name[cut + 1 :]] = name
    # With the most aligned members first, only the end of a group is padded.
    return {
        group: dict(sorted(members.items(), key=lambda member: -_alignment(buffers[member[1]], program)))
        for group, members in groups.items()
    }


def _alignment(buffer: Buffer, program: Program) -> int:
    return max(buffer.dtype.size, min(program.alignment, 1 << max(buffer.bytes, 1).bit_length() - 1))


def _rounded_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def weight_offsets(program: Program) -> tuple[dict[str, tuple[int, int]], int]:
    """Each constant's offset and alignment, and the size, as C++ lays out a struct with a struct for each group."""
    offsets, end, widest = {}, 0, 1
    buffers = {buffer.name: buffer for buffer in program.entry.parameters}
    for members in weight_groups(program).values():
        strictest = max(_alignment(buffers[name], program) for name in members.values())
        for name in members.values():
            buffer = buffers[name]
            offsets[name] = start, _ = _rounded_up(end, _alignment(buffer, program)), _alignment(buffer, program)
            end = start + max(buffer.bytes, buffer.dtype.size)
        end, widest = end if "" in members else _rounded_up(end, strictest), max(widest, strictest)
    return offsets, _rounded_up(end, widest)


def weights_file_bytes(program: Program) -> int:
    return weight_offsets(program)[1] + DIGEST_BYTES if program.constants else 0


class WeightsFile(Streamed):
    """The struct of the constants, and then its `stamp`, which is the start of its digest unless one is given.

    Finding the digest takes a pass over all the weights. Those that never leave the process can do without it.
    """

    def __init__(self, program: Program, stamp: bytes = b"") -> None:
        size, known = weights_file_bytes(program), ""
        if not stamp:
            digest = Fingerprint(size, _struct_pieces(program))
            digest.state.update(stamp := digest.state.digest()[:DIGEST_BYTES])
            known = digest.text
        self.stamp = stamp
        super().__init__(size, lambda: itertools.chain(_struct_pieces(program), [stamp]), known)


def _struct_pieces(program: Program) -> Iterator[Piece]:
    (offsets, size), end = weight_offsets(program), 0
    for name, (offset, _) in offsets.items():
        yield bytes(offset - end)
        values = program.constants[name]
        end = offset + values.nbytes
        yield np.ascontiguousarray(values, values.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
        del values  # or it would stay in memory while the next is packed
    yield bytes(size - end)


def checking_unit(name: str, namespace: str, weights: WeightsFile, check: str) -> str:
    """The unit for weights that are given at run time. `check` names the function that `run` calls."""
    size, stamp = len(weights), weights.stamp
    return f"""\
// Recognizes {name}_weights.bin, which the caller gives in a tw_context.
// It has {size} bytes, and ends with the digest {stamp.hex()}.
#include "tilewright/context.h"

namespace {namespace} {{

// The name has the digest of {name}.cpp, so that other code does not link with this unit.
bool {check}(const tw_context& context) {{
  if (context.weights_bytes != {size}u) return false;
  unsigned long long digest;
  __builtin_memcpy(&digest, static_cast<const char*>(context.weights) + {size - DIGEST_BYTES}u, sizeof digest);
  return digest == {int.from_bytes(stamp, "little"):#018x};
}}

}}  // namespace {namespace}
"""


def section_macro(name: str) -> str:
    """The macro, and the variable of CMake, with which a build names the section of the weights."""
    return f"{name.upper()}_WEIGHTS_SECTION"


def linking_unit(name: str, namespace: str, weights: WeightsFile, check: str) -> str:
    """The unit that links the weights in. `check` names the function that `run` calls."""
    size, stamp = len(weights), weights.stamp
    return f"""\
// Links {name}_weights.bin into the program. The assembler finds that file on the include path.
// It has {size} bytes, and ends with the digest {stamp.hex()}.
#define TW_STRING(text) #text
#define TW_SYMBOL(prefix, name) TW_STRING(prefix) name
#define WEIGHTS TW_SYMBOL(__USER_LABEL_PREFIX__, "{name}_weights")

#if defined(__APPLE__)
#define SECTION ".const_data\\n.private_extern " WEIGHTS "\\n"
#elif defined(__wasm__)
#define SECTION ".section .rodata.{name}_weights, \\"\\", @\\n.hidden " WEIGHTS "\\n.size " WEIGHTS ", {size}\\n"
#elif defined(_WIN32)
#define SECTION ".section .rdata\\n"
#elif defined({section_macro(name)})  // such as .external_flash, for a link script to place
#define TW_EXPANDED(macro) TW_STRING(macro)
#define SECTION ".section " TW_EXPANDED({section_macro(name)}) ", \\"a\\"\\n.hidden " WEIGHTS "\\n"
#else
#define SECTION ".section .rodata.{name}_weights, \\"a\\"\\n.hidden " WEIGHTS "\\n"
#endif

// The assembler looks in its working folder first. The way through tilewright/ passes over a stray file there.
__asm__(SECTION
        ".balign {VECTOR_ALIGNMENT}\\n"
        ".globl " WEIGHTS "\\n" WEIGHTS ":\\n"
        ".incbin \\"tilewright/../{name}_weights.bin\\", 0, {size}\\n"
        ".org " WEIGHTS " + {size}\\n"
        ".text\\n");

namespace {namespace} {{

extern const unsigned char weights_file[{size}] __asm__(WEIGHTS);

// The name has the digest of {name}.cpp, so that other code does not link with these weights.
bool {check}() {{
  unsigned long long digest;
  __builtin_memcpy(&digest, weights_file + {size - DIGEST_BYTES}, sizeof digest);
  return digest == {int.from_bytes(stamp, "little"):#018x};
}}

}}  // namespace {namespace}
"""
