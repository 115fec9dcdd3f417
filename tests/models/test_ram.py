import numpy as np
import pytest

import tilewright as tw
from benchmarks.models import MODELS
from tests.harness import run_guarded
from tests.models.test_agreement import path_of

pytestmark = pytest.mark.tools


def test_int8_mobilenet_runs_in_256_kib_with_the_same_results_and_work():
    model = MODELS["mobilenetv2_int8"]
    inputs = model.inputs()
    compiled = tw.compile(path_of(model), inputs=inputs, max_ram=256 * 1024)
    assert compiled.report["ram_bytes"] <= 256 * 1024
    assert compiled.report["executed_macs"] <= 1.01 * compiled.report["macs"]
    np.testing.assert_array_equal(*run_guarded(compiled, inputs).values(), *compiled.evaluate(inputs).values())
