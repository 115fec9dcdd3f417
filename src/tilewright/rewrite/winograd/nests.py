"""The three nests of minimal filtering, before they are scheduled."""

from __future__ import annotations

from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import affine, var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, Load, cast, holds, select
from tilewright.core.sizes import bound
from tilewright.kernel.reads import replaced
from tilewright.rewrite.input_sums import GROUP
from tilewright.rewrite.winograd.filtering import divide_gain
from tilewright.rewrite.winograd.problem import WinogradProblem
from tilewright.tree.formula import Formula, Reduction
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Function, Loop, Node, Scope, Tile, nest

_WITHIN = "ijl"
"""The loops along the axes of a patch."""


def _passes(
    name: str, problem: WinogradProblem, source: Expr, inverse: bool, sink: Assign, guard: Expr | None = None
) -> Scope:
    """Transforms one patch, an axis at a time. `source` and `sink` are in terms of the loops within it."""
    loops, label = _WITHIN[: len(problem.filters)], sink.label
    before = [x.points if inverse else x.inputs for x in problem.filters]
    after = [x.outputs if inverse else x.points for x in problem.filters]
    dtype = source.dtype
    nodes: list[Node] = []
    buffers: list[Buffer] = []
    for position, one in enumerate(problem.filters):
        along, shape = loops[position], (*after[: position + 1], *before[position + 1 :])
        across = [Loop(x, affine(0), affine(n), unroll=True) for x, n in zip(loops, shape, strict=True) if x != along]
        line = Buffer("line", dtype, (before[position],), level=REGISTERS)
        steps: list[Node] = []
        values = [scalar.substitute(source, {along: affine(n)}) for n in range(before[position])]
        if position == 0:
            steps.append(
                Tile(
                    (Loop(along, affine(0), affine(before[position]), unroll=True),),
                    Assign(line.at(var(along)), source, label=label),
                )
            )
            values = [line.at(n) for n in range(before[position])]
        results = one.transform(values, inverse)
        local = [line] if position == 0 else []
        if position < len(loops) - 1:
            buffers.append(Buffer(f"{name}_{position + 1}" if position else name, dtype, shape, level=REGISTERS))
            source = buffers[-1].at(*map(var, loops))
            targets = (scalar.substitute(source, {along: affine(n)}) for n in range(len(results)))
            steps += [
                Assign(x, value, label=label) for x, value in zip(targets, results, strict=True) if isinstance(x, Load)
            ]
        else:
            local.append(Buffer("row", dtype, (len(results),), level=REGISTERS))
            steps += [Assign(local[-1].at(n), value, label=label) for n, value in enumerate(results)]
            store = replace(sink, value=replaced(sink.value, _result(dtype), local[-1].at(var(along))))
            steps.append(
                Tile((Loop(along, affine(0), affine(len(results)), unroll=True),), Scope((store,), guard=guard))
            )
        nodes.append(nest(across, Scope(tuple(steps), tuple(local))))
    return Scope(tuple(nodes), tuple(buffers))


def _result(dtype: DType) -> Load:
    """Stands for a transformed value in the statement that stores it."""
    return Load("transformed", (), dtype)


def plain_nests(problem: WinogradProblem) -> Function:
    extents, stage = problem.extents, problem.layer.stages[0]
    patches, points, filters, channels = (extents[name] for name in "pekc")
    # Rows that are a multiple of 512 bytes apart would share a few cache sets.
    narrow, wide = problem.spectrum_type, problem.sum_type
    pitch = channels + 64 // narrow.size * (channels * narrow.size % 512 == 0)
    shape = (patches, points, channels)
    spectrum = Buffer("spectrum", narrow, shape, replace(Layout.ordered(shape), shape=(bound(patches), points, pitch)))
    products = Buffer("products", wide, (patches, points, filters))
    p, e, k, c = map(var, "pekc")
    batch, *corner = problem.corner()
    within = [var(name) for name in _WITHIN[: len(corner)]]
    place = [first + i * gap for first, i, gap in zip(corner, within, problem.dilations, strict=True)]

    axes = zip(place, corner, problem.filters, problem.pads, strict=True)
    pixel = [i + first * (one.stride - 1) - pad for i, first, one, pad in axes]
    inside = holds(*(edge for i, n in zip(pixel, problem.input.shape[2:], strict=True) for edge in (i, n - 1 - i)))
    source = select(inside, cast(problem.input.at(batch, c, *pixel), narrow), cast(problem.fill, narrow))
    sink = Assign(spectrum.at(p, problem.point(within), c), _result(narrow), label="spectrum", injective=True)
    forward = Tile(
        (Loop.over("p", patches), Loop.over("c", channels)),
        _passes("patch", problem, source, False, sink),
        note="Transform each patch of the input.",
    )

    if problem.dot:
        size, part = problem.dot.group, var(GROUP)
        kernel = Buffer(problem.kernel.name, narrow, (points, channels // size, filters, size), constant=True)
        term = cast(spectrum.at(p, e, c * size + part), wide) * cast(kernel.at(e, c, k, part), wide)
        reduction = Reduction("add", (("c", channels // size), (GROUP, size)), term)
    else:
        kernel = Buffer(problem.kernel.name, narrow, (points, channels, filters), constant=True)
        reduction = Reduction("add", (("c", channels),), spectrum.at(p, e, c) * kernel.at(e, c, k))
    product = Formula((("e", points), ("p", patches), ("k", filters)), (p, e, k), reduction.result, reduction).nest(
        products
    )
    assert isinstance(product, Tile)

    names = [name for name, _ in stage.formula.axes]
    epilogue = replaced(stage.formula.value, reduction.result, divide_gain(_result(wide), problem.filters))
    epilogue = scalar.substitute(epilogue, dict(zip(names, (batch, k, *place), strict=True)))
    sink = Assign(problem.output.at(batch, k, *place), epilogue, label="output", injective=True)
    inside = holds(*(n - 1 - i for i, n in zip(place, problem.output.shape[2:], strict=True)))
    body = _passes("patch", problem, products.at(p, problem.point(within), k), True, sink, inside)
    backward = Tile((Loop.over("p", patches), Loop.over("k", filters)), body)

    parameters = tuple(kernel if x.name == kernel.name else x for x in problem.layer.parameters)
    nests = (forward, replace(product, note="Multiply point by point, summing over the channels."), backward)
    return Function("layer", parameters, Scope(nests, (spectrum, products)))
