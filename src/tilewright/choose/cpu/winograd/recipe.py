"""Chooses patches, register tiles and blocks for minimal filtering, and fuses its nests."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.choose.cpu.anatomy import LANE, Cost, dissect
from tilewright.choose.cpu.register_tile import MAX_ROWS, RAGGED_PENALTY, Tiling, block_sizes, tiling_steps
from tilewright.choose.cpu.winograd.filtering import kernel_transform
from tilewright.choose.cpu.winograd.nests import plain_nests
from tilewright.choose.cpu.winograd.problem import Problem, problems
from tilewright.core import scalar
from tilewright.core.affine import var
from tilewright.core.dtypes import format_shape
from tilewright.cost.nest import FORK_CYCLES, Cut, Nest, Operand, resident_level
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Derived, Kernel, Scheduled, Variant
from tilewright.steps.loops import Distribute, Parallel, Reorder, Split, Vectorize
from tilewright.steps.step import Step, apply_steps
from tilewright.steps.storage import ComputeAt
from tilewright.tree.nodes import CORES
from tilewright.tree.simplify import simplify_function


@dataclass(frozen=True, slots=True)
class _Choice:
    problem: Problem
    tiling: Tiling
    block: int
    parallel: str
    cost: Cost


def _transform_cost(problem: Problem, machine: Machine, inverse: bool) -> Cost:
    """Of one transform over the whole layer, on one thread. Each statement stands for a point of a patch."""
    extents, channel = problem.extents, "k" if inverse else "c"
    adds = sum(x.operations(inverse) / x.points for x in problem.filters) + 1
    tensor = problem.output if inverse else problem.input
    dtype = problem.sum_type if inverse else problem.spectrum_type
    if problem.dot:
        adds *= 1.5  # integers have no multiply-add
    if inverse:
        adds += scalar.instruction_count(problem.group.stages[0].formula.value) / 2
    sizes = {"p": extents["p"], "e": extents["e"], channel: extents[channel]}
    index = (var("p"), var("e"), var(channel))
    level = resident_level(machine.target, tensor.bytes)
    operands = [
        Operand.of("pixels", index, tensor.dtype.size, inverse, level=level),
        Operand.of("points", index, dtype.size, not inverse, level=machine.target.memories[-1].name),
    ]
    lanes = machine.lanes(dtype)
    cuts = [Cut("p", 1), Cut(channel, lanes), Cut("e", 1)]
    return Cost.of(Nest(machine.target, sizes, operands, lanes, adds).estimate(cuts, channel))


def _choices(problem: Problem, machine: Machine) -> Iterator[_Choice]:
    extents, target, lanes = problem.extents, machine.target, machine.lanes(problem.sum_type)
    instructions, instruction = 1 if "fma" in target.vector.instructions else 2, ""
    if dot := problem.dot:
        # To the cost model, a group is one wide element.
        instructions, instruction, extents = dot.instructions, dot.name, {**extents, "c": extents["c"] // dot.group}
    p, e, k, c = map(var, "pekc")
    nearest = target.memories[-1].name
    weights = machine.weights_level(4 * extents["e"] * extents["k"] * extents["c"] - problem.kernel.bytes)
    operands = [
        Operand.of("spectrum", (p, e, c), 4, level=nearest),
        Operand.of("kernel", (e, c, k), 4, packed=True, level=weights),
        Operand.of("products", (p, e, k), 4, written=True, level=nearest),
    ]
    nest = Nest(target, extents, operands, lanes, instructions, integers=bool(dot))
    forward, inverse = (_transform_cost(problem, machine, backward) for backward in (False, True))

    def cuts(tiling: Tiling, block: int, parallel: str = "") -> list[Cut]:
        shared = [Cut("p", block, CORES * (parallel == "p")), Cut("k", tiling.width, CORES * (parallel == "k"))]
        return [*shared, Cut("e", 1), Cut("p", tiling.height), Cut("c", 1)]

    tiles = []
    for count, height in itertools.product(range(1, 5), range(1, min(MAX_ROWS, extents["p"]) + 1)):
        tiling = Tiling("k", count * lanes, "p", height, inner=("k", "e", "p"), instruction=instruction)
        needed = count * height + min(count, height) + instructions
        if needed <= machine.tile_registers and (count - 1) * lanes < extents["k"]:
            ragged = bool(extents["p"] % height) + bool(extents["k"] % tiling.width)
            tiles.append(
                (nest.estimate(cuts(tiling, extents["p"]), "k").compute_cycles * RAGGED_PENALTY**ragged, tiling)
            )
    for _, tiling in sorted(tiles, key=lambda pair: pair[0])[:3]:
        for block in block_sizes(extents["p"], tiling.height):
            blocks = math.ceil(extents["p"] / block)
            for parallel in ("", "p", "k") if machine.threads > 1 else ("",):
                tasks = {"": 1, "p": blocks, "k": math.ceil(extents["k"] / tiling.width)}[parallel]
                share = math.ceil(tasks / machine.threads) / tasks
                cost = (
                    Cost.of(nest.estimate(cuts(tiling, block, parallel), "k", machine.threads))
                    + (forward + inverse) * share
                )
                if parallel == "k":
                    # Each thread transforms some of the block's patches, and then reads them all.
                    spectrum = 4 * extents["p"] * extents["e"] * extents["c"]
                    cost += Cost(
                        blocks * FORK_CYCLES
                        + machine.crossing_cycles((spectrum + problem.output.bytes) / machine.threads / 2)
                    )
                # Of blocks that cost about the same, the smaller needs less memory.
                cost += Cost(block * extents["e"] * extents["c"] / 32)
                yield _Choice(problem, tiling, min(block, extents["p"]), parallel, cost)


def _vectorized(loop: str, label: str, lanes: int) -> list[Step]:
    return [Split(loop, lanes, loop, LANE, label), Distribute(LANE, label, jam=True), Vectorize(LANE, label)] * (
        lanes > 1
    )


def _build(choice: _Choice, machine: Machine) -> Scheduled:
    problem, tiling = choice.problem, choice.tiling
    steps: list[Step] = [Split("p", choice.block, "ps", "p", "output"), Split("k", tiling.width, "ks", "k", "output")]
    steps += [Reorder(("ps", "ks", "p", "k"), "output"), ComputeAt("products", "ks"), ComputeAt("spectrum", "ps")]
    shared = {"": [], "p": [Parallel("ps")], "k": [Parallel("ks"), Parallel("p", "spectrum")]}[choice.parallel]
    steps += [*shared, *_vectorized("c", "spectrum", machine.lanes(problem.spectrum_type))]
    steps += _vectorized("k", "output", machine.lanes(problem.sum_type))
    function = apply_steps(plain_nests(problem), steps)
    anatomy = dissect(function, "products")
    assert anatomy
    function = simplify_function(apply_steps(function, tiling_steps(anatomy, tiling, machine)))
    tile, kernel = (format_shape(tuple(getattr(x, field) for x in problem.filters)) for field in ("outputs", "taps"))
    threads = {"": "", "p": ", blocks on threads", "k": ", filters on threads"}[choice.parallel]
    description = (
        f"Schedule: {'exact ' * bool(problem.dot)}Winograd F({tile}, {kernel}) "
        f"on {problem.extents['p']} patches in blocks of {choice.block}, "
        f"tiles of {tiling.height} patches x {min(tiling.width, problem.extents['k'])} filters in registers{threads}."
    )
    transform = kernel_transform(problem.filters, problem.dot.group if problem.dot else 0)
    derived = {problem.kernel.name: Derived(problem.kernel.name, transform)}
    cost = choice.cost
    return Scheduled(
        function, description, cost.cycles, cost.compute, cost.bottleneck, math.prod(problem.extents.values()), derived
    )


def schedule_winograd(group: Kernel, machine: Machine, direct: Scheduled, tuned: Variant | None) -> Scheduled:
    """The better of the direct form and Winograd's, with the candidates of both."""
    choices = (choice for problem in problems(group, machine) for choice in _choices(problem, machine))
    best: dict[Variant, _Choice] = {}
    for choice in sorted(choices, key=lambda choice: choice.cost.cycles):
        outputs = tuple(one.outputs for one in choice.problem.filters)
        best.setdefault(Variant(choice.tiling.height, choice.tiling.width, outputs), choice)
    variants = {**direct.variants, **{variant: choice.cost.cycles for variant, choice in best.items()}}
    wanted = tuned if tuned in variants else min(variants, key=variants.__getitem__, default=None)
    return replace(_build(best[wanted], machine) if wanted in best else direct, variants=variants)
