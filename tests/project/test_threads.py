"""One compiled model, run from several of the caller's threads at once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.project.support import mixed_model


@pytest.mark.parametrize("threads", [1, 2])
def test_concurrent_runs_give_the_results_of_runs_in_turn(threads):
    source, inputs = mixed_model()
    model = tw.compile(source, inputs=inputs, threads=threads)
    images = np.random.default_rng(1).standard_normal((100, *inputs["input"].shape), np.float32)

    def run(image):
        return model.run({"input": image})["output"]

    in_turn = [run(image).copy() for image in images]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(run, images)), in_turn)
