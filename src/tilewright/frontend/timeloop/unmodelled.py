"""Refuses the keys that change Timeloop's result and that the cost model has no rule for.

A key passes while it has the value that Timeloop takes by default, since its front end writes many of them out.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.core.documents import Table
from tilewright.frontend.timeloop.keys import DOCS, number, section

ATTRIBUTES: Mapping[str, tuple[float, str]] = {
    "network_fill_latency": (0, "adds cycles"),
    "network_drain_latency": (0, "adds cycles"),
    "per_dataspace_bandwidth_consumption_scale": (1, "scales the bandwidth that a data space takes"),
    "reduction_supported": (1, "decides where partial sums are added"),
    "min_utilization": (0, "rules out mappings with small tiles"),
    "allow_overbooking": (0, "lets tiles overflow a level"),
    "addr_gen_energy": (0, "adds energy to each access"),
}
"""For each attribute of a storage level: its default, and what another value does in Timeloop."""

_NETWORK_ATTRIBUTES: Mapping[str, tuple[float, str]] = {
    **dict.fromkeys(
        ("network_fill_latency", "network_drain_latency", "fill_latency", "drain_latency"), (0, "adds cycles")
    ),
    **dict.fromkeys(("energy", "router_energy", "wire_energy", "adder_energy"), (0, "adds energy")),
    **dict.fromkeys(("energy_per_hop", "energy_per_ingress"), (0, "adds energy")),
}
_SWITCH_DEFAULTS = {"TIMELOOP_ENABLE_FIRST_READ_ELISION": "1", "TIMELOOP_ENABLE_UPDATED_RMW": "0"}
_PRINTING_SWITCHES = ("TIMELOOP_HIDE_", "TIMELOOP_OUTPUT_", "TIMELOOP_PRINT_", "TIMELOOP_ENABLE_TRAC")


def unmodelled(key: str, where: str, effect: str) -> Problem:
    what = f"{key} {effect} in Timeloop, which Tilewright does not model"
    return Problem(what, where, "Remove it to get the result without it.", DOCS)


def refuse(problems: Iterable[Problem]) -> None:
    if listed := list(dict.fromkeys(problems)):
        raise TilewrightError(listed)


def refuse_attributes(attributes: Table, variables: Mapping[str, Any], is_network: bool = False) -> None:
    def differs(key: str, default: float) -> bool:
        given = attributes[key]
        values = given.values() if isinstance(given, Mapping) else [given]
        known = {**variables, **attributes}
        return any((x if isinstance(x, bool) else number(x, attributes.at(key), key, known)) != default for x in values)

    refuse(
        unmodelled(key, attributes.at(key), effect)
        for key, (default, effect) in (_NETWORK_ATTRIBUTES if is_network else ATTRIBUTES).items()
        if key in attributes and differs(key, default)
    )


def refuse_switches(value: Any, where: str) -> None:
    """`value` is a `globals` section, whose environment variables can change Timeloop's rules."""
    switches = section(value, where, "'globals'").get("environment_variables")
    if not isinstance(switches, Table):
        return
    for name, setting in switches.items():
        is_default = _SWITCH_DEFAULTS.get(name) == str(setting)
        if name.startswith("TIMELOOP_") and not name.startswith(_PRINTING_SWITCHES) and not is_default:
            refuse([unmodelled(name, switches.at(name), "changes the rules of counting")])
