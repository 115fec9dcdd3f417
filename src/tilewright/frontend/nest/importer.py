"""From a Python function and examples of its arguments to a checked tree function."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from tilewright.core import scalar
from tilewright.core.checks import has_checks
from tilewright.core.diagnostics import Origin, TilewrightError
from tilewright.core.names import Namer
from tilewright.core.scalar import Checked, Expr
from tilewright.frontend.nest.arguments import Arguments, bind_arguments
from tilewright.frontend.nest.proofs import CheckName, doubtful_checks
from tilewright.frontend.nest.scalars import declare_scalars
from tilewright.frontend.nest.source import DOCS, NestSource, source_of
from tilewright.frontend.nest.statements import Facts, Translator
from tilewright.frontend.nest.wide_indices import widen_indices
from tilewright.tree import traversal
from tilewright.tree.labels import label_statements
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, FloatMode, Function, Node, Require, Scope, Tile, sequence

MAX_STATEMENTS = 2000
MAX_SYMBOL = 1 << 24
"""For a run-time integer that no larger array bounds. It leaves room to skew a loop within 32 bits."""


def import_nest(
    function: Callable[..., object] | NestSource,
    inputs: Mapping[str, object] | None = None,
    consts: Mapping[str, object] | None = None,
    float_mode: FloatMode = "exact",
) -> Function:
    """The parameters are the Python function's, in order, without the scalars in `consts`.

    `inputs` has an example of each array. An array in `consts` stays a parameter, which may not be written.
    """
    from tilewright.frontend.nest.safety import check_safety  # these import islpy
    from tilewright.tree.polyhedra import limited_effort

    source = function if isinstance(function, NestSource) else source_of(function)
    origin = source.origin(source.definition)
    if sum(isinstance(node, ast.stmt) for node in ast.walk(source.definition)) > MAX_STATEMENTS:
        raise TilewrightError(f"{source.name} is longer than the limit of {MAX_STATEMENTS} statements", origin)
    arguments = bind_arguments(source, inputs or {}, consts or {})
    translator, nodes = _translate(source, arguments, float_mode)
    # A statement that is refused sets nothing, so unset reads count only when nothing else is wrong.
    if problems := translator.problems or translator.unset_reads:
        raise TilewrightError(problems)
    limit = max([MAX_SYMBOL, *(extent for buffer in arguments.parameters for extent in buffer.shape)])
    widest = tuple(
        (b.name, (max(-limit, int(b.dtype.lowest)), min(limit, int(b.dtype.highest))))
        for b in arguments.parameters
        if b.name in arguments.integers
    )
    with limited_effort(f"checking the subscripts of {source.name}"):
        symbols, tests = check_safety(translator.seen, widest, arguments.integers)
    body: Node = Scope(tuple(nodes))
    if any(isinstance(node, Assign) and has_checks(node.value) for node in traversal.walk(body)):
        # Translating again leaves no trace of the checks that were proven, such as scalars that only they read.
        doubtful = doubtful_checks(body, {buffer.name for buffer in arguments.parameters}, dict(symbols))
        translator, nodes = _translate(source, arguments, float_mode, doubtful)
    nodes = [widen_indices(node, dict(symbols)) for node in nodes]
    body = _declare(nodes, arguments.parameters, translator.arrays)
    written = traversal.written_buffers(body) & source.parameters.keys()
    if frozen := sorted(written & (consts or {}).keys()):
        raise TilewrightError(f"{frozen[0]} is in consts, but {source.name} writes it", origin, "Pass it as an input.")
    if not written:
        remedy = "Write the results into an array that is a parameter."
        raise TilewrightError(f"{source.name} writes none of its arrays", origin, remedy, DOCS)
    body, origins = traversal.rewrite(sequence(*tests, body), _without_folders), (_in_file(origin),)
    return label_statements(Function(source.name, tuple(arguments.parameters), body, symbols, origin=origins))


def _in_file(origin: Origin) -> Origin:
    return replace(origin, file=PurePath(origin.file).name)


def _without_folders(node: Node) -> Node:
    """The generated code and the reports are handed on, so they name the source's file but not where it is kept."""

    def rule(part: Expr) -> Expr:
        return replace(part, origin=_in_file(part.origin)) if isinstance(part, Checked) else part

    if not isinstance(node, Assign | Require):
        return node
    node = replace(node, origin=tuple(map(_in_file, node.origin)))
    return traversal.map_own_expressions(node, lambda expr: scalar.rewrite(expr, rule))


def _translate(
    source: NestSource, arguments: Arguments, mode: FloatMode, wanted: Collection[CheckName] | None = None
) -> tuple[Translator, list[Node]]:
    facts = Facts()
    while True:
        before = Facts(set(facts.slots), dict(facts.loop_heads))
        translator = Translator(source, arguments.state, facts, mode, wanted)
        nodes = translator.translate()
        facts.slots |= traversal.read_buffers(Scope(tuple(nodes)))
        if facts == before:
            return translator, nodes


def _declare(nodes: Sequence[Node], parameters: Sequence[Buffer], arrays: Sequence[Buffer]) -> Node:
    """Declares the local arrays and scalars, under the user's names as far as those are distinct."""
    everything = list(traversal.walk(Scope(tuple(nodes))))
    declared = {buffer.name for buffer in (*parameters, *arrays)}
    slots = {
        node.target.buffer: Buffer(node.target.buffer, node.target.dtype, (), level=REGISTERS)
        for node in everything
        if isinstance(node, Assign) and node.target.buffer not in declared
    }
    body = declare_scalars(nodes, list(slots.values()))
    if arrays:
        is_bare = isinstance(body, Scope) and body == Scope(body.children)
        body = Scope(traversal.children(body) if is_bare else (body,), tuple(arrays))
    loops = (loop.name for node in everything if isinstance(node, Tile) for loop in node.loops)
    namer = Namer([*loops, *(buffer.name for buffer in parameters)])
    used = dict.fromkeys(buffer.name for buffer in traversal.local_buffers(body))
    return traversal.rename_buffers(body, {name: namer(name.partition(":")[0]) for name in used})
