"""Compiles cases, holds their results against the two oracles, and cuts a failing case down."""

import re
import traceback
from dataclasses import replace

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from tests.harness import build, run_guarded
from tests.random_graphs.case import model_of
from tests.random_graphs.generator import settings_for
from tilewright.core.diagnostics import TilewrightError
from tilewright.hardware.load import load_target


def mismatch(case, results, trial=0):
    """How `results` differ from those of `onnx.reference`, or None."""
    for wanted in case.outputs():
        if fault := _difference(wanted, results[wanted.name], wanted.at(trial)):
            return f"{wanted.name} {fault}"
    return None


def _difference(tensor, found, wanted):
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return f"is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    wrong = found != wanted
    if wanted.dtype.kind == "f":
        wrong = ~(np.abs(found - wanted.astype(float)) <= tensor.tolerance * np.abs(wanted).max(initial=1.0))
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return f"differs in {wrong.sum()} of {wrong.size} elements: at {first} it is {found[first]}, not {wanted[first]}"


def second_opinion(case, trial=0):
    """ONNX Runtime's results, or None if it lacks a kernel for one of the types."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model_of(case).SerializeToString(), options)
    except NoKernel:
        return None
    return dict(zip((x.name for x in case.outputs()), session.run(None, case.feeds(trial)), strict=True))


def compiled_with(model, settings, **options):
    target = load_target(settings.target)
    if settings.memory == "small caches":
        levels = (replace(x, size=x.size // 32) if x.kind == "cache" and x.size else x for x in target.memories)
        target = replace(target, memories=tuple(levels))
    if settings.memory != "least RAM":
        return build(model, target, threads=settings.threads, **options)
    try:
        return build(model, target, threads=settings.threads, max_ram=1, **options)
    except TilewrightError as refusal:
        if not (advice := re.search(r"--max-ram (\d+)", str(refusal))):
            raise
    compiled = build(model, target, threads=settings.threads, max_ram=int(advice[1]), **options)
    assert compiled.report["ram_bytes"] <= int(advice[1])
    return compiled


def fault_in(*cases, opinions=()):
    """What goes wrong when the cases are compiled side by side, or None. `opinions` are ONNX Runtime's results."""
    settings = settings_for(cases[0].seed)
    feeds = {name: array for case in cases for name, array in case.feeds().items()}
    try:
        results = run_guarded(compiled_with(model_of(*cases), settings), feeds)
    except Exception:
        return traceback.format_exc()
    faults = [mismatch(case, results) for case in cases]
    for case, opinion in zip(cases, opinions, strict=False):
        for x in case.outputs() if opinion else ():
            if fault := _difference(x, results[x.name], opinion[x.name]):
                faults.append(f"{x.name}, against ONNX Runtime, {fault}")
    return next(filter(None, faults), None)


def minimize(case, fails):
    """A part of `case` that still `fails`, and would not without any one of its nodes."""
    while True:
        before = case
        for node in reversed(before.nodes):
            if len(case.nodes) > 1 and fails(smaller := case.without(node)):
                case = smaller
        if case is before:
            return case
