"""Checks the arguments of `tilewright.compile`. Each is used or refused."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from tilewright.api.schedules import read_schedule
from tilewright.api.sources import Kind, describe_option, is_given, kind_of, refuse_inapplicable
from tilewright.api.targets import mention_quota, refuse_for_several
from tilewright.api.values import by_name, checked_path, whole_number
from tilewright.codegen.naming import model_name
from tilewright.core.choices import choice
from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.custom import CustomOp
from tilewright.frontend.nest import load_nest
from tilewright.frontend.tflite.registry import Rounding
from tilewright.hardware.families import load_targets
from tilewright.pipeline import Options
from tilewright.quantize.options import QuantizeOptions
from tilewright.quantize.weights import WeightFormat
from tilewright.toolchain.files import write_atomically
from tilewright.tree.nodes import FloatMode

MAX_THREADS = 256


@dataclass(frozen=True, slots=True)
class Request:
    """What to compile, and how."""

    kind: Kind
    source: Any
    """A loop nest in a file has been parsed. Any other source is as it was given."""
    options: Options
    name: str
    cxx: str | None
    inputs: Mapping[str, Any]
    consts: Mapping[str, Any]
    shapes: Mapping[str, tuple[Any, ...]]
    dims: Mapping[str, Any]
    """For an ONNX model, an extent here or in `shapes` may be a range: a pair of the least and the most."""
    typical: Mapping[str, int]
    state: Mapping[str, str] | Literal["auto"]
    last_row: Sequence[str]
    custom_ops: Sequence[CustomOp]
    rounding: Rounding
    tune: float | None
    tuning: str | os.PathLike[str] | None


def checked_request(given: Mapping[str, Any]) -> Request:
    """`given` has every argument of `tilewright.compile` by name."""
    source, kind = given["source"], kind_of(given["source"])
    refuse_inapplicable(kind, given)
    for argument in ("tuning", "cxx", "dump_ir"):
        if given[argument] is not None:
            checked_path(argument, given[argument])
    if kind is Kind.NEST and isinstance(source, str | os.PathLike):
        source = load_nest(os.fspath(source))
    if kind is Kind.C:
        from tilewright.api.c_nests import load_c  # This imports islpy.

        source = load_c(source, given["defines"], given["include_dirs"])
    options = _options(kind, given)
    if options.target.gpu:
        _refuse_for_gpu(options, given)
    refuse_for_several(kind, options, given)
    mention_quota(options)
    if (given["tune"] is not None or given["tuning"] is not None) and options.schedule != "auto":
        raise TilewrightError("only the automatic schedule can be tuned", remedy="Leave out --tune and --tuning.")
    rounding = "double" if given["rounding"] is None else given["rounding"]
    return Request(
        kind,
        source,
        options,
        name=model_name(given["name"], _stem(source)),
        cxx=given["cxx"],
        inputs=by_name("inputs", given["inputs"]),
        consts=by_name("consts", given["consts"]),
        shapes={name: _shape(name, x, kind) for name, x in by_name("shapes", given["shapes"]).items()},
        dims={name: _pin(x, kind) for name, x in by_name("dims", given["dims"]).items()},
        typical=_typical(given["typical"]),
        state=_state(given["state"]),
        last_row=_names("last_row", given["last_row"]),
        custom_ops=given["custom_ops"],
        rounding=choice("the rounding", rounding, get_args(Rounding)),
        tune=given["tune"],
        tuning=given["tuning"],
    )


def _refuse_for_gpu(options: Options, given: Mapping[str, Any]) -> None:
    names = ("quantize", "weights", "state", "max_ram", "tune", "tuning")
    used = [f"--{x.replace('_', '-')}" for x in names if is_given(given[x])]
    used += ["--threads"] if options.threads > 1 else []
    used += ["--link-weights"] if options.external_weights is False else []
    if used:
        what = f"{used[0]} does not apply to the GPU {options.target.name}"
        raise TilewrightError(what, remedy="Leave it out, or choose a processor as the target.", docs="docs/gpu.md")


def _options(kind: Kind, given: Mapping[str, Any]) -> Options:
    float_mode = given["float_mode"]
    if float_mode is None:
        float_mode = "exact" if kind in (Kind.NEST, Kind.C) else "fast"
    target, *lesser = load_targets(given["target"])
    return Options(
        target=target,
        lesser_targets=tuple(lesser),
        threads=whole_number("threads", given["threads"], 1, MAX_THREADS),
        float_mode=choice("the float mode", float_mode, get_args(FloatMode)),
        schedule=read_schedule(given["schedule"]),
        quantize=quantize_options(given),
        calibration=given["calibration"],
        weights=_weights(given),
        rounds_rows=given["weights"] is not None and given["quantize"] is not None,
        max_ram=None if given["max_ram"] is None else whole_number("max_ram", given["max_ram"], 1, 1 << 62),
        external_weights=_flag("external_weights", given["external_weights"]),
        dump=None if given["dump_ir"] is None else _dumper(Path(given["dump_ir"])),
        verify=bool(os.environ.get("TILEWRIGHT_VERIFY")),
    )


def nest_options(target: Any, threads: Any, float_mode: Any, typical: Any) -> tuple[Options, dict[str, int]]:
    """Checks the arguments of `tilewright.optimize_c` and of `tilewright.jit`."""
    mode = choice("the float mode", "exact" if float_mode is None else float_mode, get_args(FloatMode))
    verify = bool(os.environ.get("TILEWRIGHT_VERIFY"))
    only, *others = load_targets(target)
    if others:
        raise TilewrightError("several targets need a library, which only `compile` writes", remedy="Give one target.")
    return Options(only, whole_number("threads", threads, 1, MAX_THREADS), mode, verify=verify), _typical(typical)


def _typical(given: Any) -> dict[str, int]:
    sizes = by_name("typical", given)
    return {name: whole_number(f"the typical size of {name!r}", x, 1, 1 << 31) for name, x in sizes.items()}


def quantize_options(given: Mapping[str, Any]) -> QuantizeOptions | None:
    """Reads `quantize` and the arguments that refine it, which are refused without it."""
    refinements = ("calibration_method", "precisions", "min_snr_db", "integer_io")
    if given["quantize"] is not None and not given.get("weights"):
        return QuantizeOptions.checked(given["quantize"], *map(given.get, refinements))
    for name in refinements if given.get("weights") else ("calibration", *refinements):
        if is_given(given.get(name)):
            if given.get("weights"):
                raise TilewrightError(f"{describe_option(name)} is not used with --weights", remedy="Leave it out.")
            remedy = "Add a format, as in --quantize int8, or leave it out."
            raise TilewrightError(f"{describe_option(name)} is not used without --quantize", remedy=remedy)
    return None


def _weights(given: Mapping[str, Any]) -> Any:
    if given["weights"] is None:
        return None
    weights = choice("the weights' format", given["weights"], get_args(WeightFormat))
    if given["quantize"] is not None and (given["quantize"] != "int8" or not weights.startswith("int")):
        remedy = "Keep one. Only --quantize int8 goes with --weights, and only with int8 or int4."
        raise TilewrightError("--weights and --quantize both say how to store the weights", remedy=remedy)
    return weights


def _state(given: Any) -> Any:
    is_pairs = isinstance(given, Mapping) and all(isinstance(name, str) for pair in given.items() for name in pair)
    if not (given is None or is_pairs or (isinstance(given, str) and given == "auto")):
        raise TilewrightError(f"state is {given!r:.80}", remedy='Pass {"input": "output"}, or "auto".')
    return given or {}


def _names(argument: str, given: Any) -> list[str]:
    names = [given] if isinstance(given, str) else given or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TilewrightError(f"{argument} is {given!r:.80}", remedy="Give a name, or a list of names.")
    return list(dict.fromkeys(names))


def _pin(extent: Any, kind: Kind) -> Any:
    """A range as a tuple, and numbers as Python's own. The reader of the source refuses anything else."""
    if not isinstance(extent, list | tuple):
        return int(extent) if isinstance(extent, np.integer) else extent
    if kind not in (Kind.ONNX, Kind.C):
        raise TilewrightError(f"a range of sizes does not apply to {kind.value}", remedy="Give one size.")
    return tuple(int(end) if isinstance(end, np.integer) else end for end in extent)


def _shape(name: str, shape: Any, kind: Kind) -> tuple[Any, ...]:
    if kind is Kind.C and isinstance(shape, list | tuple) and any(isinstance(x, list | tuple) for x in shape):
        raise TilewrightError("a C array takes its ranges from its sizes", f"input {name!r}", "Use --dim n=1..512.")
    pins = tuple(_pin(extent, kind) for extent in shape) if isinstance(shape, list | tuple | np.ndarray) else (None,)
    if not all(isinstance(pin, int | tuple) for pin in pins):
        raise TilewrightError(f"{shape!r:.80} is not a shape", f"input {name!r}", "Give a tuple of whole numbers.")
    return pins


def _flag(argument: str, value: Any) -> bool | None:
    if not isinstance(value, bool | None):
        raise TilewrightError(f"{argument} is {value!r:.80}", remedy="Give True or False.")
    return value


def _stem(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return Path(source).stem
    return str(getattr(source, "__name__", None) or getattr(source, "name", ""))


def _dumper(folder: Path) -> Callable[[str, str], None]:
    numbers = itertools.count()

    def dump(name: str, text: str) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TilewrightError(f"cannot be made: {error.strerror}", folder, "Give --dump-ir a folder.") from None
        write_atomically(folder / f"{next(numbers):02}-{name}.txt", text)

    return dump
