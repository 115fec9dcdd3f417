"""`cost` against the report, against `simulate`, and against what is known of processors."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import tilewright as tw
from benchmarks.nests.orders import ORDERS, ikj
from tilewright.choose.cpu.estimate import Cut, Nest, Operand
from tilewright.core.affine import affine, maximum, minimum, var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply, holds
from tilewright.cost.blocks import blocks_of, count_macs
from tilewright.cost.model import cost
from tilewright.cost.simulate import simulate
from tilewright.hardware.load import load_target
from tilewright.hardware.machine import Machine
from tilewright.tree.nodes import (
    CORES,
    LANES,
    REGISTERS,
    Assign,
    Buffer,
    Call,
    Function,
    Loop,
    Scope,
    StartCopy,
    Tile,
    WaitForCopies,
)
from tilewright.tree.traversal import leaves

X86 = load_target("x86-64-v3")
i, j, k, row, column, lane = map(var, ("i", "j", "k", "row", "column", "lane"))


def model(text, **weights):
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(random.random(shape, np.float32), name))
    return parsed


def network():
    return model(
        """net (float[1, 8, 20, 20] x) => (float[1, 16, 20, 3] y, int64[1, 16, 20, 3] at) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w)
            b = Softmax(a)
            three = Constant<value_ints = [3]>()
            y, at = TopK(b, three)
        }""",
        w=(16, 8, 3, 3),
    )


def matrices(size):
    return {name: np.zeros((size, size), np.float32) for name in "abc"}


def floats(name, *shape, level=""):
    return Buffer(name, DType.F32, shape, level=level)


def cost_of(body, *buffers, target=X86, threads=1):
    return cost(Function("f", buffers, body), Machine(target, threads))


def product(rows, vectors, size=96, one_trip=False):
    """A product in register tiles, as the CPU's chooser builds it."""
    a, b, c = floats("a", size, size), floats("b", size, size), floats("c", size, size)
    sums = floats("sum", rows, vectors, 8, level=REGISTERS)
    tile = (replace(Loop.over("row", rows), unroll=True), replace(Loop.over("column", vectors), unroll=True))
    guard = (Loop("once", maximum(0, i - size), minimum(1, size - i)),) if one_trip else ()
    lanes, total = Loop.over("lane", 8, LANES), sums.at(row, column, lane)
    m, n = rows * i + row, 8 * (vectors * j + column) + lane
    update = Tile((Loop.over("k", size), *tile, *guard, lanes), Assign(total, a.at(m, k) * b.at(k, n), "add"))
    body = Scope((update, Tile((*tile, lanes), Assign(c.at(m, n), total))), (sums,))
    return Tile((Loop.over("j", size // 8 // vectors, CORES), Loop.over("i", size // rows)), body), a, b, c


@pytest.mark.parametrize(("target", "threads"), [("host", 1), ("x86-64-v3", 2), ("hexagon-v66", 1), ("cortex-m4", 1)])
def test_the_report_is_the_cost_of_the_printed_tree_and_simulate_agrees(target, threads):
    compiled = tw.compile(network(), target, threads=threads)
    program, report = compiled.compilation.program, compiled.report
    weights = sum(values.nbytes for values in program.constants.values())
    machine = Machine(load_target(target), threads, weights)
    assert report["predicted"]["cycles"] == cost(program, machine).cycles
    functions = {function.name: function for function in program.functions}
    calls = [op for op, _ in leaves(program.entry.body) if isinstance(op, Call)]
    for call, layer in zip(calls, report["layers"], strict=True):
        function = functions[call.function]
        pairs = zip(function.parameters, call.arguments, strict=True)
        simulation = simulate(function, machine, constants={x.name for x, name in pairs if name in program.constants})
        assert not simulation.problems
        assert 0 < simulation.cycles == layer["predicted"]["cycles"]


@pytest.mark.parametrize("schedule", ["none", "auto"])
def test_a_nest_is_reported_at_the_cost_of_its_printed_tree(schedule):
    compiled = tw.compile(ikj, "x86-64-v3", matrices(64), schedule=schedule)
    (function,) = compiled.compilation.program.functions
    assert compiled.report["predicted"]["cycles"] == cost(function, Machine(X86)).cycles > 64**3 / 16
    assert compiled.report["macs"] == 64**3


def test_a_mapping_is_reported_at_the_cost_of_its_printed_tree(tmp_path, cli):
    source = model("g (float[48, 64] x) => (float[48, 32] y) { y = MatMul(x, w) }", w=(64, 32))
    onnx.save(source, path := tmp_path / "product.onnx")
    mapping = tmp_path / "mapping.yaml"
    assert cli("map", path, "--target", "x86-64-v3", "--effort", "0.05", "-o", mapping)[0] == 0
    compiled = tw.compile(path, "x86-64-v3", schedule=mapping)
    assert compiled.report["predicted"]["cycles"] == cost(compiled.compilation.program, Machine(X86)).cycles
    assert compiled.report["predicted"]["cycles"] > 48 * 64 * 32 / 16


def test_the_loop_orders_of_a_product_differ_as_they_do_on_processors():
    reports = {x.__name__: tw.compile(x, "x86-64-v3", matrices(512), schedule="none").report for x in ORDERS}
    each = {name: report["predicted"]["cycles"] / 512**3 for name, report in reports.items()}
    # Along rows the compiler makes vectors. A running sum waits for each addition, and columns miss in every cache.
    assert 1 / 8 <= each["ikj"] <= each["kij"] < 1
    assert X86.vector.latency <= min(each["ijk"], each["jik"])
    assert 2 * max(each["ijk"], each["jik"]) < min(each["jki"], each["kji"])


def test_counts_follow_triangles_ragged_tiles_and_guards():
    a = floats("a", 1)
    update = Assign(a.at(0), a.at(0) * 2.0, "add")

    def counted(size):
        inner = Tile((Loop("k", 4 * j, minimum(4 * j + 4, i)),), Scope((update,), guard=~holds(k - 9, 20 - k)))
        return count_macs(Function("f", (a,), Tile((Loop.over("i", size), Loop.over("j", -(-size // 4))), inner)))

    def expected(size):
        return sum(n - len(range(9, min(n, 21))) for n in range(size))

    assert counted(30) == expected(30)
    assert counted(100_000) == pytest.approx(expected(100_000), rel=0.01)


def test_what_limits_a_register_tile():
    tiles = {shape: cost_of(*product(*shape)) for shape in ((2, 2), (12, 1), (6, 2), (8, 3))}
    assert [tiles[shape].bottleneck for shape in ((2, 2), (12, 1), (6, 2))] == ["latency", "issue", "arithmetic"]
    assert 1 < tiles[6, 2].cycles / (96**3 / 16) < 1.25
    assert tiles[8, 3].cycles > 1.1 * tiles[6, 2].cycles  # Its 24 sums spill.
    assert cost_of(*product(6, 2, one_trip=True)).cycles > 2 * tiles[6, 2].cycles


def test_the_quick_estimate_is_near_the_cost_and_finds_the_best_tile():
    operands = [Operand.of("a", (i, k), 4), Operand.of("b", (k, j), 4), Operand.of("c", (i, j), 4, written=True)]
    nest, estimates, costs = Nest(X86, dict.fromkeys("ijk", 96), operands, lanes=8), {}, {}
    for rows, vectors in ((1, 1), (2, 2), (4, 2), (6, 2), (4, 3), (3, 4), (12, 1), (1, 4)):
        estimates[rows, vectors] = nest.estimate([Cut("j", 8 * vectors), Cut("i", rows), Cut("k", 1)], "j").cycles
        costs[rows, vectors] = cost_of(*product(rows, vectors)).cycles
    assert estimates == pytest.approx(costs, rel=0.25)
    assert costs[min(estimates, key=estimates.get)] < 1.03 * min(costs.values())


def test_half_wide_units_double_the_time_of_a_tile():
    halved = replace(X86, issue=replace(Machine(X86).issue, turns=2))
    ratio = cost_of(*product(6, 2), target=halved).compute_cycles / cost_of(*product(6, 2)).compute_cycles
    assert 1.7 < ratio <= 2


def test_threads_pay_for_the_busiest_and_for_the_fork():
    alone, shared = (cost_of(*product(6, 2), threads=threads) for threads in (1, 4))
    assert shared.compute_cycles == pytest.approx(alone.compute_cycles * 2 / 6, rel=0.01)
    assert shared.cycles >= shared.compute_cycles + X86.fork
    x = floats("x", 100, 100)
    triangle = Tile((Loop.over("i", 100, CORES), Loop.over("j", i)), Assign(x.at(i, j), x.at(i, j) * 2.0))
    assert sum(x.count for x in blocks_of(Function("f", (x,), triangle), 2).all_operations()) == sum(range(50, 100))


def test_recurrences_and_library_calls_keep_a_loop_scalar():
    x, y = floats("x", 1025), floats("y", 1025)

    def each(value):
        return cost_of(Tile((Loop("i", affine(1), affine(1025)),), Assign(y.at(i), value)), x, y).cycles / 1024

    assert each(x.at(i) + y.at(i)) < 0.5
    assert each(x.at(i) + y.at(i - 1)) > 0.9 * X86.vector.latency
    assert each(apply("log10", x.at(i))) > 5 * each(apply("exp", x.at(i)))


def test_weights_start_in_the_level_that_holds_the_whole_model():
    w, total = floats("w", 4096), floats("total", 8)
    loops = (Loop.over("i", 512), Loop.over("lane", 8, LANES))
    function = Function("f", (w, total), Tile(loops, Assign(total.at(lane), w.at(8 * i + lane), "add")))
    warm, cold = (cost(function, Machine(X86, 1, size), {"w"}) for size in (w.bytes, 1 << 30))
    assert (warm.bottleneck, cold.bottleneck) == ("latency", "DRAM")
    assert cold.cycles >= w.bytes / X86.memories[0].read_bandwidth


def test_strides_crowd_sets_and_the_tlb():
    def stalls(rows, pitch):
        x, y = floats("x", rows, pitch), floats("y", 16, rows)
        loops = (Loop.over("j", 16), Loop.over("i", rows))
        found = cost_of(Tile(loops, Assign(y.at(j, i), x.at(i, j))), x, y)
        return found.cycles - found.compute_cycles

    assert stalls(256, 1024) > 2 * stalls(256, 1040)
    assert stalls(8192, 1040) > 2 * stalls(8192, 16)


def test_a_copy_hides_behind_work_only_until_it_is_waited_for():
    target = load_target("hexagon-v66")
    far, near = floats("far", 16, 1024), floats("near", 2, 1024, level="VTCM")
    start = StartCopy(near.at(i % 2, 0), far.at(i, 0), affine(1024))
    work = Tile((Loop.over("j", 1024),), Assign(near.at((i + 1) % 2, j), near.at((i + 1) % 2, j) * 2.0))
    waited, hidden = (
        cost_of(Tile((Loop.over("i", 16),), Scope(order)), far, near, target=target)
        for order in ((start, WaitForCopies(), work), (start, work, WaitForCopies()))
    )
    assert waited.dma_bytes == far.bytes and waited.copy_cycles == 16 * (200 + 4096 // 16)
    assert waited.cycles == pytest.approx(waited.compute_cycles + waited.copy_cycles, abs=2)
    assert hidden.cycles == pytest.approx(hidden.compute_cycles, abs=2)


@pytest.mark.parametrize(
    "text",
    [
        "g (float[4, 8] x) => (float[1, 1] y) { y = ReduceSum(x) }",
        "g (float[1, 2, 4, 4] x) => (float[1, 2, 3, 3] y) { y = MaxPool<kernel_shape = [2, 2]>(x) }",
        "g (float[9] x) => (float[2] y, int64[2] at) { two = Constant<value_ints = [2]>() y, at = TopK(x, two) }",
    ],
)
def test_floats_count_without_any_arithmetic_between_two_of_them(text):
    assert tw.compile(model(text)).report["float_ops"] > 0
    if "MaxPool" not in text:
        assert tw.compile(model(text.replace("float", "int32"))).report["float_ops"] == 0


def test_a_sort_costs_more_than_a_search_for_the_largest_few():
    def cycles(count):
        text = f"""g (float[4000] x) => (float[{count}] y, int64[{count}] at) {{
            k = Constant<value_ints = [{count}]>()
            y, at = TopK(x, k)
        }}"""
        return tw.compile(model(text), "x86-64-v3").report["predicted"]["cycles"]

    assert cycles(4000) > 20 * cycles(4) > 20 * 4000 / X86.vector.lanes(DType.F32)
