"""The problems that importers find in a model, and how the many places of one cause become one problem."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from tilewright.core.diagnostics import Problem, suggest

_SHOWN_PLACES = 5


@dataclass(frozen=True, slots=True)
class BadPin(Problem):
    """A fault in what the user pinned, and not in the model."""


@dataclass(frozen=True, slots=True)
class Symptom(Problem):
    """A problem whose words differ from place to place. Those with an equal `cause` are reported as one."""

    cause: Hashable = None


def located(problems: Iterable[Problem], where: object, docs: str = "") -> list[Problem]:
    """Gives each problem this place and this page of the manual, unless it has its own."""
    return [replace(problem, where=problem.where or str(where), docs=problem.docs or docs) for problem in problems]


def unknown_inputs(pinned: Iterable[str], inputs: Collection[str], docs: str) -> list[Problem]:
    unknown = (name for name in dict.fromkeys(pinned) if name not in inputs)
    return [BadPin(f"the model has no input {name!r}", "", suggest(str(name), inputs), docs) for name in unknown]


def _cause(problem: Problem) -> Hashable:
    cause = getattr(problem, "cause", None)
    return (problem.what, problem.remedy) if cause is None else cause


def by_cause(problems: Iterable[Problem]) -> list[Problem]:
    """The first problem of each cause, which also names a few of the other places and counts them."""
    groups: dict[Hashable, list[Problem]] = {}
    for problem in problems:
        groups.setdefault(_cause(problem), []).append(problem)
    return [_merged(group) for group in groups.values()]


def _merged(group: Sequence[Problem]) -> Problem:
    first, others = group[0], list(dict.fromkeys(problem.where for problem in group))[1:]
    if not others:
        return first
    shown = ", ".join(others[:_SHOWN_PLACES])
    if len(others) > _SHOWN_PLACES:
        shown += f" and {len(others) - _SHOWN_PLACES:,} more, {len(others) + 1:,} places in all"
    return replace(first, what=f"{first.what}. The same cause affects {shown}")
