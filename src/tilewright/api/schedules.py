"""Reads the `schedule` argument of `tilewright.compile`, in each of the forms that a schedule can be written in."""

from __future__ import annotations

import os
from typing import Any

from tilewright.api import mapped
from tilewright.choose.scratchpad.options import Slicing, parse_slicing
from tilewright.core.choices import choice
from tilewright.core.documents import read_text
from tilewright.kernel.directive import ScheduleError
from tilewright.plan.mapped import SavedMapping
from tilewright.steps.schedule import DOCS, Schedule

NAMES = ("auto", "none", "blocks")


def read_schedule(schedule: Any) -> str | Schedule | Slicing | SavedMapping:
    """Gives `auto` or `none`, or the user's steps, slices or mapping. Text with a bracket or a line break is steps."""
    if isinstance(schedule, Schedule | Slicing | SavedMapping):
        return schedule
    if not isinstance(schedule, str | os.PathLike):
        what = f"{schedule!r:.80} is not a schedule"
        raise ScheduleError(
            what, remedy="Give auto, none, a tw.Schedule, its text, or the path of its file.", docs=DOCS
        )
    text = os.fspath(schedule)
    is_file = isinstance(schedule, os.PathLike) or text.lower().endswith((".schedule", ".yaml", ".yml"))
    if "\n" in text or (not is_file and "(" in text and not os.path.isfile(text)):
        return Schedule(text)
    if text.lower().endswith((".yaml", ".yml")):
        if not isinstance(saved := mapped.with_saved_mapping(schedule), SavedMapping):
            raise ScheduleError("this file holds no mapping", text, "Give one that `tilewright map` saved.", DOCS)
        return saved
    if is_file or (text.lower() not in NAMES and os.path.isfile(text)):
        return Schedule(read_text(text), text)
    return parse_slicing(text.strip().lower()) or parse_slicing(name := choice("the schedule", text, NAMES)) or name
