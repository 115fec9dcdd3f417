"""Reads what the files ask of the search. Keys that only steer the tool's own algorithm, such as `timeout`, pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tilewright.core.diagnostics import Problem
from tilewright.core.documents import Table
from tilewright.core.records import normal
from tilewright.frontend.timeloop.keys import names, section
from tilewright.frontend.timeloop.unmodelled import unmodelled

SEARCH_TYPES = ("utilization", "parallelism")
"""The types of directive that only narrow the search."""
_OBJECTIVES = {"delay": "latency", "cycle": "latency"}


def read_objective(sections: Iterable[tuple[Any, str]]) -> tuple[str, str] | None:
    """Returns the first metric of a `mapper` section, by our name for it if we have one, and its place."""
    for value, where in sections:
        table = section(value, where, "'mapper'")
        for key in ("optimization_metric", "optimization_metrics", "objective"):
            for metric in map(normal, names(table.get(key))):
                return _OBJECTIVES.get(metric, metric), table.at(key)
    return None


def search_problems(sections: Iterable[tuple[Any, str]], directives: Iterable[Table]) -> Iterator[Problem]:
    """Yields the limits that our search cannot keep. They do not matter to the cost of a given mapping."""
    key, effect = "max_temporal_loops_in_a_mapping", "narrows the search"
    for value, where in sections:
        if (table := section(value, where, "'mapper'")).get(key, -1) != -1:
            yield unmodelled(key, table.at(key), effect)
    for directive in directives:
        if normal(str(directive.get("type"))) in SEARCH_TYPES and directive.get("min"):
            yield unmodelled(f"a directive of type {directive['type']}", directive.where, effect)
        if directive.get("maximize_dims"):
            yield unmodelled("maximize_dims", directive.at("maximize_dims"), effect)
