import itertools

import pytest

from tilewright.choose.cpu.estimate import Cut, Nest, Operand
from tilewright.core.affine import var
from tilewright.cost.subscripts import distinct
from tilewright.hardware.load import load_target
from tilewright.tree.nodes import CORES

m, n, k = map(var, "mnk")


def product(rows, columns, depth, level=""):
    operands = [
        Operand.of("a", (m, k), 4),
        Operand.of("b", (k, n), 4, packed=True, level=level),
        Operand.of("c", (m, n), 4, written=True),
    ]
    return Nest(load_target("x86-64-v3"), {"m": rows, "n": columns, "k": depth}, operands, lanes=8)


def tiled(nest, rows, columns, **options):
    return nest.estimate([Cut("n", columns, CORES), Cut("m", rows), Cut("k", 1)], "n", **options)


def test_distinct_values_are_counted_exactly():
    for a, b, p, r in itertools.product((1, 2, 3, 4), (1, 2, -3, 6), range(1, 7), range(1, 6)):
        values = {a * i + b * j for i in range(p) for j in range(r)}
        assert distinct((("p", a), ("r", b)), {"p": p, "r": r}) == len(values)


def test_the_best_register_tile_has_twelve_accumulators_and_nears_the_peak():
    nest = product(120, 384, 256)
    costs = {(r, v): tiled(nest, r, 8 * v).cycles for r in range(1, 16) for v in range(1, 7)}
    rows, vectors = min(costs, key=costs.get)
    assert rows * vectors == 12
    assert 1 < costs[rows, vectors] / (120 * 384 * 256 / 16) < 1.15


def test_what_limits_a_register_tile():
    nest = product(120, 384, 256)
    assert [tiled(nest, *tile).bottleneck for tile in ((2, 16), (12, 8), (6, 16))] == ["latency", "loads", "arithmetic"]
    assert tiled(nest, 6, 16).registers == 15
    assert tiled(nest, 8, 16).cycles > 1.3 * tiled(nest, 6, 16).cycles


def test_a_ragged_vector_costs_a_whole_one():
    assert tiled(product(60, 9, 64), 6, 16).compute_cycles == tiled(product(60, 16, 64), 6, 16).compute_cycles


def test_cold_weights_bound_a_matrix_vector_product():
    estimate = tiled(product(1, 1024, 512, "DRAM"), 1, 64)
    assert (estimate.bottleneck, estimate.traffic["DRAM"]) == ("DRAM", 1024 * 512 * 4)
    assert tiled(product(1, 1024, 512, "L3"), 1, 64).traffic["DRAM"] == 0


def test_blocking_cuts_the_traffic_of_a_large_product():
    nest = product(1536, 1536, 1536)
    blocked = nest.estimate([Cut("k", 192), Cut("m", 96), Cut("n", 16), Cut("m", 6), Cut("k", 1)], "n")
    assert blocked.traffic["L3"] < tiled(nest, 6, 16).traffic["L3"] / 3
    assert blocked.cycles < tiled(nest, 6, 16).cycles


def test_threads_pay_for_imbalance_and_for_the_fork():
    large, small = product(600, 48, 64), product(6, 32, 8)
    assert tiled(large, 6, 16, threads=2).compute_cycles == pytest.approx(tiled(large, 6, 16).compute_cycles * 2 / 3)
    assert tiled(small, 6, 16, threads=2).cycles > tiled(small, 6, 16).cycles


def test_the_busiest_thread_has_the_full_block():
    nest, inner = product(18, 16, 64), [Cut("m", 6), Cut("k", 1)]
    alone, shared = (nest.estimate([Cut("m", 12, CORES), *inner], "n", threads) for threads in (1, 2))
    assert shared.compute_cycles == pytest.approx(alone.compute_cycles * 12 / 18)
