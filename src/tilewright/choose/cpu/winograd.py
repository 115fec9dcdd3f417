"""Chooses patches, register tiles and blocks for minimal filtering, and fuses its nests."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.choose.candidate import Candidate, Variant
from tilewright.choose.cpu.estimate import Cut, Nest, Operand
from tilewright.choose.cpu.register_tile import MAX_ROWS, RAGGED_PENALTY, block_sizes
from tilewright.choose.cpu.roles import LANE, classify
from tilewright.choose.cpu.tiling import RegisterTiling, tiling_steps
from tilewright.core import scalar
from tilewright.core.affine import var
from tilewright.core.sizes import bound, usual
from tilewright.hardware.machine import Machine
from tilewright.kernel.directive import Directive
from tilewright.rewrite.winograd import Winograd
from tilewright.rewrite.winograd.filtering import operations
from tilewright.rewrite.winograd.problem import WinogradProblem, winograd_problems
from tilewright.steps.binding import Bind, Parallel
from tilewright.steps.loops import Distribute, Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.step import Simplify, Step
from tilewright.steps.storage import ComputeAt
from tilewright.tree.nodes import CORES, LANES


@dataclass(frozen=True, slots=True)
class _Choice:
    problem: WinogradProblem
    tiling: RegisterTiling
    block: int
    parallel: str
    cycles: float


def _largest(problem: WinogradProblem) -> dict[str, int]:
    return {name: bound(extent) for name, extent in problem.extents.items()}


def _transform_cycles(problem: WinogradProblem, machine: Machine, inverse: bool) -> float:
    """The time of one transform over the whole layer, on one thread. Each statement stands for a point of a patch."""
    extents, channel = _largest(problem), "k" if inverse else "c"
    adds = sum(operations(x, inverse) / x.points for x in problem.filters) + 1
    tensor = problem.output if inverse else problem.input
    dtype = problem.sum_type if inverse else problem.spectrum_type
    if problem.dot:
        adds *= 1.5  # integers have no multiply-add
    if inverse:
        adds += scalar.instruction_count(problem.layer.stages[0].formula.value) / 2
    sizes = {"p": extents["p"], "e": extents["e"], channel: extents[channel]}
    index = (var("p"), var("e"), var(channel))
    level = machine.resident_level(tensor.bytes)
    operands = [
        Operand.of("pixels", index, tensor.dtype.size, inverse, level=level),
        Operand.of("points", index, dtype.size, not inverse, level=machine.target.memories[-1].name),
    ]
    lanes = machine.lanes(dtype)
    cuts = [Cut("p", 1), Cut(channel, lanes), Cut("e", 1)]
    return Nest(machine.target, sizes, operands, lanes, adds).estimate(cuts, channel).cycles


def _least_cycles(problem: WinogradProblem, machine: Machine) -> float:
    """No choice of tiles and blocks is estimated below this: the transforms, and the products at full speed."""
    extents, target = _largest(problem), machine.target
    products = math.prod(extents.values()) / machine.lanes(problem.sum_type) / (problem.dot.group if problem.dot else 1)
    transforms = sum(_transform_cycles(problem, machine, inverse) for inverse in (False, True))
    weights = extents["e"] * extents["k"] * extents["c"] * problem.spectrum_type.size
    main, is_far = target.memories[0], machine.weights_level(weights - problem.kernel.bytes) == target.memories[0].name
    streaming = weights / (main.read_bandwidth or math.inf) if is_far else 0
    return (math.hypot(products / target.vector.multiply_adds, streaming) + transforms) / machine.threads


def _choices(problem: WinogradProblem, machine: Machine) -> Iterator[_Choice]:
    extents, target, lanes = _largest(problem), machine.target, machine.lanes(problem.sum_type)
    instructions, instruction = 1 if "fma" in target.vector.instructions else 2, ""
    if dot := problem.dot:
        # To the cost model, a group is one wide element.
        instructions, instruction, extents = dot.slots, dot.name, {**extents, "c": extents["c"] // dot.group}
    p, e, k, c = map(var, "pekc")
    nearest = target.memories[-1].name
    weights = machine.weights_level(4 * extents["e"] * extents["k"] * extents["c"] - problem.kernel.bytes)
    operands = [
        Operand.of("spectrum", (p, e, c), 4, level=nearest),
        Operand.of("kernel", (e, c, k), 4, packed=True, level=weights),
        Operand.of("products", (p, e, k), 4, written=True, level=nearest),
    ]
    nest = Nest(
        target, extents, operands, lanes, instructions, integers=bool(dot), usual={"p": usual(problem.extents["p"])}
    )
    # A small image fills only a part of its patches.
    work = math.prod(usual(n) / bound(n) for n in problem.output.shape)
    waste = (1 + usual(problem.extents["p"]) / extents["p"] / work) / 2
    transforms = waste * sum(_transform_cycles(problem, machine, inverse) for inverse in (False, True))

    def cuts(tiling: RegisterTiling, block: int, parallel: str = "") -> list[Cut]:
        shared = [Cut(x, size, CORES if x == parallel else "") for x, size in (("p", block), ("k", tiling.width))]
        return [*shared, Cut("e", 1), Cut("p", tiling.height), Cut("c", 1)]

    tiles = []
    for count, height in itertools.product(range(1, 5), range(1, min(MAX_ROWS, extents["p"]) + 1)):
        tiling = RegisterTiling("k", count * lanes, "p", height, inner=("k", "e", "p"), instruction=instruction)
        needed = count * height + min(count, height) + instructions
        is_useful = (count - 1) * lanes < extents["k"] and machine.suits_panels(tiling.width, extents["k"])
        if needed <= machine.tile_registers and is_useful:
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
                cycles = nest.cycles(cuts(tiling, block, parallel), "k", machine.threads, work)
                cycles += transforms * share
                if parallel == "k":
                    # Each thread transforms some of the block's patches, and then reads them all.
                    spectrum = 4 * extents["p"] * extents["e"] * extents["c"]
                    cycles += blocks * machine.target.fork + machine.crossing_cycles(
                        (spectrum + problem.output.bytes) / machine.threads / 2
                    )
                # Of blocks that cost about the same, the smaller needs less memory.
                cycles += block * extents["e"] * extents["c"] / 32
                yield _Choice(problem, tiling, min(block, extents["p"]), parallel, cycles)


def _vectorized(loop: str, label: str, lanes: int) -> list[Step]:
    if lanes == 1:
        return []
    return [Split(loop, lanes, loop, LANE, label), Distribute(LANE, label, jam=True), Bind(LANE, LANES, label)]


def _build(start: Scheduled, choice: _Choice, machine: Machine) -> Scheduled | None:
    problem, tiling = choice.problem, choice.tiling
    steps: list[Directive] = [Winograd(problem.outputs)]
    steps += [Split("p", choice.block, "ps", "p", "output"), Split("k", tiling.width, "ks", "k", "output")]
    steps += [Reorder(("ps", "ks", "p", "k"), "output"), ComputeAt("products", "ks"), ComputeAt("spectrum", "ps")]
    steps += {"": [], "p": [Parallel("ps")], "k": [Parallel("ks"), Parallel("p", "spectrum")]}[choice.parallel]
    steps += _vectorized("c", "spectrum", machine.lanes(problem.spectrum_type))
    steps += _vectorized("k", "output", machine.lanes(problem.sum_type))
    scheduled = start.attempt(*steps)
    roles = scheduled and classify(scheduled, "products")
    return roles.scheduled.attempt(*tiling_steps(roles, tiling, machine), Simplify()) if roles else None


def schedule_winograd(
    start: Scheduled, machine: Machine, direct: Candidate, tuned: Variant | None, lead: Candidate | None = None
) -> Candidate:
    """The better of the direct form and Winograd's, with the variants of both.

    Each form has weights of its own, so with a `lead` it takes the form that the lead has.
    """
    problems = winograd_problems(start.kernel, machine.target)
    if lead:
        problems = (x for x in problems if Winograd(x.outputs) in lead.scheduled.steps)
    best: dict[Variant, _Choice] = {}
    choices, fastest = list[_Choice](), direct.cycles
    for least, problem in sorted(((_least_cycles(x, machine), x) for x in problems), key=lambda pair: pair[0]):
        if lead or least < fastest or (tuned and tuned.winograd == problem.outputs):
            choices += _choices(problem, machine)
            fastest = min([fastest, *(x.cycles for x in choices)])
    for choice in sorted(choices, key=lambda x: x.cycles):
        best.setdefault(Variant(choice.tiling.height, choice.tiling.width, choice.problem.outputs), choice)
    variants = {**direct.variants, **{variant: choice.cycles for variant, choice in best.items()}}
    for variant in sorted(variants, key=lambda x: (bool(lead) and x not in best, x != tuned, variants[x])):
        if variant not in best:
            break
        if scheduled := _build(start, best[variant], machine):
            return Candidate(scheduled, best[variant].cycles, variants)
    return replace(direct, variants=variants)
