"""Quantities as people write them: `256KiB`, `256 KB`, `262_144`, `1.2 GHz`, `25.6 GB/s`, `6 pJ`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from tilewright.core.diagnostics import TilewrightError, notice, suggest

LARGEST = 2**62

_BINARY = {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGT", 1)}
_PREFIXES = {"": 1, **_BINARY, **{prefix: 1000**power for power, prefix in enumerate("KMGT", 1)}}
_AMOUNTS = {
    f"{prefix}{word}": scale * size for word, size in (("B", 1), ("bit", 1 / 8)) for prefix, scale in _PREFIXES.items()
}
SIZES: Mapping[str, float] = {**_AMOUNTS, **{prefix[0]: scale for prefix, scale in _BINARY.items()}}
FREQUENCIES: Mapping[str, float] = {"Hz": 1, "kHz": 1e3, "MHz": 1e6, "GHz": 1e9}
ENERGIES: Mapping[str, float] = {"pJ": 1, "fJ": 1e-3, "nJ": 1e3, "uJ": 1e6}
AREAS: Mapping[str, float] = {"mm2": 1, "um2": 1e-6, "cm2": 100}
_PER_CYCLE = {f"{unit}/cycle": scale for unit, scale in _AMOUNTS.items()}
_PER_SECOND = {f"{unit}/s": scale for unit, scale in _AMOUNTS.items()}

LEAST_BARE_FREQUENCY = 10_000
"""A smaller number without a unit is more likely in megahertz or gigahertz than in hertz."""

_QUANTITY = re.compile(
    r"\s*([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([A-Za-z/ ]*?(?:(?<=[mM])2)?)\s*", re.ASCII
)


def number_and_unit(value: object) -> tuple[float, str] | None:
    """Splits `16 GB/s` into 16 and `GB/s`. Returns None for what is no quantity."""
    text = str(value) if isinstance(value, int | float | str) and not isinstance(value, bool) else ""
    text = text.replace("\u00b2", "2").replace("^2", "2")
    match = _QUANTITY.fullmatch(re.sub("[\u00b5\u03bc]", "u", text).replace("\xa0", " ")) if len(text) <= 64 else None
    return (float(match[1].replace("_", "")), match[2].replace(" ", "")) if match else None


def _spelled_out(unit: str) -> str:
    """Gives `Gbit/s` for `Gb/s` and `Gbps`.

    A small `b` is bits, except after a small prefix: whoever types `256kb` is not minding the letter case.
    """
    unit = re.sub(r"(?i)(?<=b)ps$", "/s", unit)
    unit = re.sub(r"^([KMGT][iI]?)?b(?=/|$)", r"\1bit", unit)
    return re.sub(r"(?i)bytes?(?=/|$)", "B", re.sub(r"(?i)bits(?=/|$)", "bit", unit))


def _split(value: object, units: Mapping[str, float], what: str) -> tuple[float, str]:
    """The value in the base unit, and the unit as the table spells it."""
    text, match = str(value), number_and_unit(value)
    if not match:
        example = f"Write a number, with a unit if you like: '64 {next(iter(units))}'."
        example += " A comma is ambiguous: write 262_144, or 1.5." * ("," in text)
        raise TilewrightError(f"{str(value)[:64]!r} is not {what}", remedy=example)
    number, written = match
    unit = next((unit for unit in units if unit.lower() == _spelled_out(written).lower()), "")
    if written and not unit:
        raise TilewrightError(f"{written!r} is not a unit of {what}", remedy=suggest(_spelled_out(written), units))
    amount = number * units.get(unit, 1)
    if amount < 0:
        raise TilewrightError(f"{what} cannot be negative, as {text!r} is")
    if not math.isfinite(amount) or amount > LARGEST:
        raise TilewrightError(f"{text!r} is over the limit of 2**62 for {what}")
    return amount, unit


def read_size(value: object) -> tuple[int, str]:
    """Bytes, and the unit. `KiB` and `K` are 1,024 of them and `KB` is 1,000. `Kib` and `Kbit` are bits."""
    amount, unit = _split(value, SIZES, "a size")
    if amount < 1:
        raise TilewrightError(f"a size must be one byte or more, not {value!r}")
    if amount % 1 and unit in ("", "B", "bit"):
        raise TilewrightError(
            f"{value!r} is not a whole number of bytes", remedy="Add a unit, such as KiB, or round it."
        )
    return int(round(amount, 3)), unit


def parse_size(value: object) -> int:
    """Bytes. Data sheets often write `KB` for 1,024, so that unit gets a notice."""
    size, unit = read_size(value)
    if (binary := f"{unit[:1]}i{unit[1:]}") in SIZES:
        other = round(size / SIZES[unit] * SIZES[binary])
        notice(f"{value!r} is taken as {size:,} bytes. For {other:,}, write {binary} in place of {unit}.")
    return size


def parse_frequency(value: object) -> float:
    amount, unit = _split(value, FREQUENCIES, "a frequency")
    if not unit and 0 < amount < LEAST_BARE_FREQUENCY:
        remedy = f"Write '{value} {'GHz' if amount < 10 else 'MHz'}', or give it in Hz, kHz, MHz or GHz."
        raise TilewrightError(f"the frequency {value} needs a unit", remedy=remedy)
    if amount < 1:
        raise TilewrightError(f"a frequency must be 1 Hz or more, not {value!r}")
    return amount


def parse_energy(value: object) -> float:
    """Picojoules."""
    return _split(value, ENERGIES, "an energy")[0]


def parse_area(value: object) -> float:
    """Square millimetres."""
    return _split(value, AREAS, "an area")[0]


def parse_action_energy(value: object) -> float:
    """Returns picojoules. No access or operation is so cheap that its figure could be mistaken for joules."""
    amount, unit = _split(value, ENERGIES, "an energy")
    if not unit and 0 < amount < 1e-8:
        remedy = f"If it is in joules, write '{amount * 1e12:g} pJ'."
        raise TilewrightError(f"the energy {value} needs a unit", remedy=remedy)
    return amount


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


def format_frequency(hertz: float) -> str:
    return f"{int(hertz // 1e6)} MHz" if hertz % 1e6 == 0 else f"{hertz!r} Hz"
