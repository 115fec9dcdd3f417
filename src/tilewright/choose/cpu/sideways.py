"""For a chain of products, as in attention: the vectors run along the rows that the stages share.

    scores[m, n], peak[m], powers[m, n]      =>      scores[n, m], peak[m], powers[n, m]

Each lane then has a row to itself. No reduction crosses lanes, the keys need no transposed copy, and the width of a
head need not be a multiple of the vector's.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.choose.cpu.fusion import reaches_of
from tilewright.graph.ops.reductions import Contract
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Kernel
from tilewright.tree.layout import Layout


def turned_sideways(group: Kernel, machine: Machine) -> Kernel | None:
    """The group with its intermediates stored along the shared rows, if it is such a chain."""
    last = group.stages[-1]
    dtype, products = group.buffers[last.output].dtype, sum(isinstance(x.op, Contract) for x in group.stages)
    if products < 2 or not isinstance(last.op, Contract) or not dtype.is_float or machine.lanes(dtype) == 1:
        return None
    for name, extent in reversed(last.formula.axes):
        reaches = reaches_of(group, name)
        if extent >= machine.lanes(dtype) and reaches and len(reaches) == len(group.intermediates):
            orders = (sorted(range(len(x.shape)), key=reaches[x.name].axis.__eq__) for x in group.intermediates)
            pairs = zip(group.intermediates, orders, strict=True)
            return replace(group, intermediates=tuple(replace(x, layout=Layout.ordered(x.shape, o)) for x, o in pairs))
    return None
