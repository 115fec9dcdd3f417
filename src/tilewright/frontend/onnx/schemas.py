"""Holds a node to ONNX's schema for its operator: its operands, their types, and its attributes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import AttributeProto, NodeProto
from onnx.defs import OpSchema

from tilewright.core.diagnostics import Problem, suggest
from tilewright.frontend.onnx.runtime_schemas import runtime_schema
from tilewright.frontend.onnx.tensors import type_name

OLDEST_OPSET = 7
NEWEST_OPSET = 29


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    type_variable: str
    types: frozenset[str]
    optional: bool
    homogeneous: bool


@dataclass(frozen=True, slots=True)
class Signature:
    """The parts of a schema that are read for every node. Reading them from onnx each time is slow."""

    schema: OpSchema
    inputs: tuple[Parameter, ...]
    input_counts: range
    output_counts: range
    attribute_types: Mapping[str, int]
    required: tuple[str, ...]
    defaults: Mapping[str, AttributeProto]

    def parameter(self, position: int) -> Parameter:
        return self.inputs[min(position, len(self.inputs) - 1)]

    @property
    def has_body(self) -> bool:
        return bool(self.schema.has_function or self.schema.has_context_dependent_function)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096)
def signature_of(domain: str, op_type: str, opset: int) -> Signature | None:
    if not 0 < opset < 2**31:
        return None
    standard = onnx.defs.has(op_type, opset, domain)
    schema = onnx.defs.get_schema(op_type, opset, domain) if standard else runtime_schema(domain, op_type)
    if schema is None:
        return None
    optional = OpSchema.FormalParameterOption.Optional
    attributes = schema.attributes
    return Signature(
        schema,
        tuple(
            Parameter(x.name, x.type_str, frozenset(x.types), x.option == optional, x.is_homogeneous)
            for x in schema.inputs
        ),
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        {name: attribute.type.value for name, attribute in attributes.items()},  # type: ignore[attr-defined]
        tuple(name for name, attribute in attributes.items() if attribute.required),
        {name: attribute.default_value for name, attribute in attributes.items() if attribute.default_value.type},
    )


def has_known_form(signature: Signature, opset: int) -> bool:
    """Whether the operator is as it is in a supported opset. Most do not change from one opset to the next."""
    if opset < OLDEST_OPSET:
        oldest = signature_of("", signature.schema.name, OLDEST_OPSET)
        return oldest is None or oldest.schema.since_version <= opset
    return bool(signature.schema.since_version <= NEWEST_OPSET)


def unsupported_opset(opset: int) -> Problem:
    what = f"opset {opset} is not supported, only {OLDEST_OPSET} to {NEWEST_OPSET}"
    remedy = "Export the model with one of those."
    if 0 < opset < OLDEST_OPSET:
        remedy = "Export the model with one of those, or convert it with onnx.version_converter.convert_version."
    return Problem(what, "the model", remedy, "docs/models.md#opsets")


def _counted(counts: range, noun: str) -> str:
    if len(counts) == 1:
        return f"{counts[0]} {noun}{'' if counts[0] == 1 else 's'}"
    return f"{counts[0]} or more {noun}s" if counts[-1] > 1000 else f"{counts[0]} to {counts[-1]} {noun}s"


def form_faults(signature: Signature, node: NodeProto, attributes: Mapping[str, AttributeProto]) -> Iterator[str]:
    """What is wrong with a node whatever its operands turn out to be."""
    if len(node.input) not in signature.input_counts:
        yield f"it takes {_counted(signature.input_counts, 'input')}, not {len(node.input)}"
    else:
        for position, name in enumerate(node.input):
            if not name and not signature.parameter(position).optional:
                yield f"its input {signature.parameter(position).name!r} is missing"
    if len(node.output) not in signature.output_counts:
        yield f"it gives {_counted(signature.output_counts, 'output')}, not {len(node.output)}"
    for name, attribute in attributes.items():
        wanted = signature.attribute_types.get(name)
        if wanted is None and not name.startswith("_"):
            yield f"it has no attribute {name!r} in this opset. {suggest(name, signature.attribute_types)}".rstrip(". ")
        elif wanted is not None and attribute.type != wanted:
            given, expected = (AttributeProto.AttributeType.Name(kind).lower() for kind in (attribute.type, wanted))
            yield f"the attribute {name!r} must be of type {expected}, not {given}"
    yield from (f"the attribute {name!r} is missing" for name in signature.required if name not in attributes)


def type_faults(signature: Signature, names: Sequence[str], element_types: Sequence[int]) -> Iterator[str]:
    bound: dict[str, tuple[str, str]] = {}
    for position, (name, element_type) in enumerate(zip(names, element_types, strict=True)):
        if not element_type:
            continue
        parameter, given = signature.parameter(position), type_name(element_type)
        if not {f"tensor({given})", f"optional(tensor({given}))"} & parameter.types:
            yield f"its input {parameter.name!r} cannot be a tensor of {given}, as {name!r} is"
        elif parameter.homogeneous and not parameter.type_variable.startswith("tensor("):
            first, wanted = bound.setdefault(parameter.type_variable, (name, given))
            if wanted != given:
                yield f"{first!r} is {wanted} and {name!r} is {given}, but they must have one type"


def function_body(
    signature: Signature, node: NodeProto, opset: int, types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto:
    """The schema's definition of the operator in terms of others."""
    schema = signature.schema

    def newest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            newest(schema.context_dependent_function_opset_versions),  # type: ignore[attr-defined]
            node.SerializeToString(),
            [kind.SerializeToString() for kind in types],
        )
    else:
        body = schema.get_function_with_opset_version(newest(schema.function_opset_versions))  # type: ignore[attr-defined]
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    return function
