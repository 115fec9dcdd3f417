"""Makes a workload of a loop nest, by giving each of its statements a nest of its own.

for m, l:                               acc[m, l] += A[m, k] * B[k, l]
    acc = 0                     =>      C[m, l] = exp(acc[m, l])
    for k: acc += A[m, k] * B[k, l]
    C[m, l] = exp(acc)
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.checks import has_checks
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.names import Namer
from tilewright.core.scalar import Load
from tilewright.frontend.mapping.versions import assemble
from tilewright.kernel.workload import Workload, WorkloadStatement
from tilewright.tree.formula import Axes
from tilewright.tree.nodes import Assign, Block, Buffer, Function, Node, Scope, Tile
from tilewright.tree.traversal import map_loads, reads, substitute, walk, writes, written_buffers

_Loops = tuple[tuple[str, int, int], ...]
"""Each with its extent, and a number that tells it from other loops of that name."""


def nest_workload(function: Function) -> Workload:
    tensors = {buffer.name: buffer for buffer in function.parameters}
    namer, numbers = Namer(tensors), itertools.count()

    def refuse(what: str, node: Node | WorkloadStatement, remedy: str = "") -> TilewrightError:
        parts = [node] if isinstance(node, WorkloadStatement) else walk(node)
        origins = [origin for part in parts for origin in getattr(part, "origin", ())]
        remedy = remedy or "Compile it without a mapping, which takes any affine nest."
        return TilewrightError(
            f"this cannot be mapped: {what}", origins[0] if origins else function.name, remedy, "docs/mappings.md"
        )

    for node in walk(function.body):
        if isinstance(node, Block) or any(map(has_checks, (*reads(node), *writes(node)))):
            raise refuse("its control or a subscript depends on data", node)

    def visit(node: Node, loops: _Loops) -> Iterator[tuple[WorkloadStatement, _Loops]]:
        match node:
            case Tile((loop, *rest), body):
                if loop.start.terms or loop.extent is None:
                    remedy = "Pin it with --const." if loop.stop.variables & dict(function.symbols).keys() else ""
                    raise refuse(f"the bounds of {loop.name} are not constant", node, remedy)
                inner = substitute(
                    replace(node, loops=tuple(rest)), {loop.name: loop.start + var(loop.name) * loop.step}
                )
                yield from visit(inner, (*loops, (loop.name, loop.extent, next(numbers)))) if loop.extent else ()
            case Tile(body=body):
                yield from visit(body, loops)
            case Scope(children, buffers, None):
                # A local has a new value in each iteration, so it gains an axis for each loop around it.
                names = {buffer.name: namer(buffer.name) for buffer in buffers}
                outer = tuple(var(name) for name, _, _ in loops)
                for buffer in buffers:
                    tensors[names[buffer.name]] = Buffer(
                        names[buffer.name], buffer.dtype, (*(n for _, n, _ in loops), *buffer.shape)
                    )
                for child in children:
                    yield from visit(map_loads(child, lambda x: _widened(x, names, outer)), loops)
            case Assign(target, value, combiner):
                linear = all(
                    isinstance(x, Affine) and all(isinstance(a, str) for a, _ in x.terms) for x in target.indices
                )
                axes: Axes = tuple((name, extent) for name, extent, _ in loops)
                if not linear or not scalar.variables(value) | scalar.variables(target) <= dict(axes).keys():
                    raise refuse("a subscript is not a sum of the loops' variables", node)
                statement = WorkloadStatement("", axes, target, value, combiner, node.origin)
                if combiner and not statement.reduced:
                    statement = replace(statement, value=scalar.apply(combiner, target, value), combiner="")
                if any(x.buffer == target.buffer and (x != target or statement.reduced) for x in statement.loads):
                    raise refuse(f"it reads elements of {target.buffer} that other iterations write", node)
                yield statement, loops
            case _:
                raise refuse("it runs under a condition", node)

    found = list(visit(function.body, ()))
    for (first, outer), (second, inner) in itertools.combinations(found, 2):
        for name, extent, _ in (loop for loop in outer if loop in inner):
            if extent > 1 and (tensor := _carried(first, second, name)):
                raise refuse(f"the loop over {name} carries {tensor} from one statement to another", second)
    if not found:
        raise refuse("it has no statement", function.body)
    parameters = [buffer.name for buffer in function.parameters]
    outputs = written_buffers(function.body).intersection(parameters)
    return assemble(function.name, [statement for statement, _ in found], tensors, outputs, parameters)


def _widened(load: Load, names: Mapping[str, str], outer: tuple[Affine, ...]) -> Load:
    return Load(names[load.buffer], (*outer, *load.indices), load.dtype) if load.buffer in names else load


def _carried(first: WorkloadStatement, second: WorkloadStatement, loop: str) -> str:
    """A tensor that the two might share between different iterations of a loop around both."""
    pairs = [(first.target, x) for x in (*second.loads, second.target)] + [(second.target, x) for x in first.loads]
    for written, other in pairs:
        if written.buffer == other.buffer and not any(
            a == b and isinstance(a, Affine) and a.variables == {loop}
            for a, b in zip(written.indices, other.indices, strict=True)
        ):
            return written.buffer
    return ""
