"""Builds one draw, and holds its results against the source's oracle and against NumPy."""

import os
import platform
import re
import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw
from tests.combinations.short import SHORT
from tests.combinations.sources import WHOLE
from tests.random_graphs.check import mismatch
from tilewright.toolchain.compilers import BuildError
from tilewright.toolchain.native import runs_here

_IS_X86 = platform.machine() in ("x86_64", "AMD64")
LEVEL, FAMILY = ("x86-64-v3", "x86-64-any") if _IS_X86 else ("aarch64-base", "aarch64-any")
NATIVE = ("host", "generic", LEVEL, FAMILY)
SIMULATED = ("aarch64", "cortex-m0plus", "cortex-m33", "cortex-m4", "cortex-m55", "hexagon-v66", "wasm32", "cuda-sm80")
OPTIONS = {
    "target": ["host"] * 10 + ["generic", LEVEL] * 4 + [*NATIVE, *SIMULATED],
    "threads": [1, 1, 2, 3],
    "weights": [None] * 6 + ["f16", "bf16", "int8", "int4"],
    "quantize": [None] * 6 + ["int8", "int8", "fx16", "fx32", "bf16"],
    "max_ram": [None] * 3 + ["less"],
    "float_mode": [None] * 4 + ["exact", "fused", "fastest"],
    "schedule": ["auto"] * 7 + ["none"],
}
WHOLE_EVERY = 18
"""The other draws are of short models, which take a third of the time."""
LEAST_SNR = {"f16": 40, "bf16": 25, "int8": 8, "int4": 3, "fx16": 25, "fx32": 40}
"""In decibels. These catch a wrong computation. The tests of each format hold its accuracy."""
FEW = 16
"""Fewer values may all be near zero by chance, so their signal is measured together with that of the other runs."""
_NAMES_A_CAUSE = re.compile(r"--[a-z]|`[a-z_]+`|\blimit\b|\btarget\b")


def draw(seed, folder):
    random = np.random.default_rng(seed)
    make = SHORT[seed % len(SHORT)] if seed % WHOLE_EVERY else WHOLE[seed // WHOLE_EVERY % len(WHOLE)]
    source, options = make(random, folder), {name: x[random.integers(len(x))] for name, x in OPTIONS.items()}
    # Most draws that could only be refused are spared, but not all.
    if random.random() < 0.85:
        options.update({} if source.is_model else {"weights": None, "quantize": None})
        options.update({} if source.has_matrices else {"weights": None})
        if options["quantize"] and (options["quantize"] != "int8" or options["weights"] not in ("int8", "int4")):
            options["weights"] = None
        options.update({"threads": 1} if options["target"] not in NATIVE else {})
        options.update({"weights": None, "quantize": None, "max_ram": None} if "cuda" in options["target"] else {})
    return make.__name__, source, options


def _compiled(source, options):
    needs_samples = options["quantize"] not in (None, "bf16") and source.is_model
    given = {**source.options, **options, "calibration": source.feeds if needs_samples else None, "max_ram": None}
    model = tw.compile(source.given, **given)
    if not options["max_ram"]:
        return model, given
    # The report has this figure too, but for a microcontroller it takes a run of the C++ compiler.
    given["max_ram"] = max((model.interface.workspace_bytes + model.interface.scratchpad_bytes) * 3 // 4, 1)
    try:
        model = tw.compile(source.given, **given)
    except tw.TilewrightError as refusal:
        if not (advice := re.search(r"--max-ram (\d+)", str(refusal))):
            raise
        given["max_ram"] = int(advice[1])
        model = tw.compile(source.given, **given)
    assert model.report["ram_bytes"] <= given["max_ram"]
    return model, given


def _snr(found, wanted):
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    return 10 * np.log10((np.square(wanted).sum() + 1e-30) / (np.square(found - wanted).sum() + 1e-30))


def _in_all_runs(results, expected, position):
    found = [list(named.values()) for named in results]
    return [np.concatenate([outputs[position].ravel() for outputs in side]) for side in (found, expected)]


def _compare_with_oracle(source, results, formats):
    for trial, (named, expected) in enumerate(zip(results, source.expected, strict=True)):
        if source.case and not formats:
            assert not (fault := mismatch(source.case, named, trial)), fault
        for position, (found, wanted) in enumerate(zip(named.values(), expected, strict=True)):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            if source.case:
                continue
            if formats:
                pair = (found, wanted) if wanted.size >= FEW else _in_all_runs(results, source.expected, position)
                assert _snr(*pair) >= min(map(LEAST_SNR.get, formats)), f"{_snr(*pair):.1f} dB"
            else:
                allowed = source.tolerance * np.abs(wanted.astype(float)).max()
                np.testing.assert_allclose(found, wanted, rtol=0, atol=allowed)


def _compare_with_numpy(model, feed, results, is_quantized):
    for found, wanted in zip(results.values(), model.evaluate(feed).values(), strict=True):
        if is_quantized and model.report["float_ops"] == 0:
            np.testing.assert_array_equal(found, wanted)
        else:
            # Where floats are rounded to a few bits, a difference of one ulp can move a value by a whole step.
            assert _snr(found, wanted) >= (30 if is_quantized else 70), f"{_snr(found, wanted):.1f} dB from NumPy"


def check(seed):
    """Gives the refusal, or the empty string if the build works. Any other outcome raises."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _, source, options = draw(seed, folder)
        before = os.listdir(folder)
        try:
            model, given = _compiled(source, options)
            if seed % 3 == 0:
                model.save(folder / "out")
        except BuildError:
            raise
        except tw.TilewrightError as refusal:
            assert os.listdir(folder) == before and _NAMES_A_CAUSE.search(str(refusal)), refusal
            return str(refusal)
        if seed % 5 == 0 and options["target"] != FAMILY:
            again = tw.compile(source.given, **{**given, "schedule": model.schedule})
            assert again.project.files == model.project.files, "the schedule does not replay"
    # A library for several processors runs only the best code that it has, so a lesser target is also run alone.
    builds = [model, *(x for x in model.for_each_target if x is not model.running and runs_here(x.options.target))]
    built = builds[seed % len(builds)]
    runner = built.session() if "state" in source.options else built
    results = [runner.run(feed) for feed in source.feeds]
    formats = [options[name] for name in ("weights", "quantize") if options[name]]
    if "cuda" in options["target"] and options["float_mode"] == "fastest" and not source.case:
        # This mode asks for the tensor cores, which round the operands of a product as float16 does.
        _compare_with_oracle(source, results, ["f16"])
        return ""
    _compare_with_oracle(source, results, formats)
    if formats or not source.case:
        for trial in range(1 if "state" in source.options else len(results)):
            _compare_with_numpy(model, source.feeds[trial], results[trial], bool(options["quantize"]))
    return ""
