"""Schedules a user's loop nest: the one function that the pipeline calls."""

from __future__ import annotations

from dataclasses import replace

from tilewright.core.diagnostics import notice
from tilewright.hardware.target import Target
from tilewright.steps.directives import CHANGE_STORAGE
from tilewright.steps.schedule import DOCS, Schedule, directives_of
from tilewright.steps.step import ScheduleError
from tilewright.tree.nodes import Assign, FloatMode, Function
from tilewright.tree.traversal import rewrite

AUTOMATIC_OPERATIONS = 12_000_000


def schedule_nest(
    function: Function, target: Target, threads: int, schedule: object, float_mode: FloatMode
) -> Function:
    """`schedule` is `auto`, `none`, a `Schedule` or the text of one. The statements must have been labelled."""
    body = rewrite(
        function.body, lambda node: replace(node, float_mode=float_mode) if isinstance(node, Assign) else node
    )
    function, steps = replace(function, body=body), _as_schedule(schedule)
    scheduled = in_scheduled_coordinates(function, target, threads, steps)
    if all(directive.method not in ("skew", "shift") for directive in directives_of(steps)):
        return scheduled

    from tilewright.steps.polyhedral.unskew import unskew

    return unskew(scheduled, function)


def in_scheduled_coordinates(function: Function, target: Target, threads: int, schedule: Schedule) -> Function:
    """The scheduled nest, with the variables of its loops still skewed and shifted as the user's steps left them."""
    if not (directives := directives_of(schedule)):
        return function

    from tilewright.choose.polyhedral.automatic import schedule_automatically
    from tilewright.steps.polyhedral.dead_stores import without_dead_clearing
    from tilewright.steps.polyhedral.directed import apply_directives
    from tilewright.tree.polyhedra import TooIntricate, limited_effort

    if directives[0].method != "automatic":
        with limited_effort(f"checking the schedule of {function.name}"):
            return apply_directives(without_dead_clearing(function), directives, target)
    algorithm, objective = directives[0].arguments
    try:
        with limited_effort(f"scheduling {function.name}", AUTOMATIC_OPERATIONS):
            plain = without_dead_clearing(function)
            return schedule_automatically(plain, target, threads, algorithm == "feautrier", objective == "parallelism")
    except TooIntricate as error:
        notice(f"{error.problems[0].what}; keeping the loops' order")
        return function


def without_storage_steps(schedule: object) -> Schedule:
    """The steps that only reorder the nest's own iterations."""
    return Schedule(".".join(str(x) for x in directives_of(_as_schedule(schedule)) if x.method not in CHANGE_STORAGE))


def _as_schedule(schedule: object) -> Schedule:
    if isinstance(schedule, str):
        schedule = Schedule({"none": "", "auto": "automatic()"}.get(schedule, schedule))
    if not isinstance(schedule, Schedule):
        what = f"a {type(schedule).__name__} is not a schedule for a loop nest"
        raise ScheduleError(what, remedy='Pass "auto", "none" or a tw.Schedule.', docs=DOCS)
    return schedule
