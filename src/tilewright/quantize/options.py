"""What the user asks of post-training quantization."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from tilewright.core.choices import choice
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.quantize.precisions import DOCS, Precision
from tilewright.quantize.ranges import METHODS


@dataclass(frozen=True, slots=True)
class QuantizeOptions:
    precision: Precision
    method: str = METHODS[0]
    overrides: Mapping[str, Precision] = field(default_factory=dict)
    """The precisions of layers, by the name of a node or a pattern with `*`. The last that matches wins."""
    min_snr_db: float | None = None
    """The error budget: layers are widened until every float output has this signal-to-noise ratio."""
    integer_io: bool = False
    """Whether the inputs and outputs are integers too."""

    @staticmethod
    def checked(
        precision: object,
        method: object = None,
        overrides: object = None,
        min_snr_db: object = None,
        integer_io: object = None,
    ) -> QuantizeOptions:
        """Checks the user's values, in which None stands for the default."""
        base = Precision.named(precision, "quantize")
        if base is Precision.FLOAT:
            raise TilewrightError("'float' is not a quantized format", "quantize", "Leave the option out.", DOCS)
        chosen = METHODS[0] if method is None else choice("the calibration method", method, METHODS, DOCS)
        if overrides is not None and not isinstance(overrides, Mapping):
            raise TilewrightError("the precisions of layers must be a dict", "", 'Give {"conv1": "fx16"}.', DOCS)
        layers = {str(name): Precision.named(value, f"layer {name!r}") for name, value in (overrides or {}).items()}
        for name, own in layers.items():
            if own is not Precision.FLOAT and (own is Precision.BF16) != (base is Precision.BF16):
                what = f"{own.value} cannot be mixed with {base.value}"
                raise TilewrightError(what, f"layer {name!r}", "With bf16, a layer can only be left in float.", DOCS)
        if base is Precision.BF16 and (method is not None or min_snr_db is not None):
            what = "bf16 takes no calibration method and no error budget"
            raise TilewrightError(what, "quantize", "Leave them out. --precision LAYER=float spares a layer.", DOCS)
        if min_snr_db is not None and not (isinstance(min_snr_db, numbers.Real) and math.isfinite(min_snr_db)):
            raise TilewrightError(f"the error budget cannot be {min_snr_db!r}", "", "Give decibels, such as 30.", DOCS)
        if not isinstance(integer_io, bool | None):
            raise TilewrightError(f"integer_io is {integer_io!r:.80}", remedy="Give True or False.")
        if base is Precision.BF16 and integer_io:
            raise TilewrightError(
                "bf16 has no integers for the inputs and outputs", "--integer-io", "Leave it out.", DOCS
            )
        return QuantizeOptions(
            base, chosen, layers, None if min_snr_db is None else float(min_snr_db), bool(integer_io)
        )

    def override(self, names: Iterable[str]) -> Precision | None:
        """Returns the user's precision, if any, for a layer that is made of the nodes with these names."""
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
