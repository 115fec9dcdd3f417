"""Reads an architecture, in the `subtree` form of v3 and TileFlow or the `nodes` form of v4, with its energy table."""

from __future__ import annotations

import difflib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.documents import Table
from tilewright.frontend.timeloop.keys import DOCS, count, entries, number, required, section
from tilewright.frontend.timeloop.unmodelled import ATTRIBUTES, refuse, refuse_attributes, refuse_sparsity, unmodelled
from tilewright.hardware.target import Arithmetic, Memory, Target
from tilewright.hardware.target_schema import MAX_LEVELS

_ALIASES = {
    "datawidth": "word_bits",
    "word_width": "word_bits",
    "n_words": "block_size",
    "memory_width": "width",
    "memory_depth": "depth",
    "data_storage_width": "width",
    "data_storage_depth": "depth",
    "mesh_x": "meshx",
    "mesh_y": "meshy",
}
_READ = {
    "word_bits",
    "block_size",
    "cluster_size",
    "width",
    "depth",
    "entries",
    "sizekb",
    "instances",
    "meshx",
    "meshy",
}
_READ |= {"read_bandwidth", "write_bandwidth", "shared_bandwidth", "bandwidth", "multiple_buffering", *_ALIASES}
_READ |= {"vector_access_energy", *ATTRIBUTES}
_NODE_KEYS = {
    "name",
    "class",
    "subclass",
    "attributes",
    "local",
    "subtree",
    "nodes",
    "spatial",
    "constraints",
    "version",
}
_NODE_KEYS |= {"enabled", "required_actions", "sparse_optimizations", "area_scale", "energy_scale", "power_gated_at"}
_NODE_KEYS |= {"has_power_gating", "networks"}
_POWER_GATING = ("has_power_gating", "power_gated_at")
_NETWORK = re.compile("noc|network|multicast|reduction_?tree")
_MAX_INSTANCES = 1 << 30
_ARITHMETIC = re.compile("mac|comput|multiplier|adder|alu")
_STORAGE = re.compile("[ds]ram|regfile|buffer|storage")


@dataclass(frozen=True, slots=True)
class _Component:
    name: str
    kind: str
    attributes: Table
    instances: int
    mesh_x: int | None
    where: str


@dataclass(frozen=True, slots=True)
class Architecture:
    target: Target
    is_v4: bool
    directives: tuple[Table, ...]
    """The constraints that v4 writes on its nodes, in the form of a mapping's directives."""


def spatial_level(name: str) -> str:
    """The level that v4 makes up to feed the array of a node."""
    return f"inter_{name}_spatial"


def read_architecture(document: Any, where: str, energies: Any, variables: Mapping[str, Any]) -> Architecture:
    root = section(document, where, "the architecture", _NODE_KEYS)
    version = str(root.get("version", "0.4" if "nodes" in root else "0.3"))
    if version not in ("0.1", "0.2", "0.3", "0.4"):
        raise TilewrightError(f"this architecture has version {version}", root.at("version"), "0.2 to 0.4 are read.")
    directives: list[Table] = []
    found = list(_nodes(root, variables, directives) if "nodes" in root else _subtree(root, Table(), 1, variables))
    components = [x for x in found if not _NETWORK.search(x.kind)]
    is_arithmetic = [bool(_ARITHMETIC.search(x.kind) and not _STORAGE.search(x.kind)) for x in components]
    components = components[: is_arithmetic.index(True) + 1] if any(is_arithmetic) else components
    if len(components) < 2 or (not any(is_arithmetic) and _STORAGE.search(components[-1].kind)):
        raise TilewrightError(
            "the architecture needs storage levels and then an arithmetic unit", root.where, docs=DOCS
        )
    if any(is_arithmetic) and len(components) < len(is_arithmetic) and not all(is_arithmetic[len(components) :]):
        raise TilewrightError(
            f"a storage level follows the arithmetic unit {components[-1].name}", components[-1].where
        )
    if len(components) > MAX_LEVELS + 1:
        raise TilewrightError(f"the architecture is over the limit of {MAX_LEVELS} levels", root.where)
    table, places = _energies(energies, where)
    _refuse_unused(found, components, table, places, variables)
    for component in components:
        key, action = ("energy", "compute") if component is components[-1] else ("vector_access_energy", "read")
        if key in component.attributes and component.name not in table:
            table[component.name] = {action: number(component.attributes[key], component.where, key, variables)}
    if version != "0.4":
        # Before v4, every access to a level costs as much as the dearest kind.
        for actions in table.values():
            actions |= dict.fromkeys(("read", "write"), max(actions.get(x, 0) for x in ("read", "write", "update")))
    memories: list[Memory] = []
    mesh_x = components[0].mesh_x or components[0].instances
    for component, inner in itertools.pairwise(components):
        if any(memory.name == component.name for memory in memories):
            raise TilewrightError(f"two levels are named {component.name!r}", component.where, "Rename one.")
        fanout = _fanout(component, mesh_x, inner)
        mesh_x *= fanout[0]
        memory = _memory(component, not memories, table.get(component.name, {}), variables)
        memories.append(replace(memory, fanout=fanout))
    actions = table.get(components[-1].name, {})
    energy = next(
        (actions[name] for name in ("compute", "mac_random", "mac", "random_compute") if name in actions), None
    )
    target = Target("the architecture", tuple(memories), arithmetic=Arithmetic(components[-1].name, energy=energy))
    return Architecture(target, version == "0.4", tuple(directives))


def _refuse_unused(
    found: Sequence[_Component],
    levels: Sequence[_Component],
    energies: Mapping[str, Mapping[str, float]],
    places: Mapping[str, str],
    variables: Mapping[str, Any],
) -> None:
    """`levels` are the components that are modelled: the storage levels and then the arithmetic unit."""
    for level in levels[:-1]:
        refuse_attributes(level.attributes, variables)
    for network in (x for x in found if _NETWORK.search(x.kind)):
        refuse_attributes(network.attributes, variables, is_network=True)
        if any(energies.get(network.name, {}).values()):
            refuse([unmodelled(f"the network {network.name}", places[network.name], "adds energy")])
    if any(energies.get(level.name, {}).get("leak") for level in levels[:-1]):
        gated = ((x.attributes, key) for x in found for key in _POWER_GATING if x.attributes.get(key))
        refuse(unmodelled(key, attributes.at(key), "lowers the leakage") for attributes, key in gated)
    # The table may list components that are turned off, so a spare entry is a mistake only if a level lacks one.
    lacking = [x.name for x in levels if x.name not in energies and x.kind != "dummy_storage"]
    if lacking and (spare := [name for name in energies if name not in {x.name for x in found}]):
        what = f"the energy table has {spare[0]!r}, which is no component, and lacks {lacking[0]!r}"
        raise TilewrightError(what, places[spare[0]], suggest(spare[0], lacking), DOCS)


def _attributes(node: Table, inherited: Table) -> Table:
    own, merged = section(node.get("attributes"), node.at("attributes"), "attributes"), Table(node.where)
    for key in own:
        # Other tools have attributes of their own, such as `dac_datawidth`, so only a near miss is taken for a mistake.
        is_qualified = key.startswith("metadata_") or key.partition("_")[2] in ("datawidth", "width", "depth")
        if key not in _READ and not is_qualified and difflib.get_close_matches(key, _READ, 1, 0.8):
            raise TilewrightError(f"unknown attribute {key!r}", own.at(key), suggest(key, sorted(_READ)), DOCS)
    if "sparse_optimizations" in node:
        refuse_sparsity(node["sparse_optimizations"], node.at("sparse_optimizations"))
    for key in _POWER_GATING:
        if node.get(key):
            own.put(key, node[key], node.at(key))
    for source in (inherited, own):
        for key, value in source.items():
            merged.put(_ALIASES.get(key, key), value, source.at(key))
    return merged


def _named(node: Table, variables: Mapping[str, Any]) -> tuple[str, int]:
    """`PE[0..167]` is 168 of `PE`."""
    written = str(required(node, "name", "this node"))
    if not (match := re.fullmatch(r"([^\[\]]+?)\s*(?:\[(.+)\.\.(.+)\])?", written)):
        raise TilewrightError(f"cannot read the name {written!r}", node.at("name"), "Write it like 'PE[0..15]'.")
    if match[2] is None:
        return match[1], 1
    first = count(match[2], node.at("name"), "the first instance", variables, 0)
    return match[1], count(match[3], node.at("name"), "the last instance", variables, first) - first + 1


def _subtree(node: Table, inherited: Table, copies: int, variables: Mapping[str, Any]) -> Iterator[_Component]:
    attributes = _attributes(node, inherited)
    for item, where in entries(node.get("local"), node.at("local"), "'local'"):
        local = section(item, where, "a component", _NODE_KEYS)
        (name, instances), own = _named(local, variables), _attributes(local, attributes)
        given = {
            key: count(own[key], own.at(key), key, variables) for key in ("instances", "meshx", "meshy") if key in own
        }
        instances = given.get("instances", instances * copies)
        mesh_x = given.get("meshx") or (max(1, instances // given["meshy"]) if "meshy" in given else None)
        if local.get("enabled", True):
            yield _Component(name, str(local.get("class", "")).lower(), own, instances, mesh_x, where)
    for item, where in entries(node.get("subtree"), node.at("subtree"), "'subtree'"):
        child = section(item, where, "a subtree", _NODE_KEYS)
        yield from _subtree(child, attributes, copies * _named(child, variables)[1], variables)


def _leaves(group: Table) -> Iterator[Table]:
    for item, where in entries(group["nodes"], group.at("nodes"), "'nodes'"):
        node = section(item, where, "a node", _NODE_KEYS)
        tags = ("!Component", "!Element", "!Container", "!Hierarchical", "!Parallel", "!Pipelined", "!Nothing")
        if node.tag and node.tag.lower() not in map(str.lower, tags):
            raise TilewrightError(f"unknown tag {node.tag}", where, suggest(node.tag, tags), DOCS)
        if "nodes" in node:
            yield from _leaves(node)
        elif node.get("enabled", True) and node.tag.lower() != "!nothing":
            yield node


def _nodes(root: Table, variables: Mapping[str, Any], directives: list[Table]) -> Iterator[_Component]:
    inherited, instances, mesh_x = Table(), 1, 1
    for node in _leaves(root):
        name, attributes = str(required(node, "name", "this node")), _attributes(node, inherited)
        mesh = section(node.get("spatial"), node.at("spatial"), "'spatial'", ("meshx", "meshy"))
        x, y = (count(mesh.get(key, 1), mesh.at(key), key, variables) for key in ("meshx", "meshy"))
        if x * y > 1:
            yield _Component(spatial_level(name), "dummy_storage", Table(), instances, mesh_x, node.where)
            instances, mesh_x = instances * x * y, mesh_x * x
        is_container = node.tag.lower() == "!container" or (not node.tag and "class" not in node)
        if is_container:
            inherited = attributes
        else:
            yield _Component(name, str(node.get("class", "")).lower(), attributes, instances, mesh_x, node.where)
        constraints = section(node.get("constraints"), node.at("constraints"), "'constraints'")
        for kind in constraints:
            directive = section(constraints[kind], constraints.at(kind), f"a {kind} constraint")
            directive.put("type", kind, constraints.at(kind))
            directive.put("target", spatial_level(name) if kind == "spatial" else name, node.where)
            if x * y > 1 if kind == "spatial" else not is_container:
                directives.append(directive)


def _fanout(outer: _Component, mesh_x: int, inner: _Component) -> tuple[int, int]:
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


def _memory(component: _Component, is_main: bool, actions: Mapping[str, float], variables: Mapping[str, Any]) -> Memory:
    if component.kind == "dummy_storage":
        return Memory(component.name, "registers", instances=component.instances, keeps=())
    attributes, known = component.attributes, {**variables, **component.attributes}

    def amount(key: str) -> float | None:
        if key not in attributes:
            return None
        if (value := number(attributes[key], attributes.at(key), key, known)) < 1e-9:
            raise TilewrightError(f"{key} must be more than zero", attributes.at(key), docs=DOCS)
        return value

    width, cluster = amount("width"), amount("cluster_size") or 1
    bits = max(1, round(amount("word_bits") or (width or 16) / (amount("block_size") or 1) / cluster))
    block = amount("block_size") or max(1, (width or bits) // (bits * cluster))
    words = amount("entries") or (amount("depth") or 0) * block or (amount("sizekb") or 0) * 8192 // bits
    word, half = bits / 8, (amount("bandwidth") or 0) / 2
    read, write, both = amount("read_bandwidth") or half, amount("write_bandwidth") or half, amount("shared_bandwidth")
    return Memory(
        component.name,
        "main" if is_main else "registers" if "reg" in component.kind else "scratchpad",
        math.ceil(words // (amount("multiple_buffering") or 1) * word) if words else None,
        read * word or None,
        write * word or None,
        instances=component.instances,
        bandwidth=both and both * word,
        word_bits=bits,
        access_bytes=block * word,
        read_energy=actions.get("read"),
        write_energy=actions.get("write"),
        update_energy=actions.get("update"),
        leakage=actions.get("leak", 0),
    )


def _energies(document: Any, where: str) -> tuple[dict[str, dict[str, float]], dict[str, str]]:
    """Returns picojoules by component and action, and each component's place.

    Of an action's variants, Timeloop takes the dearest.
    """
    table = section(document, where, "the energy table", ("version", "tables"))
    found: dict[str, dict[str, float]] = {}
    places = {}
    for item, place in entries(table.get("tables"), table.at("tables"), "'tables'"):
        component = section(item, place, "an energy entry", ("name", "actions"))
        name = re.sub(r"\[[^\]]*\]", "", str(required(component, "name", "this entry"))).rpartition(".")[2]
        places[name] = place
        for entry, line in entries(component.get("actions"), place, "'actions'"):
            action = section(entry, line, "an action", ("name", "arguments", "energy"))
            energy = number(required(action, "energy", "this action"), action.at("energy"), "an energy", {})
            actions, key = found.setdefault(name, {}), str(required(action, "name", "this action"))
            actions[key] = max(actions.get(key, 0), energy)
    return found, places
