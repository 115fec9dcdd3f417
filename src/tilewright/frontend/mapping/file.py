"""The mapping file: its schema, and its translation to and from a mapping, a workload and constraints."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.documents import Table, format_document
from tilewright.core.dtypes import PORT_TYPES, DType
from tilewright.core.records import Record, check_version, checked, place, validate
from tilewright.frontend.densities import DensityEntry, density_of, with_densities
from tilewright.frontend.mapping.einsum import Line, read_einsum
from tilewright.hardware.machine import BINDINGS
from tilewright.kernel.mapping import FREE, MAX_NESTING, Constraint, LoopSpec, OpSpec, ScopeSpec, Spec, TileSpec
from tilewright.kernel.workload import Workload, spelled

VERSION = 1
DOCS = "docs/mappings.md"
MAX_EXTENT = 2**40

_SCOPES: Mapping[str, tuple[Literal["sequence", "parallel", "pipeline"], Literal["handed", "shared"]]] = {
    "sequential": ("sequence", "handed"),
    "shared": ("sequence", "shared"),
    "parallel": ("parallel", "shared"),
    "pipelined": ("pipeline", "shared"),
}
_Path = tuple[str | int, ...]


def _cut(value: object) -> tuple[int | str | None, int | None]:
    """A loop's factor and size, of which one is given."""
    text = str(value).strip() if isinstance(value, int | str) and not isinstance(value, bool) else ""
    if match := re.fullmatch(r"(by\s+)?(\d[\d_]{0,18})", text, re.IGNORECASE | re.ASCII):
        if number := int(match[2].replace("_", "")):
            return (None, number) if match[1] else (number, None)
    elif text == FREE or text.isidentifier():
        return text, None
    remedy = "Write a count such as 4, a size such as 'by 16', or an unknown: a name, or '?' in quotes."
    raise TilewrightError(f"{str(value)[:40]!r} is not a factor", remedy=remedy)


def parse_bounds(value: object) -> tuple[int, int]:
    """The least and the greatest factor that a constraint allows. Zero stands for the whole extent."""
    if str(value).lower() == "all":
        return 0, 0
    if not (match := re.fullmatch(r"\s*(<=|>=|)\s*([1-9]\d{0,17})\s*", str(value))):
        raise TilewrightError(f"{str(value)[:40]!r} is not a factor", remedy="Write 4, '<= 4', '>= 4' or 'all'.")
    return 1 if match[1] == "<=" else int(match[2]), MAX_EXTENT if match[1] == ">=" else int(match[2])


_FACTOR = WithJsonSchema({"type": ["integer", "string"]})
Loops = dict[str, Annotated[Any, BeforeValidator(checked(_cut)), _FACTOR]]
Bounds = dict[str, Annotated[Any, BeforeValidator(checked(parse_bounds)), _FACTOR]]


class NodeSection(Record):
    """One of temporal, spatial, scope and op, with the keys that go with it."""

    temporal: str | None = None
    """The level whose tile these loops walk."""
    spatial: str | None = None
    """The level whose array these loops are spread over."""
    scope: Literal["sequential", "shared", "parallel", "pipelined"] | None = None
    op: str | None = None
    """The name of a statement."""
    loops: Loops | None = None
    """For each dimension, outermost first: a count, 'by' and a size, or an unknown."""
    permutation: list[str] | None = None
    """The order of the loops, outermost first, if it is not the one in which they are written."""
    x: Loops | None = None
    y: Loops | None = None
    cores: Loops | None = None
    lanes: Loops | None = None
    bypass: list[str] | None = None
    """Tensors that the level does not hold."""
    multicast: bool | None = None
    """Whether instances that need the same tile share one read of it."""
    storage: Literal["handed", "shared"] | None = None
    """Whether the children use the inner levels in turn, or keep their tiles."""
    synchronized: bool | None = None
    """Whether parallel or pipelined children wait for each other after every iteration."""
    holds: dict[str, str] | None = None
    """The level at which each tensor that passes between the children stays."""
    children: list[ChildSection] | None = Field(default=None, min_length=1)


class ChildSection(Record):
    nest: list[NodeSection] = Field(min_length=1, max_length=MAX_NESTING)


class WorkloadSection(Record):
    name: str = ""
    dimensions: dict[str, Annotated[int, Field(ge=1, le=MAX_EXTENT, strict=True)]]
    statements: list[Annotated[str | dict[str, str], Field(union_mode="left_to_right")]] = Field(
        min_length=1, max_length=4096
    )
    """Lines such as 'C[m, n] += A[m, k] * B[k, n]', each with an optional 'name:' in front."""
    type: str = "float32"
    types: dict[str, str] = Field(default={})
    """For tensors of another type."""
    outputs: list[str] = Field(default=[])
    """By default, the tensors that no later statement reads."""
    densities: dict[str, DensityEntry] = Field(default={})
    """For tensors with zeros, the share of their elements that are not zero."""


class ConstraintSection(Record):
    level: str
    temporal: Bounds = Field(default={})
    """Factors of the level's temporal loops: 4, '<= 4', '>= 4' or 'all'."""
    spatial: Bounds = Field(default={})
    innermost: list[str] = Field(default=[])
    """The last temporal loops, outermost first."""
    x: list[str] | None = None
    """The only dimensions that may be bound to this axis."""
    y: list[str] | None = None
    cores: list[str] | None = None
    lanes: list[str] | None = None
    keep: list[str] = Field(default=[])
    bypass: list[str] = Field(default=[])
    stationary: Literal["inputs", "weights", "outputs"] | None = None
    """The operand of every product that stays in the units that this level feeds."""


class MappingFile(Record):
    """A mapping, a workload, constraints for the search, or any of them together, for Tilewright."""

    version: Literal[1]
    target: str | None = None
    """The built-in target to use when none is given."""
    workload: WorkloadSection | None = None
    constraints: list[ConstraintSection] = Field(default=[])
    mapping: list[NodeSection] | None = Field(default=None, min_length=1, max_length=MAX_NESTING)
    """Outermost first. Each node is inside the one before it, and the last is an op or a scope."""


@dataclass(frozen=True, slots=True)
class Contents:
    target: str | None
    workload: Workload | None
    workload_section: Mapping[str, Any] | None
    mapping: Spec | None
    constraints: tuple[Constraint, ...]


_COMPANIONS = {
    "temporal": ("loops", "permutation", "bypass"),
    "spatial": (*BINDINGS, "permutation", "bypass", "multicast"),
    "scope": ("storage", "synchronized", "holds", "children"),
    "op": (),
}


def read_contents(document: Table, dimensions: Mapping[str, int] | None = None) -> Contents:
    """`dimensions` replace the extents that the file gives."""
    check_version(document, "mapping file", VERSION)
    file = validate(MappingFile, document, DOCS)
    workload = section = None
    if file.workload:
        given = file.workload.dimensions
        extents = given | {spelled(name, given, "dimension", "--dim"): n for name, n in (dimensions or {}).items()}
        workload = _workload(file.workload, extents, document)
        section = file.workload.model_dump(exclude_defaults=True) | {"dimensions": extents}
    constraints = tuple(
        Constraint(
            entry.level,
            {name: parse_bounds(value) for name, value in entry.temporal.items()},
            {name: parse_bounds(value) for name, value in entry.spatial.items()},
            tuple(entry.innermost),
            {axis: tuple(names) for axis in BINDINGS if (names := getattr(entry, axis)) is not None},
            tuple(entry.keep),
            tuple(entry.bypass),
            place(document, "constraints", position),
            entry.stationary or "",
        )
        for position, entry in enumerate(file.constraints)
    )
    mapping = _nest(file.mapping, document, ("mapping",), 0) if file.mapping else None
    return Contents(file.target, workload, section, mapping, constraints)


def _workload(section: WorkloadSection, extents: Mapping[str, int], document: Table) -> Workload:
    def dtype(name: str, *path: str) -> DType:
        known = {x.value: x for x in PORT_TYPES if x is not DType.BOOL}
        return known[spelled(name, known, "type", place(document, "workload", *path))]

    lines = []
    for position, entry in enumerate(section.statements):
        where = place(document, "workload", "statements", position)
        lines += [Line(entry, where)] if isinstance(entry, str) else [Line(x, where, name) for name, x in entry.items()]
    if not lines:
        raise TilewrightError("the workload has no statement", place(document, "workload", "statements"))
    types = {tensor: dtype(name, "types", tensor) for tensor, name in section.types.items()}
    name = section.name or Path(document.where.rpartition(":")[0]).stem
    where = place(document, "workload", "outputs" if section.outputs else "types")
    workload = read_einsum(name, lines, extents, dtype(section.type, "type"), types, section.outputs, where)
    densities = {}
    for written, given in section.densities.items():
        where = place(document, "workload", "densities", written)
        tensor = workload.tensors[spelled(written, workload.tensors, "tensor", where)]
        densities[tensor.name] = density_of(tensor, given.density, given.distribution, given.band, where)
    return with_densities(workload, densities)


def _nest(nodes: list[NodeSection], document: Table, path: _Path, depth: int) -> Spec:
    if depth + len(nodes) > MAX_NESTING:
        raise TilewrightError(f"the nesting is over the limit of {MAX_NESTING} nodes", place(document, *path))
    spec: Spec | None = None
    for position, node in reversed(list(enumerate(nodes))):
        where = place(document, *path, position)
        kinds = [kind for kind in _COMPANIONS if getattr(node, kind) is not None]
        if len(kinds) != 1:
            raise TilewrightError("a node has exactly one of 'temporal', 'spatial', 'scope' and 'op'", where, docs=DOCS)
        for key in sorted(node.model_fields_set - {kinds[0], *_COMPANIONS[kinds[0]]}):
            remedy = suggest("", _COMPANIONS[kinds[0]])
            raise TilewrightError(
                f"{key!r} does not go with {kinds[0]!r}", place(document, *path, position, key), remedy
            )
        if (spec is None) != (kinds[0] in ("scope", "op")):
            raise TilewrightError("a nest ends with an op or a scope, and has only tiles before that", where, docs=DOCS)
        if spec is not None:
            level, bypass = node.temporal or node.spatial or "", tuple(node.bypass or ())
            spec = TileSpec(
                level, _splits(node, where), spec, kinds == ["spatial"], bypass, node.multicast is not False, where
            )
        elif node.scope is None:
            spec = OpSpec(node.op or "", where)
        elif not node.children:
            raise TilewrightError("this scope has no 'children'", where, docs=DOCS)
        else:
            timing, storage = _SCOPES[node.scope]
            if timing != "sequence" and len(node.children) < 2:
                raise TilewrightError(f"a {node.scope} scope needs two children or more", where, docs=DOCS)
            children = tuple(
                _nest(child.nest, document, (*path, position, "children", index, "nest"), depth + len(nodes))
                for index, child in enumerate(node.children)
            )
            holds = tuple((node.holds or {}).items())
            spec = ScopeSpec(children, timing, node.storage or storage, node.synchronized is not False, holds, where)
    assert spec is not None
    return spec


def _splits(node: NodeSection, where: str) -> tuple[LoopSpec, ...]:
    groups = {"": node.loops} | {axis: getattr(node, axis) for axis in BINDINGS}
    splits = [
        LoopSpec(name, *_cut(value), axis) for axis, loops in groups.items() for name, value in (loops or {}).items()
    ]
    if node.permutation is not None:
        names = {split.dimension: None for split in splits}
        order = [spelled(name, names, "loop in this tile", where) for name in node.permutation]
        if sorted(order) != sorted(names):
            raise TilewrightError(f"the permutation must list {', '.join(names)}, each once", where)
        splits.sort(key=lambda split: order.index(split.dimension))
    return tuple(splits)


def describe_mapping(spec: Spec) -> list[dict[str, Any]]:
    """The value of `mapping` in a file."""
    nodes: list[dict[str, Any]] = []
    while isinstance(spec, TileSpec):
        node: dict[str, Any] = {"spatial" if spec.spatial else "temporal": spec.level}
        for split in spec.splits:
            key = split.binding or "loops"
            # A tile that repeats a dimension, or goes back to an earlier axis, is written as two.
            later = BINDINGS[BINDINGS.index(key) + 1 :] if key in BINDINGS else ()
            if split.dimension in node.get(key, ()) or any(axis in node for axis in later):
                nodes.append(node | ({} if spec.multicast else {"multicast": False}))
                node = {"spatial" if spec.spatial else "temporal": spec.level}
            node.setdefault(key, {})[split.dimension] = f"by {split.size}" if split.size else split.factor
        node |= {"bypass": list(spec.bypass)} if spec.bypass else {}
        nodes.append(node | ({} if spec.multicast or not spec.spatial else {"multicast": False}))
        spec = spec.body
    if isinstance(spec, OpSpec):
        return [*nodes, {"op": spec.name}]
    kinds = [kind for kind, (timing, _) in _SCOPES.items() if timing == spec.timing]
    kind = next((kind for kind in kinds if _SCOPES[kind][1] == spec.storage), kinds[0])
    node = {"scope": kind}
    node |= {"storage": spec.storage} if _SCOPES[kind][1] != spec.storage else {}
    node |= {} if spec.synchronized else {"synchronized": False}
    node |= {"holds": dict(spec.holds)} if spec.holds else {}
    return [*nodes, node | {"children": [{"nest": describe_mapping(child)} for child in spec.children]}]


def format_mapping(spec: Spec, target: str | None = None, workload: Mapping[str, Any] | None = None) -> str:
    file = {"version": VERSION, "target": target, "workload": workload, "mapping": describe_mapping(spec)}
    return format_document({key: value for key, value in file.items() if value})
