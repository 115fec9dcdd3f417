"""For targets whose vectors transpose tiles of bytes, and are too long to gather or scatter them one by one.

A copy that changes the contiguous axis runs tile by tile. A reduction that would scatter its results writes them as
its vectors hold them, and such a copy follows:

    for p, k: output[k, p] = ...      =>      for p, k: result[p, k] = ...
                                              for ko, po: output[ko, po] = transposed(result[po, ko])
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.choose.cpu.anatomy import Anatomy, Cost, Outcome, stride
from tilewright.choose.cpu.operands import formula_ranges
from tilewright.core.names import Namer
from tilewright.core.scalar import Load
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Kernel, KernelStage, Scheduled
from tilewright.steps.loops import Reorder, Split
from tilewright.steps.step import Site, Step, apply_steps, change_loops
from tilewright.tree.formula import Formula
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer, Function, Node, Scope, Tile

TRANSPOSE = "transpose_i8"
LEAST_SIDE, SHORT_SIDE, LONG_SIDE = 8, 64, 128
CYCLES_PER_BYTE = 0.1


@dataclass(frozen=True)
class _TensorizeFrom(Step):
    """Prints `loop` and those inside it as one micro-kernel."""

    loop: str
    instruction: str
    of: str

    def rewrite(self, function: Function) -> Function:
        def tensorize(site: Site) -> Node:
            kernel = Tile((site.loop, *site.after), site.tile.body, instruction=self.instruction)
            return site.around(site.before, kernel)

        return change_loops(function, self.loop, self.of, tensorize)


def schedule_transpose(function: Function, anatomy: Anatomy, machine: Machine) -> Outcome | None:
    """None unless the stage is such a copy."""
    target, source, extents = anatomy.store.target, anatomy.store.value, anatomy.extents
    if TRANSPOSE not in machine.target.vector.instructions or not isinstance(source, Load) or source.dtype.size > 1:
        return None
    sides = [next((name for name in extents if anatomy.stride(x, name) == 1), "") for x in (source, target)]
    if len({"", *sides}) < 3 or min(extents[name] for name in sides) < LEAST_SIDE:
        return None
    fixed = all(loop.extent for loop in anatomy.loops if loop.name in sides)
    if not fixed or not all(anatomy.stride(x, name) for x in (source, target) for name in sides):
        return None
    short, long = sorted(sides, key=extents.__getitem__)
    cut = {name: size for name, size in ((short, SHORT_SIDE), (long, LONG_SIDE)) if extents[name] > size}
    steps: list[Step] = [Split(name, size, f"{name}_tile", name, anatomy.label) for name, size in cut.items()]
    order = (*(name for name in extents if name not in sides), *(f"{name}_tile" for name in cut), short, long)
    steps += [Reorder(order, anatomy.label), _TensorizeFrom(short, TRANSPOSE, anatomy.label)]
    cycles = math.prod(extents.values()) * CYCLES_PER_BYTE
    return Outcome(apply_steps(function, steps), Cost(cycles, cycles), "transposed in tiles")


def with_transposed_output(
    group: Kernel, along: str, machine: Machine, recipe: Callable[[Kernel], Scheduled]
) -> Scheduled | None:
    """None unless the group is one reduction whose vectors, which run along `along`, would be scattered."""
    stage, output = group.stages[-1], group.buffers[group.stages[-1].output]
    formula, extents = stage.formula, dict(stage.formula.axes)
    if TRANSPOSE not in machine.target.vector.instructions or output.dtype.size > 1 or group.frugal:
        return None
    element = output.at(*formula.indices)
    strides = {x: stride(element, output, x, formula_ranges(formula)) for x in extents if extents[x] > 1}
    scattered = extents.get(along, 0) >= LEAST_SIDE and (strides[along] or 0) >= LEAST_SIDE
    if not scattered or len(group.stages) > 1 or None in strides.values():
        return None
    names = list(extents)
    order = sorted(range(len(names)), key=lambda p: (names[p] == along, -(strides.get(names[p]) or 0)))
    shape, name = tuple(extents.values()), Namer(group.buffers)("result")
    result = Buffer(name, output.dtype, shape, Layout.ordered(shape, order))
    dense = Formula.of(formula.axes, formula.value, formula.reduction)
    first = recipe(
        replace(group, parameters=(*group.parameters, result), stages=(replace(stage, output=name, formula=dense),))
    )
    copy = KernelStage(name, output.name, Formula(formula.axes, formula.indices, result.at(*dense.indices)))
    second = recipe(Kernel((result, output), (copy,)))
    parameters = tuple(x for x in first.function.parameters if x.name != name)
    function = replace(
        first.function, parameters=parameters, body=Scope((first.function.body, second.function.body), (result,))
    )
    cycles, compute = first.cycles + second.cycles, first.compute_cycles + second.compute_cycles
    return replace(first, function=function, cycles=cycles, compute_cycles=compute)
