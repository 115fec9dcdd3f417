"""The keys of a target that a sweep varies, and the target that each combination of their values gives."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.api.sweep.points import DOCS
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.documents import parse_document, parse_scalar, read_text
from tilewright.core.records import normal
from tilewright.frontend.timeloop.architecture import spatial_level
from tilewright.frontend.timeloop.templates import is_template
from tilewright.hardware import units
from tilewright.hardware.load import builtin_names, target_text
from tilewright.hardware.scaling import growth
from tilewright.hardware.target import Memory, Target
from tilewright.hardware.target_file import describe_target, read_target
from tilewright.hardware.target_schema import TargetFile
from tilewright.hardware.units import SIZES, number_and_unit
from tilewright.kernel.workload import spelled

_MESHES = {"meshx": "x", "meshy": "y"}
"""The keys of an array in Timeloop's files, and the axis of a fanout that each sets."""


def parse_settings(texts: Sequence[str]) -> dict[str, list[str]]:
    """Reads settings such as `buffer.size=64KiB,128KiB`."""
    settings: dict[str, list[str]] = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        values = [value.strip() for value in listed.split(",")]
        if not name.strip() or not all(values):
            raise TilewrightError(
                f"cannot read {text!r}", "--vary", "Write it as --vary buffer.size=64KiB,128KiB.", DOCS
            )
        if normal(name.strip()) in map(normal, settings):
            raise TilewrightError(f"{name!r} is varied twice", "--vary", "List all its values at once.")
        settings[name.strip()] = list(dict.fromkeys(_with_shared_unit(name, values)))
    return settings


def _with_shared_unit(name: str, values: list[str]) -> list[str]:
    """In `4,8,16GB/s`, every value has the unit of the last."""
    quantities = [quantity for quantity in map(number_and_unit, values) if quantity]
    if len(quantities) < len(values) or len({bool(unit) for _, unit in quantities}) == 1:
        return values
    bare = [number for number, _ in itertools.takewhile(lambda quantity: not quantity[1], quantities)]
    (first, unit), *others = quantities[len(bare) :]
    # In `256,512,1KiB,2KiB` the bare numbers are bytes. `8,4KiB` could be either.
    may_be_bytes = bare and unit.lower() in map(str.lower, SIZES) and bare == sorted(bare) and bare[-1] > first
    if not others and not may_be_bytes:
        return [*(f"{value}{unit}" for value in values[:-1]), values[-1]]
    ascends = all(own and (number > first or own != unit) for number, own in others)
    if others and may_be_bytes and ascends:
        return values
    raise TilewrightError(f"only some of the values of {name} have a unit", "--vary", "Give each its unit.", DOCS)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {normal(key): _plain(part) for key, part in value.items()}
    return [_plain(part) for part in value] if isinstance(value, list | tuple) else value


def as_number(value: Any) -> float | None:
    """Reads a figure, or a setting with any unit."""
    if not isinstance(value, str):
        return None if value is None else float(value)
    readers = (units.parse_energy, units.parse_area, units.parse_frequency)
    for read in (*readers, lambda x: units.read_size(x)[0], lambda x: units.parse_bandwidth(x)[0]):
        with contextlib.suppress(TilewrightError):
            return read(value)
    return {"false": 0, "true": 1}.get(value.lower())


class Variants:
    """A target whose keys can be set. The others stay as `source` writes them, but for those that follow a size."""

    def __init__(self, target: Target, source: str | None) -> None:
        self._target, self._document = target, _plain(describe_target(target))
        if source is not None and (source.lower() in builtin_names() or os.path.isfile(source)):
            text = target_text(source) if source.lower() in builtin_names() else read_text(source)
            written = {} if is_template(text) else _plain(parse_document(text, source))
            self._document = written if "memories" in written else self._document

    def target(self, chosen: Mapping[str, str]) -> Target:
        changed = copy.deepcopy(self._document)
        given = [_assign(changed, name, parse_scalar(value)) for name, value in chosen.items()]
        try:
            target = read_target(changed)
        except TilewrightError as error:
            where = " ".join(f"--vary {name}={value}" for name, value in chosen.items())
            raise TilewrightError([replace(problem, where=where) for problem in error.problems]) from None
        levels = zip(self._target.memories, target.memories, changed["memories"], strict=True)
        memories = (_scaled(old, new, [key for table, key in given if table is own]) for old, new, own in levels)
        return replace(target, memories=tuple(memories))


def _scaled(old: Memory, new: Memory, given: Collection[str]) -> Memory:
    """Scales the level's figures to the new size by its laws, except for the keys that the sweep sets itself."""
    if not old.size or not new.size or old.size == new.size or new.kind == "main":
        return new
    laws = dict.fromkeys(("read_energy", "write_energy", "update_energy"), new.scaling.energy)
    laws |= {"area": new.scaling.area, "leakage": new.scaling.leakage}
    figures: dict[str, Any] = {
        key: float(f"{min(getattr(new, key) * growth(law, old.size, new.size), 1e18):.9g}")
        for key, law in laws.items()
        if getattr(new, key) and key not in given
    }
    return replace(new, **figures)


def _assign(document: dict[str, Any], name: str, value: Any) -> tuple[dict[str, Any], str]:
    """Gives the table and the key that it has set."""
    levels = {level["name"]: level for level in document["memories"]}
    keys = [key for key in TargetFile.model_fields if key not in ("version", "name", "description", "memories")]
    table, (first, *rest) = document, name.split(".")
    if spatial_level(first) in levels and (axis := _MESHES.get(".".join(rest).lower())):
        first, rest = spatial_level(first), ["fanout", axis]
    if rest and rest[-1].lower() in (*_MESHES, "depth", "entries", "sizekb"):
        remedy = "Vary a level's size, as in buffer.size=64KiB, or the fanout.x or fanout.y of the level that feeds an"
        remedy += " array. `tilewright targets ARCHITECTURE.yaml` shows every key."
        raise TilewrightError(f"the target has no parameter {name!r}", "--vary", remedy, DOCS)
    if rest and (first in levels or normal(first) not in keys):
        table = levels.get(spelled(first, dict.fromkeys([*levels, *keys]), "level or section", "--vary"), document)
    elif normal(first) not in keys:
        remedy = f"Name one of its keys, as in {first}.size." if first in levels else suggest(first, keys)
        raise TilewrightError(f"the target has no parameter {name!r}", "--vary", remedy, DOCS)
    *sections, last = map(normal, (first, *rest) if table is document else rest)
    if len(sections) > 2:
        raise TilewrightError(f"the target has no parameter {name[:80]!r}", "--vary", docs=DOCS)
    for section in sections:
        table[section] = table.get(section) or {}
        if not isinstance(table := table[section], dict):
            raise TilewrightError(f"the target has no parameter {name!r}", "--vary", docs=DOCS)
    table[last] = value
    return table, last
