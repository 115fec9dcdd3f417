"""Walks the nodes of a graph or a function, hands each to its operator's importer, and gathers every problem.

A refused node's results are `Unknown`, or what the model declares them to be, so that the walk goes on.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from tilewright.core.diagnostics import Origin, Problem, TilewrightError, suggest
from tilewright.core.sizes import Undecided
from tilewright.frontend import limits
from tilewright.frontend.builder import BoundedBuilder, SizeNames
from tilewright.frontend.limits import ExhaustedError
from tilewright.frontend.onnx import structure
from tilewright.frontend.onnx.application import apply_importer, folded, name_results
from tilewright.frontend.onnx.inputs import declared_shape
from tilewright.frontend.onnx.node import NotConstantError, OnnxNode, Subgraph
from tilewright.frontend.onnx.operands import Operand, Unknown
from tilewright.frontend.onnx.problems import (
    INVALID_DOCS,
    invalid,
    misfit,
    needs_fixed_size,
    run_time_shape,
    unsupported_operator,
)
from tilewright.frontend.onnx.registry import Operator, built_in_operators, qualified
from tilewright.frontend.onnx.schemas import (
    Signature,
    form_faults,
    function_body,
    has_known_form,
    signature_of,
    type_faults,
    unsupported_opset,
)
from tilewright.frontend.onnx.structure import FunctionKey, domain_of, function_key, opsets_of, origin_of
from tilewright.frontend.onnx.tensors import dtype_of, element_type_of, read_operand, type_proto_of
from tilewright.frontend.problems import located
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import OperandError, TensorType, Value, expect


@dataclass(frozen=True, slots=True)
class Frame:
    """What the nodes of one graph or function can see."""

    builder: Builder
    names: ChainMap[str, Operand]
    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    """The attributes that the function was called with."""
    prefix: str = ""
    blamed: Origin | None = None
    """The user's node, inside a body that comes from ONNX's schemas."""
    depth: int = 0
    blind: bool = False
    """Whether nodes are only checked, in the body of a node that cannot be imported."""


class Translator:
    def __init__(
        self, model: onnx.ModelProto, path: Path | None, custom: Mapping[str, Operator], sizes: SizeNames
    ) -> None:
        self.path = path
        self.custom = custom
        self.functions: dict[FunctionKey, FunctionProto] = {
            (domain_of(function.domain), function.name, function.overload): function for function in model.functions
        }
        self.inputs: list[Value] = []
        self.defaults: list[Value] = []
        self.builder = BoundedBuilder(sizes)
        self._visited = self._unrolled = 0

    def graph(self, graph: GraphProto, frame: Frame, inputs: Mapping[str, Operand]) -> list[Operand]:
        """The outputs. Raises one error with all the problems of the graph's nodes."""
        names: dict[str, Operand] = {}
        problems: list[Problem] = []
        for name, tensor in structure.stored_tensors(graph).items():
            try:
                names[name] = read_operand(tensor, self.path, name)
            except TilewrightError as error:
                names[name] = Unknown()
                problems += located(error.problems, f"tensor {name!r}", INVALID_DOCS)
        if frame.depth == 0:
            self.defaults = [x for info in graph.input if isinstance(x := names.get(info.name), Value)]
        names.update({name: folded(frame.builder, operand) for name, operand in inputs.items()})
        declared = {info.name: info for info in graph.value_info}
        inner = replace(frame, names=frame.names.new_child(names))
        return self._nodes(graph.node, [info.name for info in graph.output], inner, declared, problems, graph.output)

    def _nodes(
        self,
        nodes: Sequence[NodeProto],
        results: Sequence[str],
        frame: Frame,
        declared: Mapping[str, onnx.ValueInfoProto],
        problems: list[Problem],
        ports: Sequence[onnx.ValueInfoProto] = (),
    ) -> list[Operand]:
        if frame.depth > limits.MAX_NESTING:
            raise ExhaustedError("the nesting of graphs and functions", limits.MAX_NESTING, "levels")
        order, faults = structure.running_order(nodes, frame.names.maps[0], results)
        problems += faults
        frame.names.update({name: Unknown() for node in order for name in node.output if name})
        infos = {**declared, **{info.name: info for info in ports}}
        for node in order:
            origin = frame.blamed or origin_of(node, frame.prefix)
            try:
                outputs: Sequence[Operand | None] = self._node(node, origin, frame, infos)
            except TilewrightError as error:
                problems += located(error.problems, origin, INVALID_DOCS)
                outputs = [_stand_in(declared.get(name)) for name in node.output]
            frame.names.update({name: x for name, x in zip(node.output, outputs, strict=False) if name and x})
        for name in results:
            if name not in frame.names:
                remedy = f"Export the model again. {suggest(name, frame.names)}".strip()
                problems.append(Problem("no node produces it", f"output {name!r}", remedy, structure.DOCS))
        if problems:
            raise TilewrightError(list(dict.fromkeys(problems)))
        return [frame.names[name] for name in results]

    def _node(
        self, node: NodeProto, origin: Origin, frame: Frame, infos: Mapping[str, onnx.ValueInfoProto]
    ) -> Sequence[Operand | None]:
        self._visited += 1
        if self._visited > limits.MAX_NODES:
            raise ExhaustedError("the model, with its loops unrolled,", limits.MAX_NODES, "nodes")
        domain = domain_of(node.domain)
        name, opset = qualified(domain, node.op_type), frame.opsets.get(domain, 1)
        custom = None if frame.blamed else self.custom.get(name) or self.custom.get(node.op_type)
        function = None if custom else self.functions.get(function_key(node))
        signature = None if custom or function else signature_of(domain, node.op_type, opset)
        entry = custom or (None if function else built_in_operators().get(name))
        if not custom and not signature and onnx.defs.has(node.op_type, domain):
            entry = None  # The operator is newer than the model's opset.
        attributes = structure.attributes_of(node, frame.arguments)

        problems = [
            Problem(f"its input {x!r} is not defined anywhere", "", "Export the model again.", structure.DOCS)
            for x in node.input
            if x and x not in frame.names
        ]
        if not (entry or function or (signature and signature.has_body)):
            problems.append(unsupported_operator(node, opset, frame.blamed))
        elif signature and not domain and not has_known_form(signature, opset):
            problems.append(unsupported_opset(opset))
        elif signature:
            problems += map(invalid, form_faults(signature, node, attributes))
        operands = [frame.names.get(x, Unknown()) if x else None for x in node.input]
        if problems or frame.blind or any(isinstance(operand, Unknown) for operand in operands):
            problems += self._survey(node, function, attributes, origin, frame)
            if problems:
                raise TilewrightError(problems)
            return []

        element_types = tuple(map(element_type_of, operands))
        if signature and (faults := list(type_faults(signature, node.input, element_types))):
            raise TilewrightError([invalid(faults[0], (name, element_types))])
        builder, first = frame.builder, len(frame.builder.nodes)
        builder.origin, builder.name = (origin,), f"{next(filter(None, node.output), '')}.part"
        try:
            if entry:
                given = {**(signature.defaults if signature else {}), **attributes}
                decoded = {key: self._decode(value, node, frame) for key, value in given.items()}
                shapes = tuple(declared_shape(infos[x]) if x in infos else None for x in node.output)
                view = OnnxNode(
                    origin.name, node.op_type, domain, opset, decoded, tuple(node.output), element_types, shapes
                )
                outputs = apply_importer(entry, builder, view, operands)
            elif function:
                outputs = self._call(function, node, operands, attributes, replace(frame, prefix=f"{origin.name}/"))
            else:
                assert signature
                outputs = self._expand(signature, node, operands, attributes, replace(frame, blamed=origin))
        except NotConstantError as error:
            problem = run_time_shape(error, self.builder.producers, self.inputs)
            raise TilewrightError([*error.causes, problem]) from None
        except Undecided as error:
            raise TilewrightError([needs_fixed_size(error, name)]) from None
        except (ValueError, IndexError, ArithmeticError, MemoryError) as error:
            # Beside the type rules' own refusals, these come from operands of a rank or a length that makes no sense.
            what = str(error) if isinstance(error, OperandError) else f"its inputs and attributes do not fit ({error})"
            shown = [f"{x!r}: {v.type}" for x, v in zip(node.input, operands, strict=True) if isinstance(v, Value)]
            detail = f" (inputs {', '.join(shown[:6])})" if shown else ""
            sizes = tuple(x.shape for x in operands if isinstance(x, Value))
            raise TilewrightError([misfit(what + detail, (name, what), sizes)]) from None
        name_results(outputs, node.output, builder.nodes[first:])
        return [operand and folded(builder, operand) for operand in outputs]

    def _survey(
        self,
        node: NodeProto,
        function: FunctionProto | None,
        attributes: Mapping[str, AttributeProto],
        origin: Origin,
        frame: Frame,
    ) -> list[Problem]:
        """The problems in the bodies of a node that cannot be imported."""
        blind, problems = replace(frame, blind=True, depth=frame.depth + 1), list[Problem]()
        bodies: list[GraphProto | FunctionProto] = [*structure.subgraphs(node), *([function] if function else [])]
        for body in bodies:
            try:
                if isinstance(body, GraphProto):
                    self.graph(body, blind, {info.name: Unknown() for info in body.input})
                else:
                    unknown = [Unknown()] * len(body.input)
                    self._call(body, node, unknown, attributes, replace(frame, blind=True, prefix=f"{origin.name}/"))
            except TilewrightError as error:
                problems += error.problems
        return problems

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        operands: Sequence[Operand | None],
        attributes: Mapping[str, AttributeProto],
        caller: Frame,
    ) -> list[Operand | None]:
        if len(operands) > len(function.input) or len(node.output) > len(function.output):
            raise TilewrightError([invalid("it has more inputs or outputs than its function")])
        given = {name: operand for name, operand in zip(function.input, operands, strict=False) if operand}
        frame = replace(
            caller,
            names=ChainMap(given),
            opsets={**caller.opsets, **opsets_of(function)},
            arguments={**{default.name: default for default in function.attribute_proto}, **attributes},
            depth=caller.depth + 1,
        )
        nodes = structure.without_inputs(function.node, set(function.input) - given.keys())
        wanted = [inner for inner, outer in zip(function.output, node.output, strict=False) if outer]
        results = iter(self._nodes(nodes, wanted, frame, {}, []))
        return [next(results) if name else None for name in node.output]

    def _expand(
        self,
        signature: Signature,
        node: NodeProto,
        operands: Sequence[Operand | None],
        attributes: Mapping[str, AttributeProto],
        frame: Frame,
    ) -> list[Operand | None]:
        types = [type_proto_of(operand) for operand in operands]
        resolved = NodeProto(op_type=node.op_type, input=node.input, output=node.output, attribute=attributes.values())
        try:
            body = function_body(signature, resolved, frame.opsets.get(domain_of(node.domain), 1), types)
        except (RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise OperandError(str(error)) from None
        expect(len(body.node) > 0, "ONNX does not define it for these inputs and attributes")
        return self._call(body, node, operands, {**signature.defaults, **attributes}, frame)

    def _decode(self, attribute: AttributeProto, node: NodeProto, frame: Frame) -> Any:
        def decode(item: Any) -> Any:
            match item:
                case bytes():
                    return item.decode(errors="replace")
                case [int() | float(), *_]:
                    return tuple(item)
                case [bytes(), *_]:
                    # A forest has millions of these, and few distinct ones.
                    return tuple(map({word: decode(word) for word in set(item)}.__getitem__, item))
                case list():
                    return tuple(map(decode, item))
                case onnx.TensorProto() | onnx.SparseTensorProto():
                    return read_operand(item, self.path, next(iter(node.output), ""))
                case GraphProto():
                    return self._subgraph(item, frame, node.op_type == "Loop")
            return item

        return decode(onnx.helper.get_attribute_value(attribute))

    def _subgraph(self, graph: GraphProto, frame: Frame, is_loop: bool) -> Subgraph:
        stored = structure.stored_tensors(graph)
        names = tuple(info.name for info in graph.input if info.name not in stored)
        uses = itertools.count()

        def inline(builder: Builder, operands: Sequence[Operand]) -> list[Operand]:
            self._unrolled += is_loop and next(uses) > 0
            if self._unrolled > limits.MAX_ALL_UNROLLED:
                raise ExhaustedError("the model", limits.MAX_ALL_UNROLLED, "unrolled iterations")
            expect(len(operands) == len(names), f"its body takes {len(names)} inputs, not {len(operands)}")
            origin, name = builder.origin, builder.name
            inner = replace(frame, builder=builder, depth=frame.depth + 1)
            try:
                results = self.graph(graph, inner, dict(zip(names, operands, strict=True)))
            finally:
                builder.origin, builder.name = origin, name
            if any(isinstance(result, Unknown) for result in results):
                raise TilewrightError([])  # It read the result of a node whose problem is already listed.
            return results

        return Subgraph(names, tuple(info.name for info in graph.output), inline)


def _stand_in(info: onnx.ValueInfoProto | None) -> Operand:
    """A value of the declared type, with which later nodes can still be checked. Integers may be shapes."""
    shape = declared_shape(info) if info else None
    if not info or shape is None or not all(isinstance(extent, int) for extent in shape):
        return Unknown()
    try:
        tensor = TensorType(dtype_of(info.type.tensor_type.elem_type), tuple(map(int, shape)))
        limits.check_shape(tensor.shape)
    except TilewrightError:
        return Unknown()
    return Value(info.name, tensor) if tensor.dtype.is_float and tensor.size > limits.MAX_RANK else Unknown()
