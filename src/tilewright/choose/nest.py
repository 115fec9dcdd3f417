"""Schedules a user's loop nest: the one function that the pipeline calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.core.diagnostics import notice
from tilewright.core.sizes import Dimension, is_fixed
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Directive, ScheduleError
from tilewright.kernel.kernel import Kernel
from tilewright.steps.regions import Inside, change_region, region_names
from tilewright.steps.reschedule import HoldSums, Reschedule
from tilewright.steps.schedule import DOCS, Automatic, Schedule, format_steps
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.transforms import Shift, Skew
from tilewright.tree.nodes import Assign, Block, FloatMode, Function, Node, Tile
from tilewright.tree.traversal import children, local_buffers, rewrite

AUTOMATIC_OPERATIONS = 12_000_000
MAX_STEPS = 200


def schedule_nest(
    function: Function, target: Target, threads: int, schedule: object, float_mode: FloatMode
) -> Scheduled:
    """`schedule` is `auto`, `none`, a `Schedule` or the text of one. The steps of the result hold no `automatic()`."""
    body = rewrite(function.body, lambda x: replace(x, float_mode=float_mode) if isinstance(x, Assign) else x)
    scheduled = with_steps(replace(function, body=body), target, threads, nest_steps(schedule, function))
    if not scheduled.steps:
        return scheduled
    from tilewright.steps.polyhedral.unskew import unskew

    is_skewed = any(isinstance(step, Skew | Shift) for step in scheduled.steps)
    tree = unskew(scheduled.function, function) if is_skewed else scheduled.function
    return replace(scheduled, tree=replace(tree, note="\n".join(["Schedule:", *format_steps(scheduled.steps, "  ")])))


def with_steps(function: Function, target: Target, threads: int, steps: Sequence[Directive]) -> Scheduled:
    """The scheduled nest, with the variables of its loops still skewed and shifted as the user's steps left them."""
    if not steps:
        return _as_written(function, target)
    if target.gpu:
        from tilewright.choose.gpu.nest import with_gpu_steps

        return with_gpu_steps(_as_written(function, target), steps)
    from tilewright.choose.polyhedral.automatic import choose_steps
    from tilewright.steps.polyhedral.dead_stores import without_dead_clearing
    from tilewright.steps.polyhedral.directed import settled
    from tilewright.steps.polyhedral.tighten import tighten
    from tilewright.tree.polyhedra import TooIntricate, limited_effort

    scheduled = None
    if isinstance(how := steps[0], Automatic):
        steps = steps[1:]
        try:
            with limited_effort(f"scheduling {function.name}", AUTOMATIC_OPERATIONS):
                start = _as_written(without_dead_clearing(function), target)
                start = _inside_blocks(start, threads, lambda region, n: choose_steps(region, target, n, how))
                chosen = choose_steps(start.function, target, threads, how)
                scheduled = settled(start, chosen) if chosen or start.steps else None
        except TooIntricate as error:
            notice(f"{error.problems[0].what}; keeping the loops' order")
        except ScheduleError as error:
            notice(f"the automatic schedule of {function.name} is refused, so the loops keep their order: {error}")
        if not steps:
            return scheduled or _as_written(function, target)
    with limited_effort(f"checking the schedule of {function.name}"):
        scheduled = settled(scheduled or _as_written(without_dead_clearing(function), target), steps)
        is_tight = all(isinstance(step, Reschedule | HoldSums | Inside) for step in scheduled.steps)
        return scheduled if is_tight else replace(scheduled, tree=tighten(scheduled.function))


def _as_written(function: Function, target: Target) -> Scheduled:
    """Unlike a layer's arrays, those of a nest keep their run-time extents, and so are dense at every size."""
    return Scheduled(Kernel.of(function), target, tree=function)


def _inside_blocks(start: Scheduled, threads: int, choose: Callable[[Function, int], list[Directive]]) -> Scheduled:
    """Schedules each nest that is under control from data, if it has loops to reorder or work for threads."""
    from tilewright.steps.polyhedral.directed import settled

    function, steps = start.function, list[Directive]()
    has_heap = any(isinstance(name, Dimension) for name, _ in function.symbols)

    def schedule(region: Function) -> Function:
        # A loop over a row of a sparse matrix is too short to share.
        workers = 1 if any(isinstance(name, Dimension) and name.measured for name, _ in region.symbols) else threads
        chosen = choose(region, workers) if _depth(region.body) > 1 or workers > 1 else []
        if not any(isinstance(step, Reschedule) for step in chosen):
            return region
        result = settled(Scheduled(Kernel.of(region), start.target), chosen).function
        if not has_heap and not all(is_fixed(buffer.shape) for buffer in local_buffers(result.body)):
            return region
        steps.append(Inside(name, tuple(chosen)))
        return result

    for name in region_names(function):
        function = change_region(function, name, schedule)
    return replace(start, steps=tuple(steps), tree=function) if steps else start


def _depth(node: Node) -> int:
    inner = 0 if isinstance(node, Block) else max(map(_depth, children(node)), default=0)
    return inner + (len(node.loops) if isinstance(node, Tile) else 0)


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
    steps = tuple(step for section in schedule.sections for step in section.steps)
    if len(steps) > MAX_STEPS:
        raise ScheduleError(f"the schedule is longer than the limit of {MAX_STEPS} steps", steps[MAX_STEPS].where)
    return steps
