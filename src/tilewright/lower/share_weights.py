"""Gives the programs of one model for several targets the same constants, in which equal arrays are stored once.

first:  call fc(x, fc_kernel, fc_bias)            first:  call fc(x, fc_kernel, fc_bias)
second: call fc(x, fc_groups, fc_bias)     =>     second: call fc(x, fc_kernel, fc_bias)    if the two hold the same
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.core.names import Namer
from tilewright.tree.constants import PackedOnDemand
from tilewright.tree.nodes import Buffer, Program
from tilewright.tree.traversal import declarations, rename_buffers


def share_weights(programs: Sequence[Program]) -> list[Program]:
    namer = Namer(name for x in programs for name in declarations(x.entry) if name not in x.constants)
    stored: dict[object, Buffer] = {}
    packers: dict[str, Callable[[], Array]] = {}
    bodies = []
    for program in programs:
        names = {}
        for buffer in (x for x in program.entry.parameters if x.name in program.constants):
            values = np.ascontiguousarray(program.constants[buffer.name]).reshape(-1).view(np.uint8)
            if (key := (replace(buffer, name=""), hashlib.sha256(values.data).digest())) not in stored:
                stored[key] = replace(buffer, name=namer(buffer.name))
                packers[stored[key].name] = functools.partial(program.constants.__getitem__, buffer.name)
            names[buffer.name] = stored[key].name
        bodies.append(rename_buffers(program.entry.body, names))
    roles = frozenset(x.name for program in programs for function in program.functions for x in function.parameters)

    def sharing(program: Program, position: int) -> Program:
        own = (x for x in program.entry.parameters if x.name not in program.constants)
        entry = replace(program.entry, parameters=(*own, *stored.values()), body=bodies[position])
        return replace(program, entry=entry, constants=PackedOnDemand(packers), shared_roles=roles)

    return [sharing(program, position) for position, program in enumerate(programs)]
