"""`tw.Schedule`: the steps that a user asks for, in the names of their own loops."""

from __future__ import annotations

import ast
import inspect
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.diagnostics import suggest
from tilewright.steps.step import ScheduleError

DOCS = "docs/loop-nests.md"
MAX_STEPS = 200
MAX_TEXT = 20_000
MAX_FACTOR = 16
"""Of a skew or a scaling, so that loop variables stay within 32 bits."""
MAX_SIZE = 1 << 24
MAX_UNROLL = 256


@dataclass(frozen=True, slots=True)
class Directive:
    """One call of a method of `Schedule`."""

    method: str
    arguments: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        parts = [*map(repr, self.arguments), *(f"{name}={value!r}" for name, value in self.options)]
        return f"{self.method}({', '.join(parts)})"


class Schedule:
    """A list of steps for `tw.compile(function, schedule=...)`. Each method returns a new, longer schedule.

    Loops go by their variables, and statements by their labels `S0, S1, ...` in source order. A step changes every
    loop of that name, or with `of="S1"` only the one around that statement. Compiling refuses a schedule that would
    change the result. `Schedule(text)` reads what `str(schedule)` writes, without running it as Python.
    """

    __slots__ = ("_directives",)

    def __init__(self, text: str = "") -> None:
        self._directives: tuple[Directive, ...] = _parse(text)._directives if text != "" else ()

    def automatic(self, algorithm: str = "pluto", objective: str = "locality") -> Schedule:
        """Leaves the schedule to the compiler: by `pluto` or `feautrier`, for `locality` or outer `parallelism`."""
        _choice("algorithm", algorithm, ("pluto", "feautrier"))
        _choice("objective", objective, ("locality", "parallelism"))
        return self._then("automatic", algorithm, objective)

    def split(self, loop: str, factor: int, outer: str = "", inner: str = "", *, of: str = "") -> Schedule:
        """Two loops from zero, `<loop>_outer` and `<loop>_inner`, of which the inner runs `factor` times."""
        names = (outer or f"{loop}_outer", inner or f"{loop}_inner")
        return self._then("split", _name(loop), _whole("factor", factor, 1, MAX_SIZE), *map(_name, names), of=of)

    def tile(self, sizes: dict[str, int] | None = None, /, *, of: str = "", **named: int) -> Schedule:
        """`tile(i=32, j=64)` puts loops `i_tile` and `j_tile`, in that order, around those two."""
        if not isinstance(sizes, dict | None) or not (sizes := {**(sizes or {}), **named}):
            raise ScheduleError("tile needs a size for each loop", remedy="Write it as tile(i=32, j=64).")
        checked = {_name(loop): _whole(f"the size of {loop}", size, 1, MAX_SIZE) for loop, size in sizes.items()}
        return self._then("tile", checked, of=of) if "of" in checked else self._then("tile", **checked, of=of)

    def reorder(self, *loops: str, of: str = "") -> Schedule:
        """Puts nested loops in this order, outermost first."""
        if len(loops) < 2:
            raise ScheduleError("reorder needs two loops or more", remedy='Write it as reorder("j", "i").')
        return self._then("reorder", *map(_name, loops), of=of)

    def reverse(self, loop: str, *, of: str = "") -> Schedule:
        return self._then("reverse", _name(loop), of=of)

    def skew(self, loop: str, by: str, factor: int = 1, *, of: str = "") -> Schedule:
        """Adds `factor` times the outer loop `by` to the loop's variable."""
        return self._then("skew", _name(loop), _name(by), _whole("factor", factor, -MAX_FACTOR, MAX_FACTOR), of=of)

    def scale(self, loop: str, factor: int, *, of: str = "") -> Schedule:
        """Multiplies the loop's variable, and its step."""
        return self._then("scale", _name(loop), _whole("factor", factor, 1, MAX_FACTOR), of=of)

    def shift(self, loop: str, offset: int, *, of: str = "") -> Schedule:
        """Adds to the loop's variable."""
        return self._then("shift", _name(loop), _whole("offset", offset, -MAX_SIZE, MAX_SIZE), of=of)

    def fuse(self, loop: str, first: str, second: str) -> Schedule:
        """Joins `loop` around the statement `first` with the loop beside it around `second`."""
        return self._then("fuse", _name(loop), _name(first), _name(second))

    def distribute(self, loop: str, *, of: str = "") -> Schedule:
        """Gives each statement or inner nest its own copy of `loop`, and of the loops directly inside it."""
        return self._then("distribute", _name(loop), of=of)

    def compute_at(self, array: str, loop: str, *, of: str = "") -> Schedule:
        """Computes a local array inside each iteration of its readers' `loop`, just the part that is read there."""
        return self._then("compute_at", _name(array), _name(loop), of=of)

    def stage(
        self, array: str, loop: str = "", *, memory: str = "", layout: str = "", name: str = "", of: str = ""
    ) -> Schedule:
        """Copies what an iteration of `loop` touches of `array` into a buffer, and back if it changes.

        `memory` is one of the target's, or `registers`. `layout` maps the axes, as in `"d1 // 8, d0, d1 % 8"`.
        """
        return self._then(
            "stage", _name(array), loop and _name(loop), memory=memory, layout=layout, name=name and _name(name), of=of
        )

    def parallel(self, loop: str, *, of: str = "") -> Schedule:
        """Shares the loop among the threads."""
        return self._then("parallel", _name(loop), of=of)

    def vectorize(self, loop: str, lanes: int | None = None, *, of: str = "") -> Schedule:
        """Runs `lanes` iterations at once, by default as many as the target's vectors hold."""
        width = [] if lanes is None else [_whole("lanes", lanes, 2, MAX_UNROLL)]
        return self._then("vectorize", _name(loop), *width, of=of)

    def unroll(self, loop: str, factor: int | None = None, *, of: str = "") -> Schedule:
        """Unrolls `factor` iterations at a time, or by default the whole loop."""
        width = [] if factor is None else [_whole("factor", factor, 1, MAX_UNROLL)]
        return self._then("unroll", _name(loop), *width, of=of)

    def _then(self, method: str, /, *arguments: Any, **options: Any) -> Schedule:
        for key in ("of", "memory", "layout") if method != "tile" else ("of",):
            if not isinstance(options.get(key, ""), str):
                raise ScheduleError(f"{key} is {options[key]!r}, not a string", method, docs=DOCS)
        if self._directives and "automatic" in (method, self._directives[0].method):
            raise ScheduleError("automatic() makes the whole schedule, and cannot be combined with other steps")
        if len(self._directives) == MAX_STEPS:
            raise ScheduleError(f"the schedule is longer than the limit of {MAX_STEPS} steps")
        longer = Schedule()
        given = tuple((key, value) for key, value in options.items() if value != "")
        longer._directives = (*self._directives, Directive(method, arguments, given))
        return longer

    def __str__(self) -> str:
        return ".".join(map(str, self._directives))

    def __repr__(self) -> str:
        return ".".join(["Schedule()", *map(str, self._directives)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._directives == other._directives

    def __hash__(self) -> int:
        return hash(str(self))


def directives_of(schedule: Schedule) -> tuple[Directive, ...]:
    return schedule._directives


def _name(name: object) -> str:
    if not isinstance(name, str) or not name.isidentifier():
        raise ScheduleError(
            f"{name!r} is not a name", remedy='Give the name of a loop, array or statement, such as "i".'
        )
    return name


def _whole(what: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= operator.index(value) <= high:
        raise ScheduleError(
            f"{what} is {value!r}", remedy=f"Give a whole number within the limits of {low} and {high}."
        )
    return operator.index(value)


def _choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ScheduleError(f"the {what} is {value!r}", remedy=suggest(str(value), choices))


def _parse(text: str) -> Schedule:
    example = """Write steps as in Python: skew("i", "t").tile(t=8, i=64)."""
    if not isinstance(text, str) or len(text) > MAX_TEXT:
        raise ScheduleError(f"a schedule is a string within the limit of {MAX_TEXT} characters", remedy=example)
    calls = []
    try:
        node: ast.expr | None = ast.parse(f"({text}\n)", mode="eval").body
        while node is not None:
            match node:
                case ast.Call(ast.Attribute(earlier, method), arguments, keywords):
                    node = earlier
                case ast.Call(ast.Name(method), arguments, keywords):
                    node = None
                case _:
                    raise ValueError
            values = {keyword.arg or "": ast.literal_eval(keyword.value) for keyword in keywords}
            calls.append((method, [ast.literal_eval(argument) for argument in arguments], values))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        raise ScheduleError(f"cannot read the schedule {text!r}", remedy=example, docs=DOCS) from None
    schedule, known = Schedule(), [name for name in vars(Schedule) if not name.startswith("_")]
    for method, given, named in reversed(calls):
        if method not in known:
            raise ScheduleError(f"there is no step {method!r}", remedy=suggest(method, known), docs=DOCS)
        try:
            inspect.signature(getattr(schedule, method)).bind(*given, **named)
        except TypeError as error:
            raise ScheduleError(str(error), method, docs=DOCS) from None
        schedule = getattr(schedule, method)(*given, **named)
    return schedule
