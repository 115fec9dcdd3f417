"""Tells the C++ compiler which of a layer's arrays are aligned to whole vectors.

A processor whose vector memory operations are aligned can then move a short vector in one access instead of two.
It also finds the arrays that overlap, about which the compiler must assume nothing.
"""

from __future__ import annotations

import itertools

from tilewright.hardware.target import MAX_ALIGNMENT
from tilewright.tree.nodes import Call, Program
from tilewright.tree.traversal import local_buffers, walk


def aligned_parameters(program: Program) -> dict[str, list[str]]:
    """By function, the parameters that every call finds at an aligned place in the scratchpad."""
    places = {x.name: x.offset for x in local_buffers(program.entry.body) if x.level and x.bytes >= MAX_ALIGNMENT}
    found = {function.name: [x.name for x in function.parameters] for function in program.functions}
    aligned = dict(found)
    for call in (node for node in walk(program.entry.body) if isinstance(node, Call)):
        offsets = dict(zip(found[call.function], map(places.get, call.arguments), strict=True))
        kept = (x for x in aligned[call.function] if (offset := offsets[x]) is not None and not offset % MAX_ALIGNMENT)
        aligned[call.function] = list(kept)
    return aligned


def overlaid_parameters(program: Program) -> dict[str, set[str]]:
    """By function, the parameters whose arguments in some call are different buffers that share bytes."""
    places = {x.name: x for x in local_buffers(program.entry.body) if x.offset is not None and x.bytes}
    parameters = {function.name: function.parameters for function in program.functions}
    found: dict[str, set[str]] = {name: set() for name in parameters}
    for call in (node for node in walk(program.entry.body) if isinstance(node, Call)):
        given = [
            (x.name, places[y]) for x, y in zip(parameters[call.function], call.arguments, strict=True) if y in places
        ]
        for (first, a), (second, b) in itertools.combinations(given, 2):
            if a is not b and a.level == b.level and -b.bytes < (b.offset or 0) - (a.offset or 0) < a.bytes:
                found[call.function] |= {first, second}
    return found
