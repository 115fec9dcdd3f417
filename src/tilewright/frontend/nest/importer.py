"""Turns a Python function and examples of its arguments into a checked tree function."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from tilewright.core import scalar
from tilewright.core.checks import has_checks
from tilewright.core.diagnostics import Origin, TilewrightError
from tilewright.core.dtypes import Array
from tilewright.core.names import Namer
from tilewright.core.scalar import Checked, Expr
from tilewright.frontend.nest.arguments import Arguments, bind_arguments
from tilewright.frontend.nest.facts import Facts
from tilewright.frontend.nest.flat_arrays import with_rows
from tilewright.frontend.nest.hoisted_checks import hoist_checks
from tilewright.frontend.nest.loops import Translator
from tilewright.frontend.nest.proofs import doubtful_checks
from tilewright.frontend.nest.results import Result, deliver_to_ports
from tilewright.frontend.nest.scalars import declare_scalars
from tilewright.frontend.nest.source import DOCS, NestSource, source_of
from tilewright.frontend.nest.statements import Deliver
from tilewright.frontend.nest.wide_indices import widen_indices
from tilewright.tree import traversal
from tilewright.tree.labels import label_statements
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, FloatMode, Function, Node, Require, Scope, Tile, sequence

MAX_STATEMENTS = 2000
MAX_PASSES = 200


@dataclass(frozen=True, slots=True)
class Translation:
    function: Function
    """Its parameters are those of the arguments, and then the outputs of the translator."""
    translator: Translator
    """The last pass."""
    will_fail: bool
    """Whether Python raises an error for the examples, unless the function ends sooner."""
    is_large: bool
    """Whether the sizes of the examples leave no room to skew the loops."""


@dataclass(frozen=True, slots=True)
class ImportedNest:
    function: Function
    tables: Mapping[str, Array]
    """The values of the parameters that stand for global arrays."""
    results: tuple[str, ...]
    """The parameters that hold what the function returns."""
    complex_ports: frozenset[str]
    """The parameters whose last axis holds the parts of complex numbers."""


def import_nest(
    function: Callable[..., object] | NestSource,
    inputs: Mapping[str, object] | None = None,
    consts: Mapping[str, object] | None = None,
    float_mode: FloatMode = "exact",
) -> Function:
    return import_with_ports(function, inputs, consts, float_mode).function


def import_with_ports(
    function: Callable[..., object] | NestSource,
    inputs: Mapping[str, object] | None = None,
    consts: Mapping[str, object] | None = None,
    float_mode: FloatMode = "exact",
) -> ImportedNest:
    """The parameters are the Python function's without the scalars in `consts`, then its tables, and then its results.

    `inputs` has an example of each array. An array in `consts` stays a parameter, which may not be written.
    """
    source = function if isinstance(function, NestSource) else source_of(function)
    origin, arguments = source.origin(source.definition), bind_arguments(source, inputs or {}, consts or {})
    done = translate(source, arguments, float_mode, deliver_to_ports)
    written = traversal.written_buffers(done.function.body) & {buffer.name for buffer in done.function.parameters}
    if frozen := sorted(written & (consts or {}).keys()):
        raise TilewrightError(f"{frozen[0]} is in consts, but {source.name} writes it", origin, "Pass it as an input.")
    if not written:
        remedy = "Return the results, or write them into an array that is a parameter."
        raise TilewrightError(f"{source.name} returns nothing, and writes none of its arrays", origin, remedy, DOCS)
    results = done.translator.facts.results
    ports = {name for name, x in results.items() if isinstance(x, Result) and x.dtype.kind == "c"}
    ports |= {name for name, x in arguments.meanings.items() if hasattr(x, "imag") or getattr(x, "is_complex", False)}
    return ImportedNest(done.function, arguments.tables, tuple(done.translator.outputs.values()), frozenset(ports))


def translate(source: NestSource, arguments: Arguments, mode: FloatMode, deliver: Deliver) -> Translation:
    from tilewright.frontend.nest.safety import check_fixed, check_open  # these import islpy
    from tilewright.tree.polyhedra import limited_effort

    origin = source.origin(source.definition)
    if sum(isinstance(node, ast.stmt) for node in ast.walk(source.definition)) > MAX_STATEMENTS:
        raise TilewrightError(f"{source.name} is longer than the limit of {MAX_STATEMENTS} statements", origin)

    def settle(facts: Facts) -> tuple[Translator, list[Node]]:
        for _ in range(MAX_PASSES):
            before = facts.summary(), len(arguments.buffers)
            translator = Translator(source, arguments, facts, mode, deliver)
            nodes = translator.translate()
            facts.slots |= traversal.read_buffers(Scope(tuple(nodes)))
            if (facts.summary(), len(arguments.buffers)) == before:
                break
        else:
            what = f"the variables of {source.name} do not settle within the limit of {MAX_PASSES} passes"
            raise TilewrightError(what, origin)
        # A statement that is refused sets nothing, so unset reads count only when nothing else is wrong.
        if problems := translator.problems or translator.unset_reads:
            raise TilewrightError(list(dict.fromkeys(problems)))
        return translator, nodes

    facts, will_fail, check = Facts(), False, check_open if arguments.is_open else check_fixed
    while True:
        translator, nodes = settle(facts)
        with limited_effort(f"checking the subscripts of {source.name}"):
            verdict = check(translator.seen, tuple(arguments.symbols.items()), arguments.examples)
        if not verdict.general:
            break
        facts, will_fail = facts.with_general(verdict.general), will_fail or verdict.will_fail
    body = Scope(tuple(nodes))
    depth = max((len(loops) for _, loops in traversal.leaves(body)), default=0)
    usual = arguments.limits(depth, traversal.free_variables(body)) if arguments.is_open else dict(verdict.symbols)
    ranges = arguments.symbols if usual is None else usual
    if any(has_checks(expr) for node in traversal.walk(body) for expr in traversal.expressions(node)):
        # Translating again leaves no trace of the checks that were proven, such as scalars that only they read.
        arrays = {*arguments.buffers, *(buffer.name for buffer in (*facts.buffers.values(), *translator.outputs))}
        translator, nodes = settle(replace(facts, wanted=doubtful_checks(body, arrays, ranges), slots=set()))
    outputs = [replace(buffer, name=name) for buffer, name in translator.outputs.items()]
    tests = [widen_indices(test, ranges) for test in verdict.tests]
    nodes = [traversal.substitute(node, verdict.merged) for node in nodes] if verdict.merged else nodes
    whole = _declare([widen_indices(hoist_checks(node), ranges) for node in nodes], translator)
    whole, parameters = traversal.rewrite(sequence(*tests, whole), _without_folders), arguments.buffers.values()
    function = Function(source.name, (*parameters, *outputs), whole, tuple(ranges.items()), origin=(_in_file(origin),))
    digits = {scalar.substitute(x, verdict.merged): rows for x, rows in translator.seen.digits.items()}
    function = with_rows(function, digits, arguments.buffers) if digits else function
    return Translation(label_statements(function), translator, will_fail, usual is None)


def _in_file(origin: Origin) -> Origin:
    return replace(origin, file=PurePath(origin.file).name)


def _without_folders(node: Node) -> Node:
    """The generated code and the reports are handed on, so they name the source's file but not where it is kept."""

    def rule(part: Expr) -> Expr:
        return replace(part, origin=_in_file(part.origin)) if isinstance(part, Checked) else part

    if isinstance(node, Assign | Require):
        node = replace(node, origin=tuple(map(_in_file, node.origin)))
    return traversal.map_own_expressions(node, lambda expr: scalar.rewrite(expr, rule))


def _declare(nodes: Sequence[Node], translator: Translator) -> Node:
    """Declares the local arrays and scalars, under the user's names as far as those are distinct."""
    everything = list(traversal.walk(Scope(tuple(nodes))))
    touched = [load for node in everything for load in (*traversal.writes(node), *traversal.reads(node))]
    parameters, used = translator.arguments.buffers, {load.buffer for load in touched}
    arrays = [x for x in translator.facts.buffers.values() if x.name in used and x not in translator.outputs]
    declared = {*parameters, *(buffer.name for buffer in (*arrays, *translator.outputs))}
    slots = {x.buffer: Buffer(x.buffer, x.dtype, (), level=REGISTERS) for x in touched if x.buffer not in declared}
    body = declare_scalars(nodes, list(slots.values()))
    if hoisted := tuple(buffer for buffer in arrays if not buffer.is_on_heap):
        is_bare = isinstance(body, Scope) and body == Scope(body.children)
        body = Scope(traversal.children(body) if is_bare else (body,), hoisted)
    loops = (loop.name for node in everything if isinstance(node, Tile) for loop in node.loops)
    namer = Namer([*loops, *parameters, *translator.outputs.values()])
    local = dict.fromkeys(buffer.name for buffer in traversal.local_buffers(body))
    names = {name: namer(re.sub(r"@\d+|:.*", "", name).replace(".", "_")) for name in local}
    return traversal.rename_buffers(body, names | {buffer.name: name for buffer, name in translator.outputs.items()})
