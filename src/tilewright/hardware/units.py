"""Quantities as people write them: `256KiB`, `256 KB`, `262_144`, `1.2 GHz`, `25.6 GB/s`, `6 pJ`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from tilewright.core.diagnostics import TilewrightError, notice, suggest

LARGEST = 2**62

SIZES: Mapping[str, float] = {
    "B": 1,
    "bytes": 1,
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", 1)},
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("KMGT", 1)},
    **{prefix: 1024**power for power, prefix in enumerate("KMGT", 1)},
}
FREQUENCIES: Mapping[str, float] = {"Hz": 1, "kHz": 1e3, "MHz": 1e6, "GHz": 1e9}
ENERGIES: Mapping[str, float] = {"pJ": 1, "fJ": 1e-3, "nJ": 1e3, "uJ": 1e6}
_PER_CYCLE = {f"{unit}/cycle": SIZES[unit] for unit in ("B", "bytes", "KiB", "KB")}
_PER_SECOND = {f"{unit}/s": scale for unit, scale in SIZES.items() if unit.endswith("B")}

_QUANTITY = re.compile(r"\s*([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([A-Za-z/ ]*?)\s*", re.ASCII)


def _split(value: object, units: Mapping[str, float], what: str) -> tuple[float, str]:
    """The value in the base unit, and the unit as the table spells it."""
    text = str(value) if isinstance(value, int | float | str) and not isinstance(value, bool) else ""
    match = _QUANTITY.fullmatch(re.sub("[\u00b5\u03bc]", "u", text)) if len(text) <= 64 else None
    if not match:
        example = f"Write a number, with a unit if you like: '64 {next(iter(units))}'."
        example += " A comma is ambiguous: write 262_144, or 1.5." * ("," in text)
        raise TilewrightError(f"{str(value)[:64]!r} is not {what}", remedy=example)
    written = match[2].replace(" ", "")
    unit = next((unit for unit in units if unit.lower() == written.lower()), "")
    if written and not unit:
        raise TilewrightError(f"{written!r} is not a unit of {what}", remedy=suggest(written, units))
    amount = float(match[1].replace("_", "")) * units.get(unit, 1)
    if amount < 0:
        raise TilewrightError(f"{what} cannot be negative, as {text!r} is")
    if not math.isfinite(amount) or amount > LARGEST:
        raise TilewrightError(f"{text!r} is over the limit of 2**62 for {what}")
    return amount, unit


def read_size(value: object) -> tuple[int, str]:
    """Bytes, and the unit. `KiB` and `K` are 1,024 of them and `KB` is 1,000, in any letter case."""
    amount, unit = _split(value, SIZES, "a size")
    if amount < 1:
        raise TilewrightError(f"a size must be one byte or more, not {value!r}")
    return int(round(amount, 3)), unit


def parse_size(value: object) -> int:
    """Bytes. Data sheets often write `KB` for 1,024, so that unit gets a notice."""
    size, unit = read_size(value)
    if (binary := unit.replace("B", "iB")) in SIZES and binary != unit:
        other = round(size / SIZES[unit] * SIZES[binary])
        notice(f"{value!r} is taken as {size:,} bytes. For {other:,}, write {binary} in place of {unit}.")
    return size


def parse_frequency(value: object) -> float:
    amount, _ = _split(value, FREQUENCIES, "a frequency")
    if amount < 1:
        raise TilewrightError(f"a frequency must be 1 Hz or more, not {value!r}")
    return amount


def parse_energy(value: object) -> float:
    """Picojoules."""
    return _split(value, ENERGIES, "an energy")[0]


def parse_bandwidth(value: object) -> tuple[float, bool]:
    """Bytes, and whether that is for each second and not for each cycle."""
    amount, unit = _split(value, {**_PER_CYCLE, **_PER_SECOND}, "a bandwidth")
    if amount < 1e-9:
        raise TilewrightError(f"a bandwidth must be more than zero, not {value!r}", remedy="Omit it for no limit.")
    return amount, unit in _PER_SECOND


def format_size(size: int) -> str:
    """The shortest form that `parse_size` reads back exactly."""
    unit = next((unit for unit in ("TiB", "GiB", "MiB", "KiB") if size and size % SIZES[unit] == 0), "B")
    return f"{size // int(SIZES[unit])} {unit}"
