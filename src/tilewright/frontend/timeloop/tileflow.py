"""Reads TileFlow's mapping: a tree of Tile, Scope and Op nodes whose factors may be macros or unknowns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.documents import Table
from tilewright.frontend.timeloop.directives import ordered_splits, split_of
from tilewright.frontend.timeloop.keys import (
    DOCS,
    count,
    entries,
    factors,
    listed_names,
    permutation,
    required,
    section,
)
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import FREE, MAX_NESTING, OpSpec, ScopeSpec, Spec, TileSpec, operations
from tilewright.kernel.workload import Workload, spelled

SCOPES: Mapping[str, tuple[Literal["sequence", "parallel", "pipeline"], Literal["handed", "shared"]]] = {
    "Sequential": ("sequence", "handed"),
    "Sharing": ("sequence", "shared"),
    "Parallel": ("parallel", "shared"),
    "Pipeline": ("pipeline", "handed"),
}
_COMMON = ("node_type", "subtree", "tag", "profile")
_KEYS = {
    "Tile": (*_COMMON, "type", "target", "factors", "permutation", "split", "multicast", "bypass"),
    "Scope": (*_COMMON, "type"),
    "Op": (*_COMMON, "name", "binding"),
}


def read_tree(
    value: Any, where: str, workload: Workload, machine: Machine, macros: Mapping[str, Any], depth: int = 0
) -> Spec:
    if depth >= MAX_NESTING:
        raise TilewrightError(f"the nesting is over the limit of {MAX_NESTING} nodes", where)
    node = section(value, where, "a node", {key for keys in _KEYS.values() for key in keys})
    kind = spelled(str(required(node, "node_type", "this node")), _KEYS, "node type", node.at("node_type"))
    section(value, where, f"a node of type {kind}", _KEYS[kind])
    if kind == "Op":
        return OpSpec(workload.statement(str(required(node, "name", "this Op")), node.at("name")).name, node.where)
    below = entries(required(node, "subtree", f"this {kind}"), node.at("subtree"), "'subtree'")
    children = tuple(read_tree(*child, workload, machine, macros, depth + 1) for child in below)
    if not children or (kind == "Tile" and len(children) > 1):
        remedy = "Put several under a Scope." if children else ""
        raise TilewrightError(f"this {kind} has {len(children)} children", node.where, remedy, DOCS)
    if kind == "Scope":
        timing, storage = SCOPES[spelled(str(node.get("type", "Sequential")), SCOPES, "scope", node.at("type"))]
        return ScopeSpec(children, timing, storage, where=node.where)
    return _tile(node, children[0], workload, machine, macros)


def _tile(node: Table, body: Spec, workload: Workload, machine: Machine, macros: Mapping[str, Any]) -> TileSpec:
    kinds = {"temporal": False, "spatial": True}
    spatial = kinds[spelled(str(required(node, "type", "this Tile")), kinds, "type of tile", node.at("type"))]
    level = machine.level(str(required(node, "target", "this Tile")), node.at("target"))
    dimensions = {name: extent for statement in workload.statements for name, extent in statement.axes}
    used = {name for below in operations(body) for name in workload.by_name[below].extents}
    counts: dict[str, int | str] = {}
    for name, (relation, text, _) in factors(node, dimensions).items():
        if relation != "=":
            raise TilewrightError(f"cannot read the factor {name}{relation}{text}", node.at("factors"), docs=DOCS)
        if text in macros or text.lstrip("-").isdigit():
            counts[name] = count(text, node.at("factors"), f"the factor of {name}", macros)
        else:
            counts[name] = 1 if name not in used else FREE if text == "X" else text
    order = permutation(node, dimensions)
    order += [name for name in reversed(counts) if name not in order]
    splits = ordered_splits(counts, order, machine.arrays[level] if spatial else None, split_of(node, macros))
    bypass = tuple(listed_names(node, "bypass", workload.tensors))
    multicast = node.get("multicast") is not False
    return TileSpec(machine.levels[level].name, splits, body, spatial, bypass, multicast, node.where)
