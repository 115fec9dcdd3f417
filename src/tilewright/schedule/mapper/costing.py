"""Builds a mapping's tree and costs it, under the rules of the dialect that its workload came in."""

from __future__ import annotations

from typing import Literal

from tilewright.core.diagnostics import Problem
from tilewright.cost.simulate import Simulation
from tilewright.cost.traffic import Rules
from tilewright.frontend.study import Study


def rules_for(study: Study, counting: Literal["exact", "timeloop"] | None = None) -> Rules:
    counting = counting or ("exact" if study.dialect == "tilewright" else "timeloop")
    as_timeloop = study.dialect.startswith("timeloop") or (study.dialect, counting) == ("tilewright", "timeloop")
    return Rules(counting, roofline=as_timeloop, fills_zeros=(study.dialect, counting) == ("timeloop-v3", "timeloop"))


def enforced(simulation: Simulation, unchecked: frozenset[str]) -> tuple[Problem, ...]:
    """The problems that make a mapping illegal."""
    arrays = () if "spatial" in unchecked else simulation.array_problems
    return arrays + (() if "mem" in unchecked else simulation.capacity_problems)
