"""What the user asks of post-training quantization."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from tilewright.core.diagnostics import TilewrightError, notice, suggest
from tilewright.quantize.precisions import DOCS, Precision
from tilewright.quantize.ranges import METHODS


@dataclass(frozen=True, slots=True)
class QuantizeOptions:
    precision: Precision
    method: str = METHODS[0]
    overrides: Mapping[str, Precision] = field(default_factory=dict)
    """By the name of a node of the user's model, or a pattern with `*`. The last that matches wins."""
    min_snr_db: float | None = None
    """The error budget: layers are widened until every float output has this signal-to-noise ratio."""

    @staticmethod
    def requested(
        precision: object, calibration: object, method: object, overrides: object, min_snr_db: object
    ) -> QuantizeOptions | None:
        """As `checked`, or None without a `precision`."""
        if precision is not None:
            return QuantizeOptions.checked(precision, method, overrides, min_snr_db)
        if calibration is not None or method is not None or overrides or min_snr_db is not None:
            notice("The calibration options are not used, since no format to quantize to is given.")
        return None

    @staticmethod
    def checked(
        precision: object, method: object = None, overrides: object = None, min_snr_db: object = None
    ) -> QuantizeOptions:
        """From the user's own values, where None stands for the default."""
        base = Precision.named(precision, "quantize")
        if base is Precision.FLOAT:
            raise TilewrightError("'float' is not a quantized format", "quantize", "Leave the option out.", DOCS)
        if method is not None and method not in METHODS:
            raise TilewrightError(f"{method!r} is not a way to choose ranges", "", suggest(str(method), METHODS), DOCS)
        if overrides is not None and not isinstance(overrides, Mapping):
            raise TilewrightError("the precisions of layers must be a dict", "", 'Give {"conv1": "fx16"}.', DOCS)
        layers = {str(name): Precision.named(value, f"layer {name!r}") for name, value in (overrides or {}).items()}
        if min_snr_db is not None and not (isinstance(min_snr_db, numbers.Real) and math.isfinite(min_snr_db)):
            raise TilewrightError(f"the error budget cannot be {min_snr_db!r}", "", "Give decibels, such as 30.", DOCS)
        return QuantizeOptions(
            base, str(method or METHODS[0]), layers, None if min_snr_db is None else float(min_snr_db)
        )

    def override(self, names: Iterable[str]) -> Precision | None:
        """For a layer that is made of the nodes with these names."""
        listed = list(names)
        found = (
            x for pattern, x in reversed(list(self.overrides.items())) if any(_matches(n, pattern) for n in listed)
        )
        return next(found, None)

    def check_names(self, names: Iterable[str]) -> None:
        listed = list(dict.fromkeys(names))
        for pattern in self.overrides:
            if not any(_matches(name, pattern) for name in listed):
                raise TilewrightError(f"no layer is named {pattern!r}", "", suggest(pattern, listed), DOCS)


def _matches(name: str, pattern: str) -> bool:
    # Only `*` is special, since nodes' names hold brackets.
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))
