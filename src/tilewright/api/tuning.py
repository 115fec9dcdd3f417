"""Times the cost model's best few candidates for each layer, and keeps the winners in a record.

Candidates are timed inside the whole model, where the caches are as they will be. Each round builds the model once,
with the next candidate of every layer, and runs it in turn with the model as it was.
"""

from __future__ import annotations

import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.api.model import CompiledModel
from tilewright.api.sizes import named_sizes
from tilewright.api.trial_inputs import trial_inputs
from tilewright.choose.candidate import Variant
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.documents import read_text
from tilewright.core.progress import tracked
from tilewright.core.sizes import at_sizes
from tilewright.toolchain.files import write_atomically
from tilewright.toolchain.native import needs_simulator

FORMAT_VERSION = 1
MAX_ROUNDS = 8
PLAUSIBLE = 1.5
"""A candidate that is predicted to be this many times slower than the best is not timed."""
MARGIN = 0.98
"""A candidate must take less than this share of the time, or the difference may be noise."""
DOCS = "docs/performance.md#tuning"

Build = Callable[[Mapping[str, Variant]], CompiledModel]


def record_path(source: Any, tuning: str | os.PathLike[str] | None, seconds: float | None) -> Path | None:
    """The record to use: the one named, or else that beside the model, if it exists or is to be made."""
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise TilewrightError(f"tune is {seconds!r}", remedy="Give a positive number of seconds.")
    if tuning is not None:
        return Path(tuning)
    if isinstance(source, str | os.PathLike):
        beside = Path(source).with_suffix(".tuning.json")
        return beside if seconds is not None or beside.is_file() else None
    if seconds is not None:
        raise TilewrightError("a model in memory has no place for its tuning record", remedy="Pass tuning=PATH.")
    return None


def read_record(path: Path) -> dict[str, dict[str, Any]]:
    """The entries by key."""
    try:
        record = json.loads(read_text(path))
        version, layers = record["format_version"], record["layers"]
        if version != FORMAT_VERSION:
            raise TilewrightError(
                f"has the format version {version!r}", path, "Upgrade Tilewright, or tune again.", DOCS
            )
        for entry in layers.values():
            if not all(type(number) is int for number in (entry["rows"], entry["width"], *entry["winograd"])):
                raise ValueError("rows, width and winograd must be whole numbers")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        what = f"is not a tuning record ({f'it lacks {error}' if isinstance(error, KeyError) else error})"
        raise TilewrightError(what, path, "Give --tuning another file, or remove this one.", DOCS) from None
    return dict(layers)


def _variants(entries: Mapping[str, Mapping[str, Any]]) -> dict[str, Variant]:
    return {key: Variant(x["rows"], x["width"], tuple(x["winograd"])) for key, x in entries.items()}


def tuned_model(build: Build, path: Path, seconds: float | None, inputs: Mapping[str, Any]) -> CompiledModel:
    """The model with the record's choices, after adding to the record for about `seconds`."""
    entries = read_record(path) if seconds is None or path.exists() else {}
    if seconds is not None:
        if not os.access(path.absolute().parent, os.W_OK):
            raise TilewrightError("cannot be written", path, "Give --tuning a file in a folder that you can write.")
        entries |= _tune(build, _variants(entries), seconds, inputs)
        write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, "layers": entries}, indent=1) + "\n")
    model = build(_variants(entries))
    count = sum(layer.key in entries for layer in model.compilation.tunable.values())
    notice(f"{count} of {len(model.compilation.layers)} layers are as tuned in {path}.")
    return model


def _tune(build: Build, known: Mapping[str, Variant], seconds: float, inputs: Mapping[str, Any]) -> dict[str, Any]:
    deadline, base = time.monotonic() + seconds, build(known)
    if needs_simulator(base.options.target):
        raise TilewrightError("tuning times the code on this machine, which cannot run it", remedy="Leave out --tune.")
    sizes = named_sizes(base.interface, {}, "")
    # An example of another size would tune the model for that size.
    fitting = {x.name for x in base.interface.inputs if np.shape(inputs.get(x.name, ())) == at_sizes(x.shape, sizes)}
    sample = {**trial_inputs(base, 1)[0], **{name: x for name, x in inputs.items() if not sizes or name in fitting}}
    tunable = base.compilation.tunable
    layers = {
        tunable[x.name].key: x
        for x in base.compilation.layers
        if x.name in tunable and len(tunable[x.name].variants) > 1
    }
    pending, winners = {}, {}
    for key, layer in layers.items():
        predicted = tunable[layer.name].variants
        ranked = sorted(predicted, key=predicted.__getitem__)
        current = known.get(key, ranked[0])
        pending[key] = [x for x in ranked if x != current and predicted[x] <= PLAUSIBLE * predicted[ranked[0]]]
        winners[key] = current, 1.0
    rounds = range(min(MAX_ROUNDS, max(map(len, pending.values()), default=0)))
    for number in tracked(rounds, f"Tuning {len(layers)} layers"):
        if number and time.monotonic() > deadline:
            break
        trial = {key: rest[number] for key, rest in pending.items() if number < len(rest)}
        for key, ratio in _ratios(build({**known, **trial}), base, sample, min(2.0, seconds / 10)).items():
            if key in trial and ratio < MARGIN * winners[key][1]:
                winners[key] = trial[key], ratio
    return {
        key: {
            "layer": layers[key].description,
            "rows": variant.rows,
            "width": variant.width,
            "winograd": list(variant.winograd),
            "measured_speedup": round(1 / ratio, 3),
        }
        for key, (variant, ratio) in winners.items()
    }


def _ratios(trial: CompiledModel, base: CompiledModel, sample: Mapping[str, Any], seconds: float) -> dict[str, float]:
    """Each layer's time in `trial` over its time in `base`, from interleaved runs."""
    models, arrays = (trial, base), base.arguments(sample)
    runs: list[list[Any]] = [[], []]
    for model in models:
        model.layer_seconds(arrays)
    deadline = time.monotonic() + seconds
    while len(runs[0]) < 5 or time.monotonic() < deadline:
        for model, measured in zip(models, runs, strict=True):
            # The other model's threads fall asleep, and a first run brings this one's weights back.
            if model.options.threads > 1:
                time.sleep(0.005)
            model.layer_seconds(arrays)
            measured.append(model.layer_seconds(arrays))
    totals: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]
    for model, measured, total in zip(models, runs, totals, strict=True):
        for layer, median in zip(model.compilation.layers, np.median(measured, axis=0), strict=True):
            if layer.name in model.compilation.tunable:
                total[model.compilation.tunable[layer.name].key] += float(median)
    # A tiny layer may take less than one tick of the clock.
    return {key: totals[0][key] / before for key, before in totals[1].items() if before and totals[0][key]}
