"""Checks the plain arguments that a caller passes from Python or types as an option."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.diagnostics import TilewrightError


def whole_number(argument: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < low:
        raise TilewrightError(f"{argument} is {value!r:.80}", remedy=f"Give a whole number, {low} or more.")
    if int(value) > high:
        raise TilewrightError(f"{argument} is {value}, over the limit of {high}")
    return int(value)


def checked_path(argument: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "" or "\0" in str(value):
        raise TilewrightError(f"{argument} is {value!r:.80}", remedy="Give a path.")
    return Path(value)


def by_name(argument: str, value: Any) -> Mapping[str, Any]:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise TilewrightError(f"{argument} is not a dict with names as its keys", remedy='Pass {"name": value}.')
    return value or {}
