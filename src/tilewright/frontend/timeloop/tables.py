"""Reads Accelergy's tables of energies (ERT) and areas (ART), and finds an action under the names that it goes by."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.core.documents import Table
from tilewright.frontend.timeloop.keys import items_of, number, required, section

_VERBS = {"reads": ("read",), "fills": ("fill", "write"), "updates": ("update", "write")}
_PRODUCT = ("mac_random", "mult_random", "mac", "mult", "compute", "random_compute")
_GATED_PRODUCT = ("mac_gated", "mult_gated", "compute_gated", "gated_compute", *_PRODUCT[2:])
_NAMES: Mapping[str, tuple[str, ...]] = {
    **{
        f"{state}{kind}{action}": tuple(f"{prefix}{kind}{verb}" for prefix in prefixes for verb in verbs)
        for state, prefixes in (("", ("random_", "")), ("gated_", ("gated_",)), ("skipped_", ("skipped_", "gated_")))
        for kind in ("", "metadata_")
        for action, verbs in _VERBS.items()
    },
    "compressed": ("compression_count",),
    "decompressed": ("decompression_count",),
    "computes": _PRODUCT,
    "gated_computes": _GATED_PRODUCT,
    "skipped_computes": ("mac_skipped", "mult_skipped", "compute_skipped", "skipped_compute", *_GATED_PRODUCT),
    "leak": ("leak",),
}
"""For each thing that we count, the actions that may give its energy. The first that a component has is taken."""


@dataclass(frozen=True, slots=True)
class Tables:
    energies: Mapping[str, Mapping[str, float]]
    """Picojoules, by component and by what we count."""
    places: Mapping[str, str]
    """Where the energy table lists each component."""
    active: frozenset[str]
    """The components with any action that takes energy."""
    areas: Mapping[str, float]
    """Square millimetres, for one instance."""


def read_tables(energies: tuple[Any, str], areas: tuple[Any, str]) -> Tables:
    """An action costs as much as the dearest of its variants, as in Timeloop."""
    found, places, active = dict[str, dict[str, float]](), {}, set()
    for name, component in _components(*energies, "the energy table", "actions"):
        actions: dict[str, float] = {}
        for entry, line in items_of(component, "actions"):
            action = section(entry, line, "an action", ("name", "arguments", "energy"))
            energy = number(required(action, "energy", "this action"), action.at("energy"), "an energy", {})
            key = str(required(action, "name", "this action"))
            actions[key] = max(actions.get(key, 0), energy)
        if any(actions.values()):
            active.add(name)
        known = {ours: [actions[x] for x in theirs if x in actions] for ours, theirs in _NAMES.items()}
        found[name], places[name] = {ours: x[0] for ours, x in known.items() if x}, component.where
    sizes = {
        name: max(0, number(required(x, "area", "this entry"), x.at("area"), "an area", {})) / 1e6
        for name, x in _components(*areas, "the area table", "area")
    }
    return Tables(found, places, frozenset(active), sizes)


def _components(document: Any, where: str, what: str, key: str) -> Iterator[tuple[str, Table]]:
    """A table calls a component by its whole path, as in `chip.PE[0..15].buffer`."""
    table = section(document, where, what, ("version", "tables"))
    for item, place in items_of(table, "tables"):
        component = section(item, place, f"an entry of {what}", ("name", key))
        yield re.sub(r"\[[^\]]*\]", "", str(required(component, "name", "this entry"))).rpartition(".")[2], component
