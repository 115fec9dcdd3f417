"""The steps that each method of `Schedule` stands for, on one function and target."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from tilewright.core.affine import Affine, affine, var
from tilewright.core.diagnostics import suggest
from tilewright.core.intervals import interval
from tilewright.core.names import Namer
from tilewright.core.scalar import holds
from tilewright.hardware.target import Target
from tilewright.steps.loops import Distribute, Parallel, Peel, Split, Unroll, Vectorize, trip_count
from tilewright.steps.schedule import DOCS, MAX_SIZE, MAX_UNROLL, Directive
from tilewright.steps.step import ScheduleError, Step, change_loops, find_sites
from tilewright.steps.storage import ComputeAt, StageBuffer
from tilewright.steps.transforms import Fuse, Permute, Reverse, Scale, Shift, Sink, Skew, StripMine
from tilewright.tree import traversal
from tilewright.tree.nodes import REGISTERS, Buffer, Function, Loop
from tilewright.tree.regions import accesses, ranges_inside

MAX_STAGED_BYTES = 1 << 31
CHANGE_STORAGE = ("stage", "compute_at")
"""These add or repeat statements, so later steps are checked against their result instead of the original."""

_DIRECT: dict[str, Callable[..., Step]] = {
    "split": Split,
    "reverse": Reverse,
    "skew": Skew,
    "scale": Scale,
    "shift": Shift,
    "fuse": Fuse,
    "distribute": Distribute,
    "parallel": Parallel,
}


def steps_of(directive: Directive, function: Function, target: Target) -> Sequence[Step]:
    options = dict(directive.options)
    of = options.pop("of", "")
    match directive.method, directive.arguments:
        case "reorder", loops:
            return [Permute(loops, of)]
        case "tile", given:
            return _tile(given[0] if given else options, function, of)
        case "vectorize", (loop, *lanes):
            return _vectorize(function, target, loop, lanes, of)
        case "unroll", (loop, factor):
            inner = _fresh(function, f"{loop}_inner")
            return [Split(loop, factor, loop, inner, of), Peel(inner, of), Unroll(inner, of)]
        case "unroll", (loop,):
            for site in find_sites(function, loop, of):
                if interval(trip_count(site.loop), ranges_inside(site.before, site.ranges))[1] > MAX_UNROLL:
                    what = f"{loop} can run more often than the limit of {MAX_UNROLL} for unrolling"
                    raise ScheduleError(what, remedy="Give a factor.")
            return [Unroll(loop, of)]
        case "stage", (array, loop):
            return [_stage(function, target, array, loop, of, **options)]
        case "compute_at", (array, loop):
            return [_compute_at(function, array, loop, of)]
    return [_DIRECT[directive.method](*directive.arguments, **dict(directive.options))]


def _fresh(function: Function, wanted: str) -> str:
    loops = (loop.name for _, around in traversal.leaves(function.body) for loop in around)
    return Namer([*loops, *traversal.declarations(function)])(wanted)


def _tile(sizes: dict[str, int], function: Function, of: str) -> list[Step]:
    names = {loop: f"{loop}_tile" for loop in sizes}
    steps: list[Step] = [StripMine(loop, size, names[loop], of) for loop, size in sizes.items()]
    return steps if len(sizes) == 1 else [*steps, Permute((*names.values(), *sizes), of)]


def _vectorize(function: Function, target: Target, loop: str, lanes: Sequence[int], of: str) -> list[Step]:
    change_loops(function, loop, of, lambda site: site.tile)
    types = (access.element.dtype for site in find_sites(function, loop, of) for access in accesses(site.tile))
    width = lanes[0] if lanes else max(2, min(map(target.vector.lanes, types), default=2))
    lane = _fresh(function, f"{loop}_lane")
    return [Split(loop, width, loop, lane, of), Vectorize(lane, of), Peel(lane, of), Sink(lane)]


def _compute_at(function: Function, array: str, loop: str, of: str) -> Step:
    if array in {buffer.name for buffer in function.parameters}:
        remedy = "Make it local, with np.empty inside the function, or use fuse."
        raise ScheduleError(f"{array} is a parameter, so all of it must be stored", remedy=remedy)
    step = ComputeAt(array, loop, of)
    step.rewrite(function)
    if conflict := step.conflict(function):
        raise ScheduleError(f"{array} cannot be computed later: {conflict}")
    return step


def _stage(
    function: Function,
    target: Target,
    array: str,
    loop: str,
    of: str,
    memory: str = "",
    layout: str = "",
    name: str = "",
) -> Step:
    memories = {level.name.lower(): level for level in target.memories}
    if memory and memory.lower() not in (*memories, REGISTERS):
        known = [*(level.name for level in target.memories), REGISTERS]
        raise ScheduleError(f"the target {target.name} has no memory {memory!r}", remedy=suggest(memory, known))
    chosen = memories.get(memory.lower())
    # A cache cannot be addressed: a buffer that is small enough, and in use, stays there.
    level = chosen.name if chosen and chosen.kind == "scratchpad" else REGISTERS * (memory.lower() == REGISTERS)
    rank = len(buffer.shape) if (buffer := traversal.declarations(function).get(array)) else 0
    indices = _layout(layout, rank) if layout and buffer else None
    step = StageBuffer(array, loop, name or _fresh(function, f"{array}_staged"), indices, level, of)
    in_registers = target.vector.registers * max(target.vector.bytes, 8)
    limit = in_registers if level == REGISTERS else chosen.size if chosen else None
    for staged in traversal.local_buffers(step.rewrite(function).body):
        if staged.name == step.name:
            _check_fit(staged, memory, limit)
    return step


def _check_fit(buffer: Buffer, memory: str, capacity: int | None) -> None:
    from tilewright.tree.polyhedra import Space

    if buffer.bytes > (limit := capacity or MAX_STAGED_BYTES):
        what = f"{buffer.name} takes {buffer.bytes} bytes, over the limit of {limit} for {memory or 'a staged buffer'}"
        raise ScheduleError(what, remedy="Stage it at an inner loop, or make the tiles smaller.")
    if buffer.layout:
        space = Space().inside(*(Loop.over(f"d{axis}", extent) for axis, extent in enumerate(buffer.shape)))
        below = (not space.where(holds(-index - 1)).points().is_empty() for index in buffer.layout.indices)
        if any(below) or not space.mapping(buffer.layout.indices).intersect_domain(space.points()).is_injective():
            what = f"the layout {buffer.layout} does not give each element of {buffer.name} a place of its own"
            raise ScheduleError(what, remedy="Use every axis, and pair each // with its %.")


def _layout(text: str, rank: int) -> tuple[Affine, ...]:
    def index(node: ast.expr) -> Affine:
        match node:
            case ast.Name(name) if name in {f"d{axis}" for axis in range(rank)}:
                return var(name)
            case ast.Constant(int(value)) if value <= MAX_SIZE:
                return affine(value)
            case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
                return index(left) + index(right) * (1 if isinstance(op, ast.Add) else -1)
            case ast.BinOp(ast.Constant() as left, ast.Mult(), right) | ast.BinOp(
                right, ast.Mult(), ast.Constant() as left
            ):
                return index(right) * index(left).offset
            case ast.BinOp(left, ast.FloorDiv() | ast.Mod() as op, ast.Constant() as right):
                divisor = index(right).offset
                return index(left) % divisor if isinstance(op, ast.Mod) else index(left) // divisor
        raise ValueError

    try:
        whole = ast.parse(text.strip(), mode="eval").body
        return tuple(map(index, whole.elts if isinstance(whole, ast.Tuple) else [whole]))
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        remedy = f'Write it in the axes d0 to d{rank - 1}, as in "d1 // 8, d0, d1 % 8".'
        raise ScheduleError(f"cannot read the layout {text!r}", remedy=remedy, docs=DOCS) from None
