"""Turns the attributes of a component into a level of memory, or into the arithmetic unit."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.documents import Table
from tilewright.frontend.timeloop import sparse
from tilewright.frontend.timeloop.keys import DOCS, number
from tilewright.frontend.timeloop.tables import Tables
from tilewright.frontend.timeloop.unmodelled import ATTRIBUTES
from tilewright.hardware.sparsity import ACTIONS, COSTED, Sparsity
from tilewright.hardware.target import Arithmetic, Memory

ALIASES = {
    "datawidth": "word_bits",
    "word_width": "word_bits",
    "n_words": "block_size",
    "memory_width": "width",
    "memory_depth": "depth",
    "data_storage_width": "width",
    "data_storage_depth": "depth",
    "mesh_x": "meshx",
    "mesh_y": "meshy",
    "metadata_word_bits": "metadata_datawidth",
    "metadata_width": "metadata_storage_width",
    "metadata_depth": "metadata_storage_depth",
}
_READ = {
    *("block_size", "cluster_size", "entries", "sizekb", "instances", "multiple_buffering", "vector_access_energy"),
    *("read_bandwidth", "write_bandwidth", "shared_bandwidth", "bandwidth", *ALIASES, *ALIASES.values(), *ATTRIBUTES),
}


@dataclass(frozen=True, slots=True)
class Component:
    name: str
    kind: str
    attributes: Table
    instances: int
    mesh_x: int | None
    where: str
    optimizations: tuple[Table, ...] = ()


def check_spelling(attributes: Table) -> None:
    """Other tools have attributes of their own, so a key is a mistake only if it is a slip for one that is missing."""
    given = {ALIASES.get(key, key) for key in attributes}
    for key in attributes.keys() - _READ:
        for near in difflib.get_close_matches(key, sorted(x for x in _READ if abs(len(x) - len(key)) < 2), 1, 0.8):
            if ALIASES.get(near, near) not in given:
                raise TilewrightError(f"unknown attribute {key!r}", attributes.at(key), f"Did you mean {near!r}?", DOCS)


def _amount(component: Component, key: str, variables: Mapping[str, Any], least: float = 1e-9) -> float | None:
    attributes = component.attributes
    if key not in attributes:
        return None
    known = {alias: attributes[name] for alias, name in ALIASES.items() if name in attributes}
    if (value := number(attributes[key], attributes.at(key), key, {**variables, **known, **attributes})) < least:
        raise TilewrightError(
            f"{key} must be {'more than' if least else 'at least'} zero", attributes.at(key), docs=DOCS
        )
    return value


def read_arithmetic(component: Component, tables: Tables, variables: Mapping[str, Any]) -> Arithmetic:
    energies, area = tables.energies.get(component.name), _amount(component, "area", variables, 0)
    energy = _amount(component, "energy", variables, 0) if energies is None else energies.get("computes")
    gates, skips = sparse.read_arithmetic(component.optimizations)
    gated, skipped = ((energies or {}).get(key, energy or 0) for key in ("gated_computes", "skipped_computes"))
    return Arithmetic(
        component.name,
        energy=energy,
        area=tables.areas.get(component.name, area and area / 1e6),
        gates=gates,
        skips=skips,
        gated_energy=gated if gates else 0,
        skipped_energy=skipped if skips else 0,
    )


def read_memory(
    component: Component, is_main: bool, tables: Tables, variables: Mapping[str, Any], is_v4: bool, is_sparse: bool
) -> Memory:
    """`is_sparse` is whether any component of the architecture has a sparse optimization."""
    area = tables.areas.get(component.name)
    if component.kind == "dummy_storage":
        sparsity = _sparsity(component, {}, variables) if component.optimizations else None
        return Memory(
            component.name, "registers", instances=component.instances, keeps=(), area=area, sparsity=sparsity
        )

    def amount(key: str) -> float | None:
        return _amount(component, key, variables)

    width, cluster = amount("width"), amount("cluster_size")
    bits = max(1, round(amount("word_bits") or (width or 16) / (amount("block_size") or 1) / (cluster or 1)))
    block = amount("block_size") or max(1, (width or bits) // (bits * (cluster or 1)))
    words = amount("entries") or (amount("depth") or 0) * block or (amount("sizekb") or 0) * 8192 // bits
    word, half = bits / 8, (amount("bandwidth") or 0) / 2
    read, write, both = amount("read_bandwidth") or half, amount("write_bandwidth") or half, amount("shared_bandwidth")
    cluster = max(1, min(int(cluster or (width or 0) // (bits * block)), 1 << 20))
    if component.name in tables.energies:
        # The instances of a cluster share one wide RAM, and the table's figure is for all of it.
        energies = {key: x if key == "leak" else x / cluster for key, x in tables.energies[component.name].items()}
    else:
        energy = _amount(component, "vector_access_energy", variables, 0)
        energies = {} if energy is None else dict.fromkeys(ACTIONS, energy)
    if not is_v4 and not is_sparse and component.name in tables.energies:
        # Before v4 and Sparseloop, every access to a level costs as much as the dearest kind.
        energies |= dict.fromkeys(ACTIONS, max(energies.get(action, 0) for action in ACTIONS))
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
        read_energy=energies.get("reads"),
        write_energy=energies.get("fills"),
        update_energy=energies.get("updates"),
        leakage=energies.get("leak", 0),
        area=area,
        cluster=cluster,
        power_gated=bool(energies.get("leak")),
        sparsity=_sparsity(component, energies, variables) if is_sparse else None,
    )


def _sparsity(component: Component, energies: Mapping[str, float], variables: Mapping[str, Any]) -> Sparsity:
    """A level with no optimization of its own may still pay to decompress, or to gate for a level that is bypassed."""
    costs = tuple((key, energies[key]) for key in COSTED if energies.get(key))
    keys = ("metadata_datawidth", "metadata_storage_width", "metadata_storage_depth")
    bits, width, depth = (min(int(_amount(component, key, variables, 0) or 0), 1 << 40) for key in keys)
    copies = _amount(component, "multiple_buffering", variables) or 1
    return Sparsity(
        sparse.read_formats(component.optimizations, width),
        sparse.read_savings(component.optimizations),
        min(bits, 4096) if width else 0,
        math.ceil(depth * width / copies / 8) or None,
        min(width, 1 << 20) or 1,
        costs,
    )
