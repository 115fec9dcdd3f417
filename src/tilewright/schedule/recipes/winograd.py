"""Winograd's minimal filtering: rewrites a convolution as three nests of ordinary statements, and fuses them.

    spectrum[p, e, c] = B' input[patch p, c] B            for each patch of (m + r - 1)^2 pixels, e being its points
    products[p, e, k] = sum over c of spectrum[p, e, c] * (G kernel[k, c] G')[e]
    output[patch p, k] = epilogue(A' products[p, :, k] A)

For m = 4 and a 3x3 kernel this takes a quarter of the multiplications and four times the weights, so the cost model
chooses m, or the direct form. It changes the rounding, by about 1e-5 of the largest output, and needs `fast`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, total, var
from tilewright.core.dtypes import DType, Shape, format_shape
from tilewright.core.intervals import simplify
from tilewright.core.scalar import Const, Expr, Load, holds, select
from tilewright.cost.nest import FORK_CYCLES, Cut, Nest, Operand, resident_level
from tilewright.graph.ops.windows import Conv
from tilewright.schedule.group import Derived, Group, Scheduled, Variant
from tilewright.schedule.loops import Distribute, Parallel, Reorder, Split, Vectorize
from tilewright.schedule.recipes.anatomy import LANE, Cost, Machine, dissect
from tilewright.schedule.recipes.filtering import MAX_POINTS, Filter, kernel_transform
from tilewright.schedule.recipes.operands import reads_of, replaced
from tilewright.schedule.recipes.register_tile import MAX_ROWS, RAGGED_PENALTY, Tiling, block_sizes, tiling_steps
from tilewright.schedule.steps import Step, apply_steps
from tilewright.schedule.storage import ComputeAt
from tilewright.tree.formula import Formula, Reduction
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import CORES, REGISTERS, Assign, Buffer, Function, Loop, Node, Scope, Tile, nest
from tilewright.tree.simplify import simplify_function

MIN_CHANNELS = 8


@dataclass(frozen=True, slots=True)
class _Problem:
    group: Group
    input: Buffer
    kernel: Buffer
    output: Buffer
    filters: tuple[Filter, ...]
    """For each spatial axis."""
    pads: Shape

    @property
    def points(self) -> Shape:
        return tuple(x.points for x in self.filters)

    @property
    def grid(self) -> Shape:
        """Patches along the batch and each spatial axis."""
        return self.output.shape[0], *(
            -(-n // x.outputs) for n, x in zip(self.output.shape[2:], self.filters, strict=True)
        )

    @property
    def extents(self) -> dict[str, int]:
        return {
            "p": math.prod(self.grid),
            "e": math.prod(self.points),
            "k": self.kernel.shape[0],
            "c": self.kernel.shape[1],
        }

    def corner(self) -> list[Affine]:
        """The batch entry of patch `p`, and its first output along each axis."""
        grid = self.grid
        ranges = {"p": (0, math.prod(grid) - 1)}
        digits = [simplify(var("p") // math.prod(grid[n + 1 :]) % extent, ranges) for n, extent in enumerate(grid)]
        return [digits[0], *(digit * x.outputs for digit, x in zip(digits[1:], self.filters, strict=True))]

    def point(self, index: Sequence[Affine]) -> Affine:
        return total(i * math.prod(self.points[n + 1 :]) for n, i in enumerate(index))


@dataclass(frozen=True, slots=True)
class _Choice:
    problem: _Problem
    tiling: Tiling
    block: int
    parallel: str
    cost: Cost


def _problems(group: Group, machine: Machine) -> Iterator[_Problem]:
    stage = group.stages[0]
    op, reduction = stage.op, stage.formula.reduction
    if len(group.stages) > 1 or not isinstance(op, Conv) or group.float_mode != "fast" or not reduction:
        return
    window, buffers = op.window, group.buffers
    sources = [buffers[read.load.buffer] for read in reads_of(reduction.term)]
    plain = (
        op.groups == 1 and not op.pad_value and max(window.strides + window.dilations) == 1 and len(window.kernel) <= 2
    )
    if (
        not plain
        or len(sources) != 2
        or {x.dtype for x in sources} != {DType.F32}
        or sources[1].name not in machine.constants
    ):
        return
    epilogue = {load.buffer for load in scalar.loads(stage.formula.value)}
    if (
        min(sources[1].shape[:2]) < MIN_CHANNELS
        or not 1 < max(window.kernel) < MAX_POINTS
        or sources[1].name in epilogue
    ):
        return
    output = buffers[stage.output]
    sizes = [
        range(2, min(MAX_POINTS - taps + 1, max(extent, 2)) + 1) if taps > 1 else [1]
        for taps, extent in zip(window.kernel, output.shape[2:], strict=True)
    ]
    for outputs in itertools.product(*sizes):
        filters = tuple(map(Filter, outputs, window.kernel))
        yield _Problem(group, sources[0], sources[1], output, filters, tuple(before for before, _ in window.pads))


def _transform_cost(problem: _Problem, machine: Machine, inverse: bool) -> Cost:
    """Of one transform over the whole layer, on one thread. Each statement stands for a point of a patch."""
    extents, channel = problem.extents, "k" if inverse else "c"
    adds = sum(x.operations(inverse) / x.points for x in problem.filters) + 1
    tensor = problem.output if inverse else problem.input
    if inverse:
        adds += scalar.instruction_count(problem.group.stages[0].formula.value) / 2
    sizes = {"p": extents["p"], "e": extents["e"], channel: extents[channel]}
    index = (var("p"), var("e"), var(channel))
    level = resident_level(machine.target, tensor.bytes)
    operands = [
        Operand.of("pixels", index, 4, inverse, level=level),
        Operand.of("points", index, 4, not inverse, level=machine.target.memories[-1].name),
    ]
    lanes = machine.lanes(DType.F32)
    cuts = [Cut("p", 1), Cut(channel, lanes), Cut("e", 1)]
    return Cost.of(Nest(machine.target, sizes, operands, lanes, adds).estimate(cuts, channel))


def _choices(problem: _Problem, machine: Machine) -> Iterator[_Choice]:
    extents, target, lanes = problem.extents, machine.target, machine.lanes(DType.F32)
    p, e, k, c = map(var, "pekc")
    nearest = target.memories[-1].name
    weights = resident_level(target, 4 * extents["e"] * extents["k"] * extents["c"])
    names = [memory.name for memory in target.memories]
    operands = [
        Operand.of("spectrum", (p, e, c), 4, level=nearest),
        Operand.of(
            "kernel", (e, c, k), 4, packed=True, level=min(weights, machine.weights_level or weights, key=names.index)
        ),
        Operand.of("products", (p, e, k), 4, written=True, level=nearest),
    ]
    nest = Nest(target, extents, operands, lanes, 1 if "fma" in target.vector.instructions else 2)
    forward, inverse = (_transform_cost(problem, machine, backward) for backward in (False, True))

    def cuts(tiling: Tiling, block: int, parallel: str = "") -> list[Cut]:
        shared = [Cut("p", block, CORES * (parallel == "p")), Cut("k", tiling.width, CORES * (parallel == "k"))]
        return [*shared, Cut("e", 1), Cut("p", tiling.height), Cut("c", 1)]

    tiles = []
    for count, height in itertools.product(range(1, 5), range(1, min(MAX_ROWS, extents["p"]) + 1)):
        tiling = Tiling("k", count * lanes, "p", height, inner=("k", "e", "p"))
        if count * (height + 1) < target.vector.registers and (count - 1) * lanes < extents["k"]:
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


def _passes(
    name: str, problem: _Problem, source: Expr, inverse: bool, sink: Assign, guard: Expr | None = None
) -> Scope:
    """Transforms one patch, an axis at a time. `source` and `sink` are in terms of the loops `i` and `j`."""
    loops, label = "ij"[: len(problem.filters)], sink.label
    before = [x.points for x in problem.filters]
    after = [x.outputs if inverse else x.points for x in problem.filters]
    nodes: list[Node] = []
    buffers: list[Buffer] = []
    for position, one in enumerate(problem.filters):
        along, shape = loops[position], (*after[: position + 1], *before[position + 1 :])
        across = [Loop(x, affine(0), affine(n), unroll=True) for x, n in zip(loops, shape, strict=True) if x != along]
        line = Buffer("line", DType.F32, (one.points,), level=REGISTERS)
        steps: list[Node] = []
        values = [scalar.substitute(source, {along: affine(n)}) for n in range(one.points)]
        if position == 0:
            steps.append(
                Tile(
                    (Loop(along, affine(0), affine(one.points), unroll=True),),
                    Assign(line.at(var(along)), source, label=label),
                )
            )
            values = [line.at(n) for n in range(one.points)]
        results = one.transform(values, inverse)
        local = [line] if position == 0 else []
        if position < len(loops) - 1:
            buffers.append(Buffer(name, DType.F32, shape, level=REGISTERS))
            source = buffers[-1].at(*map(var, loops))
            targets = (scalar.substitute(source, {along: affine(n)}) for n in range(len(results)))
            steps += [
                Assign(x, value, label=label) for x, value in zip(targets, results, strict=True) if isinstance(x, Load)
            ]
        else:
            local.append(Buffer("row", DType.F32, (len(results),), level=REGISTERS))
            steps += [Assign(local[-1].at(n), value, label=label) for n, value in enumerate(results)]
            store = replace(sink, value=replaced(sink.value, _RESULT, local[-1].at(var(along))))
            steps.append(
                Tile((Loop(along, affine(0), affine(len(results)), unroll=True),), Scope((store,), guard=guard))
            )
        nodes.append(nest(across, Scope(tuple(steps), tuple(local))))
    return Scope(tuple(nodes), tuple(buffers))


_RESULT = Load("sum", (), DType.F32)


def _plain(problem: _Problem) -> Function:
    extents, stage = problem.extents, problem.group.stages[0]
    patches, points, filters, channels = (extents[name] for name in "pekc")
    # Rows that are a multiple of 512 bytes apart would share a few cache sets.
    pitch = channels + 16 * (channels % 128 == 0)
    shape = (patches, points, channels)
    spectrum = Buffer("spectrum", DType.F32, shape, replace(Layout.ordered(shape), shape=(patches, points, pitch)))
    products = Buffer("products", DType.F32, (patches, points, filters))
    kernel = Buffer(problem.kernel.name, DType.F32, (points, channels, filters))
    p, e, k, c = map(var, "pekc")
    batch, *corner = problem.corner()
    within = [var(name) for name in "ij"[: len(corner)]]

    pixel = [first + i - pad for first, i, pad in zip(corner, within, problem.pads, strict=True)]
    inside = holds(*(edge for i, n in zip(pixel, problem.input.shape[2:], strict=True) for edge in (i, n - 1 - i)))
    source = select(inside, problem.input.at(batch, c, *pixel), Const(0, DType.F32))
    sink = Assign(spectrum.at(p, problem.point(within), c), _RESULT, label="spectrum", injective=True)
    forward = Tile(
        (Loop.over("p", patches), Loop.over("c", channels)),
        _passes("patch", problem, source, False, sink),
        note="Transform each patch of the input.",
    )

    reduction = Reduction("add", (("c", channels),), spectrum.at(p, e, c) * kernel.at(e, c, k))
    product = Formula((("e", points), ("p", patches), ("k", filters)), (p, e, k), reduction.result, reduction).nest(
        products
    )
    assert isinstance(product, Tile)

    pixel = [first + i for first, i in zip(corner, within, strict=True)]
    names = [name for name, _ in stage.formula.axes]
    epilogue = scalar.substitute(stage.formula.value, dict(zip(names, (batch, k, *pixel), strict=True)))
    sink = Assign(problem.output.at(batch, k, *pixel), epilogue, label="output", injective=True)
    inside = holds(*(n - 1 - i for i, n in zip(pixel, problem.output.shape[2:], strict=True)))
    body = _passes("patch", problem, products.at(p, problem.point(within), k), True, sink, inside)
    backward = Tile((Loop.over("p", patches), Loop.over("k", filters)), body)

    parameters = tuple(kernel if x.name == kernel.name else x for x in problem.group.parameters)
    nests = (forward, replace(product, note="Multiply point by point, summing over the channels."), backward)
    return Function("layer", parameters, Scope(nests, (spectrum, products)))


def _vectorized(loop: str, label: str, lanes: int) -> list[Step]:
    return [Split(loop, lanes, loop, LANE, label), Distribute(LANE, label, jam=True), Vectorize(LANE, label)] * (
        lanes > 1
    )


def _build(choice: _Choice, machine: Machine) -> Scheduled:
    problem, tiling, lanes = choice.problem, choice.tiling, machine.lanes(DType.F32)
    steps: list[Step] = [Split("p", choice.block, "ps", "p", "output"), Split("k", tiling.width, "ks", "k", "output")]
    steps += [Reorder(("ps", "ks", "p", "k"), "output"), ComputeAt("products", "ks"), ComputeAt("spectrum", "ps")]
    shared = {"": [], "p": [Parallel("ps")], "k": [Parallel("ks"), Parallel("p", "spectrum")]}[choice.parallel]
    steps += [*shared, *_vectorized("c", "spectrum", lanes), *_vectorized("k", "output", lanes)]
    function = apply_steps(_plain(problem), steps)
    anatomy = dissect(function, "products")
    assert anatomy
    function = simplify_function(apply_steps(function, tiling_steps(anatomy, tiling, machine)))
    tile, kernel = (format_shape(tuple(getattr(x, field) for x in problem.filters)) for field in ("outputs", "taps"))
    threads = {"": "", "p": ", blocks on threads", "k": ", filters on threads"}[choice.parallel]
    description = (
        f"Schedule: Winograd F({tile}, {kernel}) on {problem.extents['p']} patches in blocks of {choice.block}, "
        f"tiles of {tiling.height} patches x {min(tiling.width, problem.extents['k'])} filters in registers{threads}."
    )
    derived = {problem.kernel.name: Derived(problem.kernel.name, kernel_transform(problem.filters))}
    cost = choice.cost
    return Scheduled(
        function, description, cost.cycles, cost.compute, cost.bottleneck, math.prod(problem.extents.values()), derived
    )


def schedule_winograd(group: Group, machine: Machine, direct: Scheduled) -> Scheduled:
    """The better of the direct form and Winograd's, with the candidates of both."""
    choices = (choice for problem in _problems(group, machine) for choice in _choices(problem, machine))
    best: dict[Variant, _Choice] = {}
    for choice in sorted(choices, key=lambda choice: choice.cost.cycles):
        outputs = tuple(one.outputs for one in choice.problem.filters)
        best.setdefault(Variant(choice.tiling.height, choice.tiling.width, outputs), choice)
    variants = {**direct.variants, **{variant: choice.cost.cycles for variant, choice in best.items()}}
    wanted = machine.variant if machine.variant in variants else min(variants, key=variants.__getitem__, default=None)
    return replace(_build(best[wanted], machine) if wanted in best else direct, variants=variants)
