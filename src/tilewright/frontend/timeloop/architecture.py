"""Reads an architecture, in the `subtree` form of v3 and TileFlow or the `nodes` form of v4, with its tables."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.documents import Table
from tilewright.frontend.timeloop.components import ALIASES, Component, check_spelling, read_arithmetic, read_memory
from tilewright.frontend.timeloop.keys import DOCS, count, items_of, names, required, section, subsection
from tilewright.frontend.timeloop.sparse import targets_of
from tilewright.frontend.timeloop.tables import Tables
from tilewright.frontend.timeloop.unmodelled import refuse, refuse_attributes, unmodelled
from tilewright.hardware.target import Memory, Target
from tilewright.hardware.target_schema import MAX_LEVELS
from tilewright.kernel.workload import spelled

_POWER_GATING = ("has_power_gating", "power_gated_at")
_NODE_KEYS = {
    *("name", "class", "subclass", "attributes", "local", "subtree", "nodes", "spatial", "constraints", "version"),
    *("enabled", "required_actions", "sparse_optimizations", "area_scale", "energy_scale", "networks"),
    *_POWER_GATING,
}
_NETWORK = re.compile("noc|network|multicast|reduction_?tree")
_MAX_INSTANCES = 1 << 30
_ARITHMETIC = re.compile("mac|comput|multiplier|adder|alu")
_PRODUCTS = re.compile("mac|comput")
_STORAGE = re.compile("[ds]ram|regfile|buffer|storage")


@dataclass(frozen=True, slots=True)
class Architecture:
    target: Target
    is_v4: bool
    directives: tuple[Table, ...]
    """The constraints that v4 writes on its nodes, in the form of a mapping's directives."""


def spatial_level(name: str) -> str:
    """The level that v4 makes up to feed the array of a node."""
    return f"inter_{name}_spatial"


def read_architecture(
    document: Any, where: str, tables: Tables, optimizations: Sequence[tuple[Any, str]], variables: Mapping[str, Any]
) -> Architecture:
    """`optimizations` are the `sparse_optimizations` sections that stand outside the architecture."""
    root = section(document, where, "the architecture", _NODE_KEYS)
    version = str(root.get("version", "0.4" if "nodes" in root else "0.3"))
    if version not in ("0.1", "0.2", "0.3", "0.4"):
        raise TilewrightError(f"this architecture has version {version}", root.at("version"), "0.2 to 0.4 are read.")
    directives: list[Table] = []
    found = list(_nodes(root, variables, directives) if "nodes" in root else _subtree(root, Table(), 1, variables))
    components = _in_order(found, root.where)
    positions = {component.name: position for position, component in enumerate(components)}
    for name, entry in (target for given in optimizations for target in targets_of(*given)):
        at = positions[spelled(name, positions, "storage level or arithmetic unit", entry.where)]
        components[at] = replace(components[at], optimizations=(*components[at].optimizations, entry))
    _refuse_unused(found, components, tables, variables)
    memories: list[Memory] = []
    mesh_x, is_sparse = components[0].mesh_x or components[0].instances, any(x.optimizations for x in components)
    for component, inner in itertools.pairwise(components):
        if any(memory.name == component.name for memory in memories):
            raise TilewrightError(f"two levels are named {component.name!r}", component.where, "Rename one.")
        fanout = _fanout(component, mesh_x, inner)
        mesh_x *= fanout[0]
        memory = read_memory(component, not memories, tables, variables, version == "0.4", is_sparse)
        memories.append(replace(memory, fanout=fanout))
    target = Target("the architecture", tuple(memories), arithmetic=read_arithmetic(components[-1], tables, variables))
    return Architecture(target, version == "0.4", tuple(directives))


def _in_order(found: Sequence[Component], where: str) -> list[Component]:
    """The storage levels as they are listed, and then the arithmetic unit, wherever that is listed.

    A class that we do not know is storage if it comes before the arithmetic unit. After it, it is another tool's.
    """
    parts = [x for x in found if not _NETWORK.search(x.kind)]
    others = [x for x in parts if not _STORAGE.search(x.kind)]
    units = [x for x in others if _PRODUCTS.search(x.kind)] or [x for x in others if _ARITHMETIC.search(x.kind)]
    unit = units[0] if units else parts[-1] if parts and parts[-1] in others else None
    last = next((position for position, part in enumerate(parts) if part is unit), 0)
    levels = [
        part
        for position, part in enumerate(parts)
        if _STORAGE.search(part.kind) or (position < last and not _ARITHMETIC.search(part.kind))
    ]
    if unit is None or not levels:
        raise TilewrightError("the architecture needs storage levels and an arithmetic unit", where, docs=DOCS)
    if len(levels) > MAX_LEVELS:
        raise TilewrightError(f"the architecture is over the limit of {MAX_LEVELS} levels", where)
    return [*levels, unit]


def _refuse_unused(
    found: Sequence[Component], levels: Sequence[Component], tables: Tables, variables: Mapping[str, Any]
) -> None:
    """`levels` are the components that are modelled: the storage levels and then the arithmetic unit."""
    energies, places = tables.energies, tables.places
    for level in levels[:-1]:
        refuse_attributes(level.attributes, variables)
    for network in (x for x in found if _NETWORK.search(x.kind)):
        refuse_attributes(network.attributes, variables, is_network=True)
        if network.name in tables.active:
            refuse([unmodelled(f"the network {network.name}", places[network.name], "adds energy")])
    if any(energies.get(level.name, {}).get("leak") for level in levels[:-1]):
        # By default each instance has a gate of its own, which the front end writes out as the component's name.
        shared = (
            (x, key) for x in found for key in _POWER_GATING if x.attributes.get(key) not in (None, False, x.name)
        )
        refuse(unmodelled(key, x.attributes.at(key), "makes instances share a power gate") for x, key in shared)
    # The table may list components that are turned off, so a spare entry is a mistake only if a level lacks one.
    lacking = [x.name for x in levels if x.name not in energies and x.kind != "dummy_storage"]
    if lacking and (spare := [name for name in energies if name not in {x.name for x in found}]):
        what = f"the energy table has {spare[0]!r}, which is no component, and lacks {lacking[0]!r}"
        raise TilewrightError(what, places[spare[0]], suggest(spare[0], lacking), DOCS)


def _attributes(node: Table, inherited: Table, variables: Mapping[str, Any]) -> Table:
    own, merged = subsection(node, "attributes"), Table(node.where)
    check_spelling(own)
    for key in _POWER_GATING:
        if node.get(key):
            own.put(key, node[key], node.at(key))
    for key, value in inherited.items():
        merged.put(key, value, inherited.at(key))
    for written, value in own.items():
        key = ALIASES.get(written, written)
        if isinstance(value, str) and value.lower() == written:
            # As in `depth: depth`, which passes on what the name means further out.
            value = inherited.get(key, variables.get(value, value))
        merged.put(key, value, own.at(written))
    return merged


def _optimizations(node: Table, name: str) -> tuple[Table, ...]:
    key = "sparse_optimizations"
    return tuple(entry for _, entry in targets_of(node[key], node.at(key), name)) if node.get(key) else ()


def _named(node: Table, variables: Mapping[str, Any]) -> tuple[str, int]:
    """`PE[0..167]` is 168 of `PE`."""
    written = str(required(node, "name", "this node"))
    if not (match := re.fullmatch(r"([^\[\]]+?)\s*(?:\[(.+)\.\.(.+)\])?", written)):
        raise TilewrightError(f"cannot read the name {written!r}", node.at("name"), "Write it like 'PE[0..15]'.")
    if match[2] is None:
        return match[1], 1
    first = count(match[2], node.at("name"), "the first instance", variables, 0)
    return match[1], count(match[3], node.at("name"), "the last instance", variables, first) - first + 1


def _subtree(node: Table, inherited: Table, copies: int, variables: Mapping[str, Any]) -> Iterator[Component]:
    attributes = _attributes(node, inherited, variables)
    for item, where in items_of(node, "local"):
        local = section(item, where, "a component", _NODE_KEYS)
        (name, instances), own = _named(local, variables), _attributes(local, attributes, variables)
        given = {
            key: count(own[key], own.at(key), key, variables) for key in ("instances", "meshx", "meshy") if key in own
        }
        instances = given.get("instances", instances * copies)
        mesh_x = given.get("meshx") or (max(1, instances // given["meshy"]) if "meshy" in given else None)
        if local.get("enabled", True):
            kind = str(local.get("class", "")).lower()
            yield Component(name, kind, own, instances, mesh_x, where, _optimizations(local, name))
    for item, where in items_of(node, "subtree"):
        child = section(item, where, "a subtree", _NODE_KEYS)
        yield from _subtree(child, attributes, copies * _named(child, variables)[1], variables)


def _leaves(group: Table) -> Iterator[tuple[Table, list[str]]]:
    """Each node, with the data spaces that pass it by, since a branch beside it keeps them."""
    branches = []
    for item, where in items_of(group, "nodes"):
        node = section(item, where, "a node", _NODE_KEYS)
        tags = ("!Component", "!Element", "!Container", "!Hierarchical", "!Parallel", "!Pipelined", "!Nothing")
        if node.tag and node.tag.lower() not in map(str.lower, tags):
            raise TilewrightError(f"unknown tag {node.tag}", where, suggest(node.tag, tags), DOCS)
        if "nodes" in node:
            branches.append(list(_leaves(node)))
        elif node.get("enabled", True):
            branches.append([(node, [])])
    kept = [{name for node, _ in branch for name in _kept(node)} for branch in branches]
    beside = set[str]().union(*kept) if group.tag.lower() == "!parallel" else set()
    for branch, own in zip(branches, kept, strict=True):
        yield from ((node, [*passing, *sorted(beside - own)]) for node, passing in branch)


def _kept(node: Table) -> list[str]:
    spaces = subsection(subsection(node, "constraints"), "dataspace", what="a dataspace constraint")
    return [name for key in ("keep", "keep_only") for name in names(spaces.get(key)) if name != "*"]


def _nodes(root: Table, variables: Mapping[str, Any], directives: list[Table]) -> Iterator[Component]:
    inherited, instances, mesh_x = Table(), 1, 1
    for node, passing in (x for x in _leaves(root) if x[0].tag.lower() != "!nothing"):
        name, attributes = str(required(node, "name", "this node")), _attributes(node, inherited, variables)
        mesh = subsection(node, "spatial", ("meshx", "meshy"))
        x, y = (count(mesh.get(key, 1), mesh.at(key), key, {**variables, **attributes}) for key in ("meshx", "meshy"))
        if x * y > 1:
            yield Component(spatial_level(name), "dummy_storage", Table(), instances, mesh_x, node.where)
            instances, mesh_x = instances * x * y, mesh_x * x
        is_container = node.tag.lower() == "!container" or (not node.tag and "class" not in node)
        if is_container:
            inherited = attributes
            for entry in _optimizations(node, name):
                raise TilewrightError(f"{name} is a container, so it has no accesses to save", entry.where, docs=DOCS)
        else:
            kind = str(node.get("class", "")).lower()
            yield Component(name, kind, attributes, instances, mesh_x, node.where, _optimizations(node, name))
            if passing and _STORAGE.search(kind):
                directives.append(Table(node.where))
                directives[-1].update(type="dataspace", target=name, bypass=passing)
        constraints = subsection(node, "constraints")
        for kind in constraints:
            directive = subsection(constraints, kind, what=f"a {kind} constraint")
            directive.put("type", kind, constraints.at(kind))
            directive.put("target", spatial_level(name) if kind == "spatial" else name, node.where)
            if x * y > 1 if kind == "spatial" else not is_container:
                directives.append(directive)


def _fanout(outer: Component, mesh_x: int, inner: Component) -> tuple[int, int]:
    if inner.instances > _MAX_INSTANCES:
        raise TilewrightError(f"{inner.name} is over the limit of 2**30 instances", inner.where)
    units, rest = divmod(inner.instances, outer.instances)
    if rest or not units:
        what = (
            f"the {inner.instances} instances of {inner.name} do not divide among the {outer.instances} of {outer.name}"
        )
        raise TilewrightError(what, inner.where, docs=DOCS)
    if inner.mesh_x is None or units == 1:
        return units, 1
    x, rest = divmod(inner.mesh_x, mesh_x)
    if rest or not x or units % x:
        what = f"a meshX of {inner.mesh_x} does not fit {units} of {inner.name} under each of a row of {mesh_x}"
        raise TilewrightError(what, inner.where, docs=DOCS)
    return x, units // x
