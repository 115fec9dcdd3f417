"""The user's own choice of slices."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tilewright.core.diagnostics import TilewrightError

DOCS = "docs/scratchpads.md"


@dataclass(frozen=True, slots=True, kw_only=True)
class Slicing:
    """Slices convolutions and pools in blocks of 8 x 8 pixels and 32 channels. Pass it as `schedule`.

    A slice is `h_split` blocks high and `k_split` blocks of output channels deep. The cost model picks what is None.
    """

    h_split: int | None = None
    k_split: int | None = None
    fuse: bool = False
    """Whether a convolution without padding is sliced together with the one before it."""

    def __post_init__(self) -> None:
        for name, value in (("h_split", self.h_split), ("k_split", self.k_split)):
            if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
                raise TilewrightError(f"{name} is {value!r}", remedy="Give a whole number, 1 or more.", docs=DOCS)
        if not isinstance(self.fuse, bool):
            raise TilewrightError(f"fuse is {self.fuse!r}", remedy="Give True or False.", docs=DOCS)


def parse_slicing(text: str) -> Slicing | None:
    """Reads `blocks` or `blocks:h_split=2,k_split=1,fuse`. None if the text is about something else."""
    kind, _, settings = text.partition(":")
    if kind != "blocks":
        return None
    given = [setting.strip() for setting in settings.split(",") if setting.strip()]
    splits = {}
    for setting in given:
        if found := re.fullmatch(r"([hk]_split)\s*=\s*([0-9]{1,9})", setting):
            splits[found[1]] = int(found[2])
        elif setting != "fuse":
            remedy = "Write it like blocks:h_split=2,k_split=1,fuse."
            raise TilewrightError(f"the schedule has the setting {setting!r}", remedy=remedy, docs=DOCS)
    return Slicing(h_split=splits.get("h_split"), k_split=splits.get("k_split"), fuse="fuse" in given)
