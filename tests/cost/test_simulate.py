"""Counts and cycles that can be worked out by hand."""

import sys

import pytest

from tilewright.choose.mapper.build import build
from tilewright.cost.simulate import simulate
from tilewright.cost.traffic import Rules
from tilewright.frontend.mapping.einsum import Line, read_einsum
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Arithmetic, Memory, Target
from tilewright.kernel.mapping import LoopSpec, OpSpec, ScopeSpec, TileSpec

COPY = "B[i] = A[i]"


def cost(lines, dimensions, mapping, main=None, buffer=None, rules=None, **more):
    levels = (
        Memory("DRAM", "main", word_bits=8, **{"fanout": (8, 4), **(main or {})}),
        Memory("L1", "scratchpad", word_bits=8, **(buffer or {})),
    )
    machine = Machine.of(Target("test", levels, **more))
    workload = read_einsum("test", [Line(text, "test:1") for text in lines], dimensions)
    return simulate(build(workload, mapping, machine).function, machine, rules)


def tile(level, body, **sizes):
    return TileSpec(level, tuple(LoopSpec(name, size=size) for name, size in sizes.items()), body)


def array(body, multicast=True, **axes):
    splits = tuple(LoopSpec(name, size=1, binding=axis) for name, axis in axes.items())
    return TileSpec("DRAM", splits, body, True, multicast=multicast)


def test_exact_counting_keeps_an_overlap_that_timeloop_reloads():
    lines, sizes = ["O[k, p] += I[p + r] * W[k, r]"], {"k": 2, "p": 16, "r": 5}
    mapping = tile("DRAM", tile("L1", OpSpec("O"), r=1), p=1, k=1)
    fills = [cost(lines, sizes, mapping, rules=Rules(x)).levels[1].tensors["I"].fills for x in ("exact", "timeloop")]
    assert fills == [20, 16 * 5]


def test_multicast_along_a_diagonal_and_spatial_reduction():
    lines, sizes = ["O[p] += I[p + r] * W[r]"], {"p": 8, "r": 3}
    shared, apart = (cost(lines, sizes, array(OpSpec("O"), x, p="x", r="y")).levels[0].tensors for x in (True, False))
    assert (shared["I"].reads, shared["W"].reads, shared["O"].updates, shared["O"].reads) == (10, 3, 8, 0)
    assert (apart["I"].reads, apart["W"].reads, apart["O"].updates, apart["O"].reads) == (24, 24, 24, 16)


def test_a_stencil_shares_one_tile():
    mapping = tile("DRAM", tile("L1", OpSpec("B"), i=1), i=10)
    tensor = cost(["B[i] = A[i] + A[i + 1] + A[i + 2]"], {"i": 35}, mapping).levels[1].tensors["A"]
    assert (tensor.capacity, tensor.fills, tensor.reads) == (12, 37, 105)


def test_the_work_of_counting_does_not_grow_with_the_extents():
    def calls(extent):
        counted = []
        inner = TileSpec("DRAM", (LoopSpec("p", size=7, binding="x"),), tile("L1", OpSpec("O"), p=1, r=1), True)
        sys.setprofile(lambda *event: counted.append(1))
        try:
            result = cost(
                ["O[k, p] += I[2 * p + r] * W[k, r]"],
                {"k": extent, "p": extent, "r": 3},
                tile("DRAM", inner, k=1, p=50),
            )
        finally:
            sys.setprofile(None)
        assert result.computes == 3 * extent**2
        return len(counted)

    assert calls(10**9 + 13) <= 1.2 * calls(1013)


def test_transfers_overlap_the_work_but_for_the_first_and_the_last():
    mapping, main = tile("DRAM", tile("L1", OpSpec("B"), i=1), i=10), {"read_bandwidth": 2, "write_bandwidth": 5}
    assert cost([COPY], {"i": 100}, mapping, main).cycles == 5 + 100 + 2
    assert cost([COPY], {"i": 100}, mapping, {**main, "latency": 3}, startup=40).cycles == 40 + 8 + 100 + 2
    assert cost([COPY], {"i": 100}, mapping, {"bandwidth": 2}, {"overlapped": False}).cycles == 100 + 100
    slow = cost([COPY], {"i": 100}, mapping, {"read_bandwidth": 0.5})
    assert (slow.cycles, slow.bottleneck) == (200 + 10, "DRAM")


def test_double_buffering_takes_twice_the_room():
    mapping = tile("DRAM", tile("L1", OpSpec("B"), i=1), i=10)
    assert not cost([COPY], {"i": 100}, mapping, buffer={"size": 30}).problems
    (problem,) = cost([COPY], {"i": 100}, mapping, buffer={"size": 30, "double_buffered": True}).problems
    assert "exceeded by 10 words" in problem.what


@pytest.mark.parametrize(
    ("second", "timing", "synchronized", "cycles"),
    [
        ("B", "sequence", True, 200 + 600),
        ("B", "pipeline", False, 20 + 600 + 7),
        ("B", "pipeline", True, 20 + 600 + 11 * 7),
        ("A", "parallel", True, 600 + 10 * 7),
    ],
)
def test_scopes_with_slow_arithmetic_and_barriers(second, timing, synchronized, cycles):
    scope = ScopeSpec(tuple(tile("L1", OpSpec(name), i=1) for name in "BC"), timing, synchronized=synchronized)
    arithmetic = Arithmetic(cycles=2, function_cycles=(("exp", 6),))
    lines = [COPY, f"C[i] = exp({second}[i])"]
    assert cost(lines, {"i": 100}, tile("DRAM", scope, i=10), arithmetic=arithmetic, barrier=7).cycles == cycles


def test_a_tensor_that_changes_instances_is_passed_between_them():
    def passed(first, second):
        children = (
            array(tile("L1", OpSpec(name), i=1, j=1), **{spread: "x"}) for name, spread in (("B", first), ("C", second))
        )
        mapping = tile("DRAM", ScopeSpec(tuple(children)))
        return cost(["B[i, j] = A[i, j]", "C[i, j] = B[i, j]"], {"i": 4, "j": 4}, mapping).levels[1].tensors["B"].fills

    assert (passed("i", "i"), passed("i", "j")) == (0, 4)
