"""Each step keeps the result, as the interpreter computes it, and refuses what would change it."""

import numpy as np
import pytest

from tilewright.core.affine import var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import holds, select
from tilewright.hardware.load import load_target
from tilewright.kernel.directive import ScheduleError
from tilewright.kernel.kernel import Kernel
from tilewright.steps.binding import Bind, Parallel, SplitAccumulator, Unroll
from tilewright.steps.guards import SkipPadding, Unswitch
from tilewright.steps.interleave import Interleave
from tilewright.steps.layouts import Relayout
from tilewright.steps.loops import Collapse, Distribute, Partition, Peel, Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.sliding import Slide
from tilewright.steps.storage import ComputeAt, Stage
from tilewright.tree.formula import Formula, Reduction
from tilewright.tree.interpreter import Interpreter, run_function
from tilewright.tree.nodes import Assign, Buffer, Function, Loop, Scope, Tile
from tilewright.tree.printer import format_function
from tilewright.tree.simplify import simplify_function
from tilewright.tree.traversal import declarations
from tilewright.tree.verifier import verify_function

i, j, k = var("i"), var("j"), var("k")


def ints(name, *shape):
    return Buffer(name, DType.I32, shape)


def product():
    a, b, c = ints("a", 7, 5), ints("b", 5, 10), ints("c", 7, 10)
    total = Reduction("add", (("k", 5),), a.at(i, k) * b.at(k, j))
    return Function("product", (a, b, c), Formula.of((("i", 7), ("j", 10)), total.result + 1, total).nest(c))


def window_sum(source, target, stride=1):
    row = i * stride + k - 1
    total = Reduction("add", (("k", 3),), select(holds(row, source.shape[0] - 1 - row), source.at(row, j), 0))
    return Formula.of((("i", target.shape[0]), ("j", 2)), total.result, total).nest(target)


def chain():
    x, t, u, y = ints("x", 13, 2), ints("t", 13, 2), ints("u", 7, 2), ints("y", 7, 2)
    return Function("chain", (x, y), Scope((window_sum(x, t), window_sum(t, u, 2), window_sum(u, y)), (t, u)))


def run(function):
    """The last parameter's values, and the interpreter's counts."""
    random, interpreter = np.random.default_rng(0), Interpreter()
    inputs = {x.name: random.integers(-9, 9, x.shape) for x in function.parameters[:-1] or function.parameters}
    return run_function(function, inputs, interpreter)[function.parameters[-1].name], interpreter


def apply_steps(function, steps):
    return Scheduled(Kernel.of(function), load_target("generic")).then(*steps).function


def scheduled(function, *steps):
    result = simplify_function(apply_steps(function, steps))
    verify_function(result)
    np.testing.assert_array_equal(run(result)[0], run(function)[0])
    return result


def test_a_ragged_register_tile_has_constant_extents():
    splits = Split("i", 3, "io", "i"), Split("j", 4, "jo", "j"), Reorder(("jo", "io", "i", "j"))
    tile = Peel("j"), Peel("i"), Distribute("i", jam=True), Unroll("i"), Bind("j", "lanes")
    text = format_function(scheduled(product(), *splits, Parallel("jo"), *tile))
    assert "min(" not in text
    assert all(f"sum: i32[{shape}]" in text for shape in ("3x4", "1x4", "3x2", "1x2"))
    assert "tile k in 0..5, i in 0..3 unrolled, j in 0..4 on lanes" in text


def test_collapsing_and_partitioning_keep_every_iteration():
    text = format_function(scheduled(product(), Collapse("i", "j", "p"), Partition("p", (3, 50, 99))))
    assert all(f"p in {stretch}" in text for stretch in ("0..3", "3..50", "50..70"))


def test_partial_sums_are_combined():
    steps = Split("k", 2, "ko", "lane"), SplitAccumulator("lane"), Bind("lane", "lanes")
    assert declarations(scheduled(product(), *steps))["partial_sum"].shape == (2,)


def test_the_links_of_a_chain_are_interleaved():
    a, c = ints("a", 7, 5), ints("c", 7)
    plain = Function("sums", (a, c), Formula.of((("i", 7),), sum(a.at(i, n) for n in range(5)) * 3).nest(c))
    result = scheduled(plain, Interleave("i"))
    assert declarations(result)["partial"].shape == (7,) and format_function(result).count("i in 0..7") >= 5


def test_a_staged_operand_is_read_from_memory_once():
    steps = Split("j", 4, "jo", "j"), Reorder(("jo", "i", "j")), Stage("b", "jo", name="panel", layout="d1, d0")
    result = scheduled(product(), *steps, Stage("a", name="rows"), Relayout("rows", "d1, d0"))
    assert declarations(result)["panel"].stored.shape == (4, 5)
    assert (run(result)[1].reads["b"], run(product())[1].reads["b"]) == (50, 350)


def test_compute_at_repeats_only_the_halos():
    result = scheduled(chain(), Split("i", 3, "io", "i", "y"), ComputeAt("u", "io"), ComputeAt("t", "io"))
    assert (declarations(result)["u"].shape, declarations(result)["t"].shape) == ((5, 2), (11, 2))
    assert run(result)[1].writes["u"] == 2 * (4 + 5 + 2)


def test_sliding_computes_nothing_twice():
    result = scheduled(chain(), Slide(("t", "u"), "i", "y"))
    assert (declarations(result)["u"].stored.shape, declarations(result)["t"].stored.shape) == ((3, 2), (3, 2))
    assert run(result)[1].writes == run(chain())[1].writes


def test_padding_that_adds_nothing_is_skipped():
    result = scheduled(chain(), SkipPadding((), "y"))
    assert run(chain())[1].writes["sum"] - run(result)[1].writes["sum"] == 4


def test_a_loop_that_passes_all_its_tests_runs_without_them():
    x, y = ints("x", 10), ints("y", 4, 4)
    place = 3 * i + j - 1
    body = Assign(y.at(i, j), select(holds(place, 9 - place), x.at(place), 7), label="y")
    result = scheduled(Function("windows", (x, y), Tile((Loop.over("i", 4), Loop.over("j", 4)), body)), Unswitch("j"))
    inside, edge = result.body.body.children
    assert inside.guard == holds(3 * i - 1, 7 - 3 * i) and inside.children[0].body.value == x.at(place)
    assert edge.children[0].body == body


def recurrence(rows, columns):
    a = ints("a", 8, 8)
    body = Assign(a.at(i + 1, j + 1), a.at(i + 1 - rows, j + 1 - columns) + 1)
    return Function("recurrence", (a,), Tile((Loop.over("i", 6), Loop.over("j", 6)), body))


@pytest.mark.parametrize(
    ("distance", "step"),
    [((1, 0), Parallel("i")), ((0, 1), Bind("j", "lanes")), ((1, -1), Reorder(("j", "i"))), ((1, 1), Parallel("i"))],
)
def test_a_step_that_breaks_a_dependence_is_refused(distance, step):
    with pytest.raises(ScheduleError, match="same element of a"):
        apply_steps(recurrence(*distance), [step])


@pytest.mark.parametrize(
    ("distance", "step"), [((1, 0), Bind("j", "lanes")), ((0, 1), Parallel("i")), ((1, 0), Reorder(("j", "i")))]
)
def test_a_dependence_along_another_loop_does_not_stand_in_the_way(distance, step):
    scheduled(recurrence(*distance), step)


def test_a_float_sum_is_reordered_only_with_permission():
    x, y = Buffer("x", DType.F32, (8,)), Buffer("y", DType.F32, ())
    total = Reduction("add", (("i", 8),), x.at(i))
    fast, exact = (
        Function("f", (x, y), Formula.of((), total.result, total).nest(y, mode=m)) for m in ("fast", "exact")
    )
    assert SplitAccumulator("i").conflict(fast) is None
    assert "sum" in SplitAccumulator("i").conflict(exact)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Unroll("jj")], "no loop 'jj'.*\n.*Did you mean 'j'"),
        ([Split("i", 2, "j", "i")], "'j' is already in use"),
        ([Split("i", 3, "io", "i"), Reorder(("i", "io"))], "whose bounds allow that order"),
        ([Reorder(("i", "k"))], "holds more than the loop k"),
        ([Reorder(("j", "j"))], "named twice"),
        ([Stage("d", "i")], "no array 'd'"),
    ],
)
def test_a_step_that_does_not_fit_says_why(steps, message):
    with pytest.raises(ScheduleError, match=message):
        apply_steps(product(), steps)
