"""Figures as people read them, on the terminal and on a page: three digits and a unit."""

from __future__ import annotations

from collections.abc import Callable, Sequence

Format = Callable[[float], str]


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    power = 0
    while abs(value) >= step - 0.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{digits} {units[power]}".rstrip()


def count(value: float) -> str:
    return _scaled(value, 1000, ("", "k", "M", "G", "T", "P"))


def size(value: float) -> str:
    return _scaled(value, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def energy(picojoules: float) -> str:
    return _scaled(picojoules, 1000, ("pJ", "nJ", "µJ", "mJ", "J"))


def power(watts: float) -> str:
    return _scaled(watts * 1e6, 1000, ("µW", "mW", "W"))


def area(square_millimetres: float) -> str:
    return _scaled(square_millimetres, 1000, ("mm²",))


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 or share == 0 else f"{share:.1%}" if share >= 0.001 else "<0.1%"


def exact(value: float) -> str:
    return f"{value:,.0f}"
