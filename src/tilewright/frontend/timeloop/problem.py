"""Reads a problem: Timeloop's one statement, or TileFlow's list of them.

The files give only which elements each statement touches, so its arithmetic is taken as a sum of products.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.core import scalar
from tilewright.core.affine import Affine, total, var
from tilewright.core.diagnostics import Origin, TilewrightError, closest, notice
from tilewright.core.documents import Table
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, Load
from tilewright.frontend.mapping.einsum import infer_tensors
from tilewright.frontend.timeloop.keys import (
    DOCS,
    count,
    entries,
    items_of,
    listed_names,
    names,
    required,
    section,
    subsection,
)
from tilewright.kernel.workload import Workload, WorkloadStatement, spelled

_PROBLEM_KEYS = ("version", "shape", "instance", "io", "dimensions", "ops", "name")
_SHAPE_KEYS = ("name", "dimensions", "data_spaces", "coefficients")
_OP_KEYS = (*_SHAPE_KEYS, "ins", "out", "type", "inplace")


def is_tileflow(problem: Any) -> bool:
    return isinstance(problem, Table) and "ops" in map(str.lower, problem)


def read_problem(document: Any, where: str, variables: Mapping[str, Any], given: Mapping[str, int]) -> Workload:
    """`given` replaces extents and coefficients by name."""
    problem = section(document, where, "the problem")
    if "ops" in problem:
        return _read_operations(section(document, where, "the problem", _PROBLEM_KEYS), variables, given)
    if isinstance(problem.get("shape"), str):
        raise TilewrightError("the shape is only named", problem.at("shape"), "Write it out under 'shape'.", DOCS)
    if "instance" in problem or "shape" not in problem:
        section(document, where, "the problem", _PROBLEM_KEYS)
    shape = section(required(problem, "shape", "the problem"), problem.at("shape"), "the shape", _SHAPE_KEYS)
    # Early files give the extents beside the shape.
    instance = _table(problem, "instance") if "instance" in problem else document
    dimensions = names(required(shape, "dimensions", "the shape"))
    coefficients = _coefficients(shape, instance, variables, given)
    unknown = [key for key in instance if key not in (*dimensions, *coefficients)]
    for name in (name for name in dimensions if name not in instance and name not in given):
        near = closest(name, unknown)
        if near or str(problem.get("version")) != "0.4":
            remedy = f"Is {near!r} meant for it?" if near else f"Add it, or pass --dim {name}=1."
            raise TilewrightError(f"the instance gives no extent for {name}", instance.where, remedy, DOCS)
        notice(f"{instance.where}: the instance gives no extent for {name}, so it is 1.")
    for key in unknown:
        if (near := closest(key, sorted(set(coefficients) - set(instance)))) and key[0] == near[0]:
            what = f"the shape has no coefficient {key!r}"
            raise TilewrightError(what, instance.at(key), f"Did you mean {near!r}?", DOCS)
        for name in (x for x in coefficients if x.lower() == key.lower() and instance[key] != coefficients[x]):
            notice(f"{instance.at(key)}: {key} is not used, as in Timeloop. The coefficient is spelled {name}.")
    known = (name for name in dimensions if name in instance or name in given)
    extents = dict.fromkeys(dimensions, 1) | {name: _extent(name, instance, variables, given) for name in known}
    statement = _statement(shape, str(shape.get("name", "problem")), extents, coefficients)
    return _workload(statement.name, [statement], [statement.target.buffer])


def _table(problem: Table, key: str) -> Table:
    value = required(problem, key, "the problem")
    section(value, problem.at(key), repr(key))
    assert isinstance(value, Table)
    return value


def _extent(name: str, instance: Table, variables: Mapping[str, Any], given: Mapping[str, int]) -> int:
    return given.get(name) or count(instance[name], instance.at(name), f"the extent of {name}", variables)


def _coefficients(
    shape: Table, instance: Table, variables: Mapping[str, Any], given: Mapping[str, int]
) -> dict[str, int]:
    found = {}
    for item, where in items_of(shape, "coefficients"):
        entry = section(item, where, "a coefficient", ("name", "default"))
        name = str(required(entry, "name", "this coefficient"))
        value = given.get(name, instance.get(name, entry.get("default", 1)))
        found[name] = count(value, instance.places.get(name, where), name, variables, 0)
    return found


def _subscript(terms: Any, where: str, extents: Mapping[str, int], coefficients: Mapping[str, int]) -> Affine:
    parts = []
    for term, line in entries(terms, where, "an axis of a projection"):
        words = names(term)
        if not 1 <= len(words) <= 2:
            what = "a term is a dimension and perhaps a coefficient, as in [P, Wstride]"
            raise TilewrightError(what, line, docs=DOCS)
        dimension, written = (*words, "1")[:2]
        is_number = written.isascii() and written.isdigit()
        factor = int(written[:16]) if is_number else coefficients[spelled(written, coefficients, "coefficient", line)]
        parts.append(var(spelled(dimension, extents, "dimension", line)) * factor)
    return total(parts)


def _statement(
    shape: Table, name: str, extents: Mapping[str, int], coefficients: Mapping[str, int]
) -> WorkloadStatement:
    loads: dict[str, Load] = {}
    written = []
    for item, where in entries(required(shape, "data_spaces", name), shape.at("data_spaces"), "the data spaces"):
        space = section(item, where, "a data space", ("name", "projection", "read_write"))
        tensor = str(required(space, "name", "this data space"))
        if tensor in loads:
            raise TilewrightError(f"two data spaces are named {tensor!r}", where, "Rename one.")
        axes = entries(required(space, "projection", tensor), space.at("projection"), "a projection")
        loads[tensor] = Load(tensor, tuple(_subscript(*axis, extents, coefficients) for axis in axes), DType.F32)
        written += [tensor] if space.get("read_write") else []
    outputs = listed_names(shape, "out", loads) or written
    if len(outputs) != 1:
        what = f"{name} writes {len(outputs)} data spaces"
        raise TilewrightError(what, shape.where, "Mark exactly one with 'read-write: true'.", DOCS)
    read = listed_names(shape, "ins", loads) or loads
    operands: list[Expr] = [loads[tensor] for tensor in read if tensor != outputs[0]]
    value = functools.reduce(operator.mul, operands) if operands else Const(1, DType.F32)
    if str(shape.get("type")).lower() == "exp":
        value = scalar.apply("exp", value)
    origin = (Origin(file=shape.where),)
    statement = WorkloadStatement(name, tuple(extents.items()), loads[outputs[0]], value, origin=origin)
    return replace(statement, combiner="add") if outputs[0] in written or statement.reduced else statement


def _read_operations(problem: Table, variables: Mapping[str, Any], given: Mapping[str, int]) -> Workload:
    instance = _table(problem, "instance")
    statements: list[WorkloadStatement] = []
    for item, where in items_of(problem, "ops"):
        op = section(item, where, "an op", _OP_KEYS)
        name = str(required(op, "name", "this op"))
        required(op, "dimensions", name)
        dimensions = listed_names(op, "dimensions", instance, "extent")
        extents = {x: _extent(x, instance, variables, given) for x in dimensions}
        statement = _statement(op, name, extents, _coefficients(op, instance, variables, given))
        for earlier in statements:
            if earlier.name == name:
                raise TilewrightError(f"two ops are named {name!r}", where, "Rename one.")
            if statement.target.buffer in (load.buffer for load in (earlier.target, *earlier.loads)):
                what = f"{name} writes {statement.target.buffer}, which {earlier.name} uses before it"
                raise TilewrightError(what, where, "List each op after those that write its inputs.", DOCS)
        statements.append(statement)
    if not statements:
        raise TilewrightError("the problem has no op", problem.at("ops"))
    io = subsection(problem, "io", ("ins", "outs"))
    written = {statement.target.buffer: None for statement in statements}
    read = {load.buffer: None for statement in statements for load in statement.loads}
    listed_names(io, "ins", read)
    outputs = listed_names(io, "outs", written, "written data space")
    widened = [_with_halo(x) if x.target.buffer in read else x for x in statements]
    outputs = [x for x in written if x in outputs or x not in read]
    return _workload(str(problem.get("name", "problem")), widened, outputs)


def _with_halo(statement: WorkloadStatement) -> WorkloadStatement:
    """A producer that writes `A[H + U]` and reads nothing by `U` is TileFlow's way to say that `A` has a halo."""
    extents, read = dict(statement.axes), scalar.variables(statement.value)
    target = statement.target
    for index in statement.target.indices:
        match index:
            case Affine(((str(first), 1), (str(second), 1))) if (first in read) != (second in read):
                position, tap = (first, second) if first in read else (second, first)
                if extents[tap] > 1:
                    notice(f"{statement.name} is taken to run over {position} and its halo of {tap}, once each.")
                extents[position], extents[tap] = extents[position] + extents[tap] - 1, 1
                target = replace(target, indices=tuple(var(position) if x == index else x for x in target.indices))
    return replace(statement, axes=tuple(extents.items()), target=target)


def _workload(name: str, statements: Sequence[WorkloadStatement], outputs: Sequence[str]) -> Workload:
    tensors = infer_tensors(statements)
    for statement in statements:
        tensor = statement.target.buffer
        if (shape := infer_tensors([statement])[tensor].shape) != tensors[tensor].shape:
            what = f"{statement.name} writes {list(shape)} of {tensor}, and {list(tensors[tensor].shape)} is read"
            raise TilewrightError(what, statement.origin[0], docs=DOCS)
    written = {statement.target.buffer for statement in statements}
    return Workload(name, tuple(statements), tensors, tuple(x for x in tensors if x not in written), tuple(outputs))
