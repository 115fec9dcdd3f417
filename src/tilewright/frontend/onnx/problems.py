"""The problems that the importer finds at nodes."""

from __future__ import annotations

import shlex
from collections.abc import Hashable, Mapping, Sequence

import onnx
from onnx import NodeProto

from tilewright.core.diagnostics import Origin, Problem
from tilewright.core.dtypes import Shape
from tilewright.core.sizes import Undecided
from tilewright.frontend.limits import MAX_RANK
from tilewright.frontend.onnx.node import NotConstantError, RunTimeShape
from tilewright.frontend.onnx.registry import built_in_operators, qualified
from tilewright.frontend.onnx.runtime_schemas import remedy_for
from tilewright.frontend.onnx.schemas import NEWEST_OPSET, signature_of
from tilewright.frontend.onnx.structure import domain_of
from tilewright.frontend.problems import Symptom
from tilewright.graph.nodes import Node, Value, dimensions_in

INVALID_DOCS = "docs/models.md#invalid-nodes"
_NOT_NUMERIC = frozenset(
    ["CastMap", "DictVectorizer", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "Tokenizer"]
)
"""Custom operators take only tensors of numbers, so they cannot stand in for these."""


def invalid(what: str, cause: Hashable = None) -> Problem:
    """A node that breaks its schema, whatever the shapes are."""
    return Symptom(what, "", "Export the model again, or repair the node.", INVALID_DOCS, cause)


def misfit(what: str, cause: Hashable, shapes: tuple[Shape, ...]) -> Problem:
    """A node whose operands, of these shapes, do not fit together."""
    remedy = "Check the shapes that the inputs are pinned to, or export the model again."
    if names := [x.label for x in dimensions_in(shapes) if x.label in what]:
        remedy = f"If this node needs a fixed extent, as for its channels, give {' or '.join(names)} one size. {remedy}"
    return Symptom(what, "", remedy, INVALID_DOCS, cause)


def needs_fixed_size(error: Undecided, operator: str) -> Problem:
    names = [x.label for x in error.symbols]
    what = f"this use of {operator} needs a fixed extent, and it depends on {error.names}"
    if any(x.measured for x in error.symbols):
        remedy = "End the model before this node, or use a mask or a fixed number of results."
    else:
        remedy = f"Give {' and '.join(names)} one size, or compile once for each size that you need."
    return Symptom(what, "", remedy, "docs/sizes.md#limits", (operator, *names))


def unsupported_operator(node: NodeProto, opset: int, blamed: Origin | None) -> Problem:
    """`blamed` is the user's node, if this one is only a part of ONNX's definition of it."""
    domain, docs = domain_of(node.domain), "docs/models.md#unsupported-operators"
    name = qualified(domain, node.op_type)
    remedy = "Replace it with operators that `tilewright docs operators` lists, or supply it as a custom operator."
    if blamed:
        what = f"the operator {blamed.operator!r} is not supported, since ONNX defines it with {name!r}"
        return Symptom(what, "", remedy, docs, blamed.operator)
    what, cause = f"the operator {name!r} is not supported", name
    if node.op_type in _NOT_NUMERIC:
        remedy = "Turn the text or the map into numbers outside the model, and export the part that takes those."
    elif first := _first_opset(domain, node.op_type, opset):
        what = f"the operator {name!r} is not in opset {opset}"
        remedy = f"Export the model with opset {first} or later{f' of {domain}' if domain else ''}."
    elif special := remedy_for(domain):
        remedy = special
        if domain != "com.microsoft":
            cause = domain
    results = ", ".join(repr(output) for output in node.output if output)
    return Symptom(f"{what} (it produces {results})", "", remedy, docs, cause)


def _first_opset(domain: str, op_type: str, opset: int) -> int | None:
    """The first later opset in which the operator can be imported, if the model's own does not have it."""
    if signature_of(domain, op_type, opset) or not onnx.defs.has(op_type, domain):
        return None
    for later in range(max(opset, 0) + 1, NEWEST_OPSET + 1):
        if signature := signature_of(domain, op_type, later):
            return later if signature.has_body or qualified(domain, op_type) in built_in_operators() else None
    return None


def run_time_shape(error: NotConstantError, producers: Mapping[Value, Node], inputs: Sequence[Value]) -> Problem:
    reached, pending = {error.value}, [error.value]
    while pending:
        if producer := producers.get(pending.pop()):
            pending += [value for value in dict.fromkeys(producer.inputs) if value not in reached]
            reached.update(producer.inputs)
    sources = [value for value in inputs if value in reached]
    names = tuple(value.name for value in sources)
    what = f"{error.role} ({error.value.name!r}) must be known at compile time, but is computed at run time"
    if sources:
        what += f" from the input{'s' if len(names) > 1 else ''} {', '.join(map(repr, names))}"
    # Anything longer than a list of pads is the model's data, and freezing that would leave nothing to run.
    can_freeze = all(value.type.capacity <= 2 * MAX_RANK for value in sources)
    flags = " ".join(f"--const {shlex.quote(f'{name}=VALUE')}" for name in names) if can_freeze else ""
    remedy = f"{f'Pass {flags}, or export' if flags else 'Export'} the model with a fixed value there."
    if error.dimension:
        flag = shlex.quote(f"{error.dimension}=0..N")
        what = f"{error.role} depends on data, and the model does not show how large it can be"
        remedy = f"Pass --dim {flag}, with the most that it can be for N{flags and f', or freeze it with {flags}'}."
    return RunTimeShape(what, "", remedy, "docs/models.md#shapes-that-depend-on-values", names)
