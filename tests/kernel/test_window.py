"""A window holds exactly the elements that a block reads, as counting them one by one shows."""

import itertools
import random

import pytest

from tilewright.choose.cpu.fusion import reaches_of
from tilewright.core.affine import var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, holds, select
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.kernel.window import block_windows
from tilewright.tree.formula import Formula, Reduction
from tilewright.tree.nodes import Buffer

h, r, c = var("h"), var("r"), var("c")


def rows(name):
    return Buffer(name, DType.I32, (400, 8))


def window_sum(source, name, height, stride, taps, dilation, pad):
    row = h * stride + r * dilation - pad
    total = Reduction("add", (("r", taps),), select(holds(*([row] if pad else [])), source.at(row, c), 7))
    return KernelStage(name, name, Formula.of((("h", height), ("c", 8)), total.result, total))


@pytest.mark.parametrize("seed", range(30))
def test_the_rows_of_a_window(seed):
    draw = random.Random(seed)
    stride, taps, dilation, size, pad = *(draw.randint(1, 4) for _ in range(4)), draw.randint(0, 2)
    kernel = Kernel((rows("x"), rows("y")), (window_sum(rows("x"), "y", 24, stride, taps, dilation, pad),))
    windows = block_windows(kernel, {"h": size}, fill=True, compact=True)
    part, result = windows["x"], windows["y"]
    read = sorted({(2 * size + a) * stride + b * dilation - pad for a in range(size) for b in range(taps)})
    held = [part.origin[0].evaluate({"h_slice": 2}) + n * part.steps[0] for n in range(part.shape[0])]
    assert set(read) <= set(held) and (held[0], held[-1]) == (read[0], read[-1])
    if min(size, taps) > 1 and len({b - a for a, b in itertools.pairwise(read)}) == 1:
        assert held == read
    assert (part.fill, part.padded) == ((Const(7, DType.I32), {0}) if pad else (None, set()))
    assert part.is_whole(1) and result.overwritten and not part.written


@pytest.mark.parametrize("seed", range(10))
def test_the_halos_of_a_chain_are_those_that_fusion_ranks_by(seed):
    draw, names = random.Random(seed), ["x", "t", "u", "y"]
    stages = tuple(
        window_sum(rows(source), name, 20 if name == "y" else 400, draw.randint(1, 2), draw.randint(1, 4), 1, 1)
        for source, name in itertools.pairwise(names)
    )
    kernel = Kernel((rows("x"), rows("y")), stages, (rows("t"), rows("u")))
    windows, reaches = block_windows(kernel, {"h": 3}), reaches_of(kernel, "h")
    assert [windows[name].shape[0] for name in "tu"] == [reaches[name].size(3) for name in "tu"]


def test_results_with_gaps_between_them_do_not_overwrite_their_window():
    stage = KernelStage("y", "y", Formula((("h", 20), ("c", 4)), (h, c * 2), rows("x").at(h, c)))
    assert not block_windows(Kernel((rows("x"), rows("y")), (stage,)), {"h": 5}, compact=True)["y"].overwritten
