"""`tw.Schedule`: a schedule as a value, and its one text form.

    version 1
    layer conv1 (convolution 3x3: 1x3x32x32 -> 1x64x32x32):
      split('k', 16, 'ko', 'k', of='output')
      bind('k', 'lanes', of='output')

A line holds one call, or several joined by dots. The text is read as data, and never run as Python.
"""

from __future__ import annotations

import ast
import functools
import importlib
import itertools
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tilewright.core.diagnostics import suggest
from tilewright.kernel.directive import Directive, Name, ScheduleError, checked

FORMAT_VERSION = 1
MAX_LINE = 20_000
MAX_NESTING = 32
DOCS = "docs/schedules.md"
_LAYER = re.compile(r"layer\s+(?P<names>\w+(\s*\+\s*\w+)*)\s*(\((?P<computes>.*)\))?\s*:?")
_SETTING = re.compile(r"(version|scratchpad_bytes)\s+(\d{1,15})")
_OPENING = re.compile(r"(.*\))\s*:")


@dataclass(frozen=True)
class Automatic(Directive):
    """Stands for the steps that the compiler chooses. A nest's are by `pluto` or `feautrier`, for `locality` or outer
    `parallelism`."""

    algorithm: str = "pluto"
    objective: str = "locality"

    def __post_init__(self) -> None:
        for what, choices in (("algorithm", ("pluto", "feautrier")), ("objective", ("locality", "parallelism"))):
            if (value := getattr(self, what)) not in choices:
                raise ScheduleError(f"the {what} is {value!r}", remedy=suggest(str(value), choices))


@dataclass(frozen=True)
class Keep(Directive):
    """Keeps a tensor that passes between layers in the scratchpad `memory`, or stores it `blocked`, or both."""

    array: Name
    memory: str = ""
    blocked: bool = False


@functools.cache
def directives() -> dict[str, type[Directive]]:
    """Every kind of directive by its word. A new one needs only to be defined in one of these packages."""
    for package in map(importlib.import_module, ("tilewright.rewrite", "tilewright.steps")):
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")
    kinds: list[type[Directive]] = [Directive]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {kind.word(): kind for kind in kinds if not kind.__subclasses__() and kind.__name__[0] != "_"}


@dataclass(frozen=True, slots=True)
class Section:
    """The steps for one function."""

    layers: tuple[str, ...] = ()
    """The layers that it computes. A schedule for a loop nest need not name it."""
    steps: tuple[Directive, ...] = ()
    computes: str = ""
    """Its operation and shapes, which tell a layer from one of the same name in another model."""
    where: str = field(default="", compare=False)


class Schedule:
    """Steps for `tw.compile(source, schedule=...)`. Each step is a method, which returns a new, longer schedule.

    Loops go by their variables, and statements by their labels: `S0, S1, ...` in a nest. A step changes every loop of
    that name, or with `of="S1"` only the one around that statement. Compiling refuses a schedule that would change the
    result. `Schedule(text)` reads what `str(schedule)` writes.
    """

    __slots__ = ("scratchpad_bytes", "sections")

    def __init__(self, text: str = "", file: str = "") -> None:
        if not isinstance(text, str):
            raise ScheduleError(f"a {type(text).__name__} is not a schedule", remedy="Give its text.", docs=DOCS)
        self.sections: tuple[Section, ...] = ()
        self.scratchpad_bytes: int | None = None
        """How much of the scratchpad the model may use, if that is not all."""
        _read(text, file, self)

    @staticmethod
    def of(sections: Iterable[Section], scratchpad_bytes: int | None = None) -> Schedule:
        schedule = Schedule()
        schedule.sections, schedule.scratchpad_bytes = tuple(sections), scratchpad_bytes
        return schedule

    def layer(self, name: str) -> Schedule:
        """Makes the following steps go to a model's layer: after those that it has, or else the automatic ones."""
        new = Section((checked("the layer", "Name", name),), (Automatic(),))
        own = next((section for section in self.sections if name in section.layers), new)
        return Schedule.of((*(x for x in self.sections if x is not own), own), self.scratchpad_bytes)

    def __getattr__(self, word: str) -> Callable[..., Schedule]:
        if word not in directives():
            raise AttributeError(f"there is no step {word!r}. {suggest(word, directives())}")

        def longer(*arguments: Any, **keywords: Any) -> Schedule:
            *others, last = self.sections or (Section(),)
            step = replace(directives()[word].called(*arguments, **keywords), where=f"step {len(last.steps) + 1}")
            return Schedule.of((*others, replace(last, steps=(*last.steps, step))), self.scratchpad_bytes)

        longer.__doc__ = directives()[word].__doc__
        return longer

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *directives()]

    def __str__(self) -> str:
        if self._is_chain:
            return ".".join(str(step) for section in self.sections for step in section.steps)
        lines = ["# A schedule for Tilewright. Edit it, and pass it with --schedule.", f"version {FORMAT_VERSION}"]
        if self.scratchpad_bytes is not None:
            lines.append(f"scratchpad_bytes {self.scratchpad_bytes}")
        for section in self.sections:
            lines.append("")
            if section.layers:
                lines.append(
                    f"layer {' + '.join(section.layers)}{f' ({section.computes})' if section.computes else ''}:"
                )
            lines += format_steps(section.steps, "  ")
        return "\n".join(lines) + "\n"

    def __repr__(self) -> str:
        return f"Schedule().{self}".rstrip(".") if self._is_chain else f"Schedule({str(self)!r})"

    @property
    def _is_chain(self) -> bool:
        """Whether it can be written as one line of calls."""
        blocks = (x.layers or any(hasattr(step, "body") for step in x.steps) for x in self.sections)
        return self.scratchpad_bytes is None and not any(blocks)

    def __eq__(self, other: object) -> bool:
        own = self.sections, self.scratchpad_bytes
        return isinstance(other, Schedule) and own == (other.sections, other.scratchpad_bytes)

    def __hash__(self) -> int:
        return hash(self.sections)


def format_steps(steps: Sequence[Directive], indent: str) -> Iterator[str]:
    for step in steps:
        body = getattr(step, "body", ())
        yield f"{indent}{step}:" if body else f"{indent}{step}"
        yield from format_steps(body, f"{indent}  ")


class _Line(NamedTuple):
    where: str
    indent: int
    text: str


def _logical_lines(text: str, file: str) -> list[_Line]:
    """The lines that hold more than a comment. A call or a chain of calls may run on into the next line."""
    lines: list[_Line] = []
    physical = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))
    for number, line in enumerate(physical, 1):
        where = f"{file}:{number}" if file else f"line {number}" if len(physical) > 1 else ""
        code, last = line.partition("#")[0].strip(), lines[-1].text if lines else ""
        if len(code) + len(last) > MAX_LINE:
            raise ScheduleError(f"this line is over the limit of {MAX_LINE} characters", where)
        if code and (last.count("(") > last.count(")") or last.endswith(".")):
            lines[-1] = lines[-1]._replace(text=f"{last} {code}")
        elif code:
            lines.append(_Line(where, len(line.expandtabs()) - len(line.expandtabs().lstrip()), code))
    return lines


def _read(text: str, file: str, schedule: Schedule) -> None:
    blocks: list[tuple[Section, list[_Line]]] = [(Section(), [])]
    for line in _logical_lines(text, file):
        if header := _LAYER.fullmatch(line.text):
            names = tuple(name.strip() for name in header["names"].split("+"))
            blocks.append((Section(names, (), " ".join((header["computes"] or "").split()), where=line.where), []))
        elif not (setting := _SETTING.fullmatch(line.text)):
            blocks[-1][1].append(line)
        elif setting[1] == "scratchpad_bytes":
            schedule.scratchpad_bytes = int(setting[2])
        elif int(setting[2]) != FORMAT_VERSION:
            raise ScheduleError(f"this schedule has the format version {setting[2]}", line.where, "Upgrade Tilewright.")
    sections = (replace(section, steps=_steps(lines)) for section, lines in blocks)
    schedule.sections = tuple(section for section in sections if section.layers or section.steps)


def _steps(lines: Sequence[_Line], depth: int = 0) -> tuple[Directive, ...]:
    steps: list[Directive] = []
    position = 0
    while position < len(lines):
        line, position = lines[position], position + 1
        opening = _OPENING.fullmatch(line.text)
        try:
            for step in _calls(opening[1] if opening else line.text):
                steps.append(replace(step, where=line.where or f"step {len(steps) + 1}"))
        except ScheduleError as error:
            problems = [replace(x, where=", ".join(filter(None, (line.where, x.where)))) for x in error.problems]
            raise ScheduleError(problems) from None
        if opening:
            if not hasattr(steps[-1], "body") or depth == MAX_NESTING:
                raise ScheduleError(f"{steps[-1].word()} cannot hold other steps here", line.where, "Remove the colon.")
            inside = list(itertools.takewhile(lambda x, line=line: x.indent > line.indent, lines[position:]))  # type: ignore[misc]
            steps[-1] = replace(steps[-1], body=_steps(inside, depth + 1))  # type: ignore[call-arg]
            position += len(inside)
    return tuple(steps)


def _calls(text: str) -> Iterator[Directive]:
    calls = []
    try:
        node: ast.expr | None = ast.parse(text.removeprefix("."), mode="eval").body
        while node is not None:
            match node:
                case ast.Call(ast.Attribute(earlier, word), arguments, keywords):
                    node = earlier
                case ast.Call(ast.Name(word), arguments, keywords):
                    node = None
                case _:
                    raise ValueError
            values = {keyword.arg or "": ast.literal_eval(keyword.value) for keyword in keywords}
            calls.append((word, [ast.literal_eval(argument) for argument in arguments], values))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        remedy = """Write steps as in Python: skew("i", "t").tile(t=8, i=64)."""
        raise ScheduleError(f"cannot read {text!r:.200} in the schedule", remedy=remedy, docs=DOCS) from None
    for word, given, named in reversed(calls):
        if word not in directives():
            raise ScheduleError(f"there is no step {word!r}", remedy=suggest(word, directives()), docs=DOCS)
        yield directives()[word].called(*given, **named)
