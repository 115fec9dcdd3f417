"""The readers by name, and the case that a seed and a number give."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.fuzz import c_files, kept_schedules, models, texts, tflite_models
from tilewright.core.diagnostics import TilewrightError


class Reader(NamedTuple):
    make: Callable[[random.Random], dict[str, bytes]]
    """Gives the files of a case."""
    read: Callable[[Path], object]
    """Takes their folder."""


READERS = {
    "onnx-files": Reader(models.damaged_model, models.read_model),
    "onnx-nodes": Reader(models.damaged_node, models.read_model),
    "onnx-compiled": Reader(models.damaged_node, models.compile_model),
    "tflite-files": Reader(tflite_models.damaged_file, tflite_models.read_model),
    "tflite-operators": Reader(tflite_models.damaged_operator, tflite_models.read_model),
    "tflite-compiled": Reader(tflite_models.damaged_operator, tflite_models.compile_model),
    "arrays": Reader(models.damaged_arrays, models.read_arrays),
    "calibration": Reader(models.damaged_arrays, models.read_calibration),
    "nests": Reader(texts.damaged_nest, texts.read_nest),
    "nests-compiled": Reader(texts.damaged_nest, texts.compile_nest),
    "c-files": Reader(c_files.damaged_c, c_files.read_c_file),
    "schedules": Reader(texts.damaged_schedule, texts.read_schedule),
    "kept-schedules": Reader(kept_schedules.damaged_schedule, kept_schedules.read_schedule),
    "targets": Reader(texts.damaged_target, texts.read_target),
    "targets-compiled": Reader(texts.odd_target, texts.compile_for_target),
    "mappings": Reader(texts.damaged_mapping, texts.read_study),
    "timeloop": Reader(texts.damaged_foreign_study, texts.read_study),
    "sparsity": Reader(texts.damaged_sparse_study, texts.read_study),
    "options": Reader(texts.damaged_option, texts.read_option),
}


def write_case(name, seed, number, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for file, contents in READERS[name].make(random.Random(f"{name} {seed} {number}")).items():
        (folder / file).write_bytes(contents)


def is_accepted(name, folder):
    try:
        READERS[name].read(folder)
    except TilewrightError:
        return False
    return True
