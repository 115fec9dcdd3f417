"""A progress bar for long work. It shows only under the command line, and only on a terminal."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from tilewright.core.diagnostics import log, printable

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")


def tracked(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Gives the items while a bar follows them. `total` is their number, where they have no length."""
    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        return items
    from rich.markup import escape
    from rich.progress import track

    return track(items, escape(printable(description)), total, console=_console(), transient=True)


@cache
def _console() -> Console:
    """Bars that are nested must share one console."""
    from rich.console import Console

    return Console(stderr=True)
