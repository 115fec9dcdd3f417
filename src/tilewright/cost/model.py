"""`cost(tree, machine)`: the one source of every predicted figure in a report."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from tilewright.core.affine import Symbol
from tilewright.core.scalar import Holds
from tilewright.core.sizes import typical_value
from tilewright.cost.blocks import UNBOUNDED_TRIPS
from tilewright.cost.copies import copy_cycles
from tilewright.cost.gpu import gpu_cost
from tilewright.cost.gpu_entry import with_steering
from tilewright.cost.processor import Cost, processor_cost
from tilewright.cost.simulate import simulate
from tilewright.hardware.machine import Machine
from tilewright.tree.blocks import nominal
from tilewright.tree.copies import count_copies
from tilewright.tree.nodes import Call, Function, Loop, Node, Program, Scope, StartCopy
from tilewright.tree.traversal import children, leaves


def cost(tree: Function | Program, machine: Machine, constants: Collection[str] = ()) -> Cost:
    """The cost of a program, or of one call of a function, lowered or not.

    `constants` names the parameters of a function that are weights. They start in whichever level holds
    `machine.weights_bytes`. A program knows its own.
    """
    if isinstance(tree, Program):
        return sum(call_costs(tree, machine), Cost())
    if machine.target.gpu:
        return gpu_cost(tree, machine.target)
    tree = replace(tree, body=nominal(tree.body))
    if machine.is_processor or machine.target.toolchain:
        return processor_cost(tree, machine, constants)[0]
    simulation = simulate(tree, machine)
    return Cost(simulation.cycles, simulation.arithmetic_cycles, limits={simulation.bottleneck: simulation.cycles})


def call_costs(program: Program, machine: Machine) -> list[Cost]:
    """The cost of each call of the entry, for as often as it can run. A loop without a bound counts once."""
    functions = {function.name: function for function in program.functions}
    sizes = {x.name: x.bytes for x in program.entry.parameters if x.name in program.constants}
    operations = list(leaves(program.entry.body))
    # The weights that are read between two runs of a call are those of the loop around it, or else of the model.
    read: dict[tuple[Loop, ...], set[str]] = {(): set(sizes)}
    for op, loops in operations:
        read.setdefault(loops, set()).update(sizes.keys() & op.arguments if isinstance(op, Call) else ())

    @functools.cache
    def once(name: str, constants: frozenset[str], loops: tuple[Loop, ...]) -> Cost:
        return cost(functions[name], replace(machine, weights_bytes=sum(sizes[x] for x in read[loops])), constants)

    costs, ahead, idle = list[Cost](), Cost(), {id(op) for op in _for_other_sizes(program.entry.body)}
    for op, loops in operations:
        if isinstance(op, StartCopy):
            ahead += _started(op, machine)
        elif isinstance(op, Call):
            pairs = zip(functions[op.function].parameters, op.arguments, strict=True)
            constants = frozenset(parameter.name for parameter, argument in pairs if argument in sizes)
            # Copies that the entry starts run during this call, whose own copies queue behind them.
            first, ahead = once(op.function, constants, ()) + ahead, Cost()
            first = replace(first, cycles=max(first.cycles, first.copy_cycles))
            times = math.prod(n for x in loops if 0 < (n := typical_value(x.stop - x.start)) < UNBOUNDED_TRIPS)
            if id(op) in idle:
                costs.append(Cost())
                continue
            costs.append(first + once(op.function, constants, loops) * (times - 1) if times > 1 else first)
    return with_steering(costs, program, machine.target) if machine.target.gpu else costs


def _for_other_sizes(node: Node) -> Iterator[Node]:
    """The operations under a guard that the typical sizes do not meet."""
    tests = node.guard.constraints if isinstance(node, Scope) and isinstance(node.guard, Holds) else ()
    if any(all(isinstance(x, Symbol) for x in test.variables) and typical_value(test) < 0 for test in tests):
        yield from (op for op, _ in leaves(node))
    else:
        yield from (op for child in children(node) for op in _for_other_sizes(child))


def _started(copy: StartCopy, machine: Machine) -> Cost:
    moved, issuing = count_copies(copy), round(machine.target.copy_start)
    return Cost(issuing, issuing, round(copy_cycles(machine.target.memories[0], moved.bytes, moved.runs)), moved.bytes)
