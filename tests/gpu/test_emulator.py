"""Each test damages the code of a tiled product, and the emulator must say what is wrong with it."""

from dataclasses import replace

import pytest

import tilewright as tw
from tests.gpu.checks import normal, product
from tests.harness import source_of


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("__syncthreads();", "", "(a race|shared memory that its block has not written)"),
        ("gpu::wait_for_copies();", "", "before the copy to it has been waited for"),
        ("__syncthreads();", "__syncthreads();\nif (thread < 40) __syncthreads();", "a divergent barrier"),
        (" < 70)", " < 71)", "out of bounds: the subscript 70 is not within 0 to 69"),
        ("blockIdx.x % 2", "0", "what another block has written"),
    ],
)
def test_damage_is_found(old, new, fault):
    model = tw.compile(product(70, 36, 40), "cuda-sm80", name="net")
    assert old in source_of(model)
    damaged = source_of(model).replace(old, new).encode()
    model.project = replace(model.project, files={**model.project.files, "net.cu": damaged})
    with pytest.raises(tw.TilewrightError, match=rf"the emulator stopped at line \d+, block \d+.*{fault}"):
        model.run({"a": normal(70, 40), "b": normal(40, 36)})
