"""What every line of a schedule has in common: a word, checked arguments, and one way to be written."""

from __future__ import annotations

import inspect
import operator
import re
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Self

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.hardware.instructions import INSTRUCTIONS, Instruction
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.tree.formula import Axes

# A field's annotation says which values a user may give it.
Name = str
Size = int
Count = int
Factor = int
Multiple = int
Offset = int
Extent = int

MAX_SIZE = 1 << 24
MAX_UNROLL = 256
MAX_FACTOR = 16
"""The largest factor of a skew or a scaling, so that loop variables stay within 32 bits."""
_LIMITS = {
    "Size": (1, MAX_SIZE),
    "Count": (1, MAX_UNROLL),
    "Factor": (-MAX_FACTOR, MAX_FACTOR),
    "Multiple": (1, MAX_FACTOR),
    "Offset": (-MAX_SIZE, MAX_SIZE),
    "Extent": (0, 1 << 40),
}
_KEYWORDS = ("of", "doubled", "shape")


class ScheduleError(TilewrightError):
    """A step does not fit the loops, or would change the result."""


@dataclass(frozen=True)
class Directive:
    """One line of a schedule. It is written as a call, whose word is the name of the class in lower case.

    Fields from `of` or from a flag on are written as keywords. A field `body` holds directives, written indented below.
    """

    where: str = field(default="", compare=False, repr=False, kw_only=True)
    """The place where the user wrote it."""

    @classmethod
    def word(cls) -> str:
        return re.sub(r"(?<=.)([A-Z])", r"_\1", cls.__name__).lower()

    @classmethod
    def called(cls, /, *arguments: Any, **keywords: Any) -> Self:
        """Makes one from the arguments that a user wrote."""
        signature = inspect.signature(cls)
        written = [x for x in signature.parameters.values() if x.name not in ("where", "body")]
        try:
            signature.replace(parameters=written).bind(*arguments, **keywords)
        except TypeError as error:
            raise ScheduleError(str(error), cls.word(), f"It takes {', '.join(x.name for x in written)}.") from None
        given = cls(*arguments, **keywords)
        values = ((x, getattr(given, x.name)) for x in fields(cls) if x.compare)
        changed = ((x, value) for x, value in values if type(value) is not type(x.default) or value != x.default)
        return replace(given, **{x.name: checked(x.name, str(x.type), value) for x, value in changed})

    def __str__(self) -> str:
        positional, named, is_keyword = list[object](), list[str](), False
        for x in fields(self):
            value = getattr(self, x.name)
            is_keyword = is_keyword or x.name in _KEYWORDS or (isinstance(value, bool) and x.default is not MISSING)
            if x.compare and x.name != "body" and not is_keyword:
                positional.append(value)
            elif x.compare and x.name != "body" and value != x.default:
                named.append(f"{x.name}={value!r}")
        while positional and positional[-1] in ("", None):
            positional.pop()
        return f"{self.word()}({', '.join([*map(repr, positional), *named])})"

    def blamed(self, error: TilewrightError) -> ScheduleError:
        """The error, with this directive as the place of each problem that has none yet."""
        where = f"{self.where}, {self}" if self.where else str(self)
        return ScheduleError([replace(problem, where=problem.where or where) for problem in error.problems])


def checked(what: str, kind: str, value: Any) -> Any:
    """The value of a field whose annotation is `kind`."""
    kind = kind.removesuffix(" | None")
    if entries := re.fullmatch(r"tuple\[(\w+), \.\.\.\]", kind):
        if not isinstance(value, list | tuple):
            raise ScheduleError(f"{what} is {value!r:.80}", remedy="Give a tuple, as in (2, 3) or ('i',).")
        values = tuple(checked(what, entries[1], entry) for entry in value)
        if entries[1] == "Name" and len(set(values)) < len(values):
            raise ScheduleError(f"something is named twice in {values!r:.80}", remedy="Give each name once.")
        return values
    if kind in _LIMITS:
        low, high = _LIMITS[kind]
        if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= operator.index(value) <= high:
            remedy = f"Give a whole number within the limits of {low} and {high}."
            raise ScheduleError(f"{what} is {value!r:.80}", remedy=remedy)
        return operator.index(value)
    if kind == "Name" and not (isinstance(value, str) and value.isidentifier()):
        remedy = 'Give the name of a loop, array or statement, such as "i".'
        raise ScheduleError(f"{value!r:.80} is not a name", remedy=remedy)
    if not isinstance(value, bool if kind == "bool" else str):
        raise ScheduleError(
            f"{what} is {value!r:.80}", remedy="Give True or False." if kind == "bool" else "Give text."
        )
    return value


@dataclass(frozen=True)
class Rewrite(Directive):
    """A directive that changes a kernel's formulas. Rewrites come before the steps that shape its loops."""

    def apply(self, kernel: Kernel, target: Target) -> Kernel:
        """Raises `ScheduleError` where the rewrite does not fit the kernel, or would change its result."""
        raise NotImplementedError


def target_instruction(name: str, target: Target) -> Instruction:
    """The instruction that a directive names."""
    offered = {x.name: x for x in INSTRUCTIONS.values() if x.is_among(target.vector.instructions)}
    if name not in offered:
        remedy = (
            "Replay a schedule on the target that it was made for, or put automatic() in place of the layer's steps."
        )
        raise ScheduleError(f"the target {target.name} has no instruction {name!r}", remedy=remedy)
    return offered[name]


def reduction_stage(kernel: Kernel, label: str) -> KernelStage:
    """The stage that a rewrite names with `of`."""
    stage = kernel.stage(label)
    if stage is None or stage.formula.reduction is None:
        labels = [stage.label for stage in kernel.stages if stage.formula.reduction]
        raise ScheduleError(f"there is no reduction {label!r}", remedy=suggest(label, labels))
    return stage


def check_axis(name: str, axes: Axes) -> None:
    if name not in dict(axes):
        raise ScheduleError(f"there is no loop {name!r} here", remedy=suggest(name, dict(axes)))
