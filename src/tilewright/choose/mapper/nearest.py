"""Says why no mapping was found: which constraints stand in the way, and what the nearest mapping does instead."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tilewright.choose.mapper.batch import evaluate
from tilewright.choose.mapper.build import build
from tilewright.choose.mapper.search import Goal, search
from tilewright.choose.mapper.space import SearchSpace
from tilewright.choose.mapper.templates import Arrangement, template
from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.cost.simulate import simulate
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import Constraint, Spec
from tilewright.kernel.workload import Workload

DOCS = "docs/search.md"
_TEMPLATE_RULES = ("the factor", "the single")


class ImpossibleConstraints(TilewrightError):
    """`nearest` is a legal mapping that breaks them as little as the search could."""

    nearest: Spec


def nothing_fits(
    group: Workload,
    given: Spec | None,
    machine: Machine,
    goal: Goal,
    constraints: Sequence[Constraint],
    failures: Sequence[Problem],
) -> TilewrightError:
    """`given` is the user's template, or None for one statement. `failures` are those of the best candidate."""
    statement, subject = group.statements[0], f"for {group.statements[0].name}"
    reasons = [replace(x, remedy="", docs="") for x in failures if not x.what.startswith("the constraint")]
    for kept, dropped in _relaxations(constraints) if constraints and statement.fixed is None else ():
        unbounded = [replace(constraint, temporal={}, spatial={}) for constraint in kept]
        spec = given or template(group, Arrangement(), machine, unbounded)
        space = SearchSpace(group, spec, machine, kept, open_ended=given is None, lenient=True)
        genes = search(space, replace(goal, effort=max(goal.effort, 1))).finalists[:, :1].copy()
        costs = evaluate(space, genes, goal.rules)
        if any(np.max(ratio) > 1 + 1e-12 for what, ratio in costs.faults.items() if what.startswith(_TEMPLATE_RULES)):
            continue
        try:
            built = build(group, space.mapping(genes[:, 0], costs.steps[:, 0]), machine)
        except TilewrightError:
            continue
        factors = ((limit, int(genes[limit.loops, 0].prod())) for limit in space.limits)
        broken = [(x.rule, x.where, f"has {n:,}") for x, n in factors if not x.low <= n <= x.high]
        if (broken or dropped) and not simulate(built.function, machine, goal.rules).enforced(goal.unchecked):
            named = (
                Problem(f"{rule} cannot be met{'' if given else f' {subject}'}. The nearest mapping {instead}", where)
                for rule, where, instead in dict.fromkeys((*broken, *dropped))
            )
            why = (replace(x, what=f"as constrained, {x.what}") for x in reasons)
            error = ImpossibleConstraints([*named, *why])
            error.nearest = built.mapping
            return error
    where = given.where if given else str(statement.origin[0]) if statement.origin else ""
    what = f"no legal mapping was found {'with any values of its unknowns' if given else subject}"
    head = Problem(f"{what}. The nearest one fails as follows", where, docs=DOCS)
    return TilewrightError([head, *(replace(problem, remedy="", docs="") for problem in failures)])


def _relaxations(constraints: Sequence[Constraint]) -> Iterator[tuple[list[Constraint], list[tuple[str, str, str]]]]:
    """The constraints as they are, then without each tensor that a level must keep, and then without all of those."""
    keeping = [(constraint, tensor) for constraint in constraints for tensor in constraint.keep]
    for dropped in [[], *([pair] for pair in keeping), *([keeping] if len(keeping) > 1 else [])]:
        yield (
            [replace(x, keep=tuple(tensor for tensor in x.keep if (x, tensor) not in dropped)) for x in constraints],
            [(f"the constraint that {x.level} keeps {y}", x.where, "lets it bypass that level") for x, y in dropped],
        )
