"""Several targets for one library, which picks the best that its processor can run."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.hardware.instructions import offered
from tilewright.hardware.load import FAMILIES, load_target, plain_name
from tilewright.hardware.target import Target, Toolchain

DOCS = "docs/shipping.md#one-library-for-several-processors"
CHECKED_ARCHITECTURES = ("x86_64", "aarch64")
"""Those on which generated code can ask the processor what it has."""

_INSTRUCTION_FLAG = re.compile(r"-m(arch=|cpu=|avx|s?sse|fma|f16c|bmi|lzcnt|movbe|popcnt)")

Named = str | os.PathLike[str] | Target


def load_targets(given: Named | Sequence[Named]) -> tuple[Target, ...]:
    """The targets that a name, a family or a list of them stands for, with the best first."""
    listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not listed or not all(isinstance(x, str | os.PathLike | Target) for x in listed):
        remedy = "Give a target's name or the path of its file, or a list of them."
        raise TilewrightError(f"target is {given!r:.80}", remedy=remedy)
    targets = [load_target(member) for x in listed for member in _members(x)]
    for target in targets:
        if target.toolchain is None:
            what = f"the target {target.name} has no toolchain, so it can be simulated but not compiled for"
            remedy = "Use `tilewright map`, or choose another --target."
            raise TilewrightError(what, remedy=remedy, docs="docs/targets.md")
    targets = list(dict.fromkeys(targets))
    return tuple(_distinct(sorted(_checked(targets), key=_rank, reverse=True)) if len(targets) > 1 else targets)


def for_any_processor(toolchain: Toolchain) -> Toolchain:
    """The toolchain for the code around a model, which has to run before the processor has been asked."""
    if toolchain.architecture not in CHECKED_ARCHITECTURES:
        return toolchain
    return replace(toolchain, cpu="", flags=tuple(x for x in toolchain.flags if not _INSTRUCTION_FLAG.match(x)))


def _members(given: Named) -> Sequence[Named]:
    if not isinstance(given, str):
        return [given]
    if "," in given and not os.path.lexists(given):
        return [member for part in given.split(",") for member in _members(part.strip())]
    return FAMILIES.get(plain_name(given), [given])


def _toolchain(target: Target) -> Toolchain:
    assert target.toolchain
    return target.toolchain


def _checked(targets: Sequence[Target]) -> Sequence[Target]:
    def refusal(reason: str, remedy: str = "Compile once for each.") -> TilewrightError:
        names = ", ".join(target.name for target in targets)
        return TilewrightError(f"the targets {names} cannot share a library: {reason}", "--target", remedy, DOCS)

    for key, plural in (("architecture", "architectures"), ("triple", "systems"), ("compiler", "compilers")):
        if len({getattr(_toolchain(target), key) for target in targets} - {"", ()}) > 1:
            raise refusal(f"they are for different {plural}")
    for target in targets:
        if target.gpu or _toolchain(target).architecture not in ("", *CHECKED_ARCHITECTURES):
            raise refusal("only code for x86-64 and AArch64 can ask its processor what it has")
        if not target.caches or any(memory.kind == "scratchpad" for memory in target.memories):
            raise refusal(f"{target.name} has a scratchpad, or no caches")
    if not any(_toolchain(target).architecture for target in targets):
        raise refusal("none names its architecture", "Add 'architecture' to their toolchain sections.")
    if len({target.name for target in targets}) < len(targets):
        raise refusal("two of them have the same name", "Change 'name' in one of the target files.")
    return targets


def _rank(target: Target) -> tuple[object, ...]:
    unit = target.vector
    dots = [x.group / x.slots for x in offered(unit.instructions, "dot") if x.accumulator.is_integer]
    return (
        unit.bytes,
        "fma" in unit.instructions,
        max(dots, default=0),
        len(unit.instructions),
        _toolchain(target).flags,
    )


def _distinct(targets: Sequence[Target]) -> list[Target]:
    kept: dict[tuple[str, ...], Target] = {}
    for target in targets:
        needs = (*_toolchain(target).flags, *_toolchain(target).extra_flags)
        if (first := kept.setdefault(needs, target)) is not target:
            notice(f"{target.name} is left out: it needs the same instructions as {first.name}, so it would never run.")
    return list(kept.values())
