"""Schedules a user's loop nest: the one function that the pipeline calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.core.diagnostics import notice
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Directive, ScheduleError
from tilewright.steps.schedule import DOCS, Automatic, Schedule
from tilewright.steps.transforms import Shift, Skew
from tilewright.tree.labels import label_statements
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
    function, steps = replace(function, body=body), nest_steps(schedule, function)
    scheduled = in_scheduled_coordinates(function, target, threads, steps)
    if not any(isinstance(step, Skew | Shift) for step in steps) or isinstance(steps[0], Automatic):
        return scheduled
    from tilewright.steps.polyhedral.unskew import unskew

    return unskew(scheduled, function)


def in_scheduled_coordinates(function: Function, target: Target, threads: int, steps: Sequence[Directive]) -> Function:
    """The scheduled nest, with the variables of its loops still skewed and shifted as the user's steps left them."""
    if not steps:
        return function
    from tilewright.steps.polyhedral.dead_stores import without_dead_clearing
    from tilewright.steps.polyhedral.directed import apply_directives
    from tilewright.tree.polyhedra import limited_effort

    if isinstance(steps[0], Automatic):
        function, steps = _automatic(function, target, threads, steps[0]), steps[1:]
        if not steps:
            return function
        function = label_statements(function)
    with limited_effort(f"checking the schedule of {function.name}"):
        return apply_directives(without_dead_clearing(function), steps, target)


def _automatic(function: Function, target: Target, threads: int, how: Automatic) -> Function:
    from tilewright.choose.polyhedral.automatic import schedule_automatically
    from tilewright.steps.polyhedral.dead_stores import without_dead_clearing
    from tilewright.tree.polyhedra import TooIntricate, limited_effort

    try:
        with limited_effort(f"scheduling {function.name}", AUTOMATIC_OPERATIONS):
            feautrier, parallelism = how.algorithm == "feautrier", how.objective == "parallelism"
            return schedule_automatically(without_dead_clearing(function), target, threads, feautrier, parallelism)
    except TooIntricate as error:
        notice(f"{error.problems[0].what}; keeping the loops' order")
        return function


def nest_steps(schedule: object, function: Function) -> tuple[Directive, ...]:
    """The steps that `schedule` has for the nest."""
    if isinstance(schedule, str):
        schedule = Schedule({"none": "", "auto": "automatic()"}.get(schedule, schedule))
    if not isinstance(schedule, Schedule):
        what = f"a {type(schedule).__name__} is not a schedule for a loop nest"
        raise ScheduleError(what, remedy='Pass "auto", "none" or a tw.Schedule.', docs=DOCS)
    for section in schedule.sections:
        if section.layers not in ((), (function.name,)):
            what = f"the layer {' + '.join(section.layers)} is not the function {function.name}"
            raise ScheduleError(what, section.where, "The schedule is for another source. Correct or remove this line.")
    return tuple(step for section in schedule.sections for step in section.steps)
