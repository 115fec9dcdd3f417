"""Layouts, regions, lifetimes, packing, the simplifier, the verifier and the interpreter."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from tilewright.core.affine import affine, minimum, var
from tilewright.core.diagnostics import VerificationError
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, holds, select
from tilewright.tree.copies import Traffic, count_copies
from tilewright.tree.interpreter import Interpreter, run_function
from tilewright.tree.layout import Layout, axis
from tilewright.tree.liveness import Lifetime, lifetimes
from tilewright.tree.nodes import Assign, Buffer, Call, Function, Loop, Scope, StartCopy, Stride, Tile, WaitForCopies
from tilewright.tree.packing import Reservation, extent, first_gap, live_bytes, pack
from tilewright.tree.printer import format_tree
from tilewright.tree.regions import accesses, footprint
from tilewright.tree.simplify import simplify_tree
from tilewright.tree.traversal import free_variables
from tilewright.tree.verifier import verify_function

X, Y = Buffer("x", DType.I32, (6, 10)), Buffer("y", DType.I32, (6, 10))
VALUES = np.arange(60, dtype=np.int32).reshape(6, 10)
i, j = var("i"), var("j")


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        (Layout.of((6, 10), [axis(1) // 4, axis(0), axis(1) % 4]), (3, 6, 4)),
        (Layout.of((6, 10), [axis(0) % 4, axis(1) // 16, axis(0) // 4, axis(1) % 16]), (4, 1, 2, 10)),
        (Layout.of((6, 10), [axis(1) // 5, axis(1) % 5, axis(0)]), (2, 5, 6)),
        (Layout.of((6, 10), [axis(1) // 4, axis(0), axis(1) // 2 % 2, axis(1) % 2]), (3, 6, 2, 2)),
        (Layout((axis(1), axis(0)), (11, 8)), (11, 8)),
        (
            Layout.of((6, 10), [axis(0) % 3, axis(1) // 2 % 5, axis(0) // 3, axis(1) // 10, axis(1) % 2]),
            (3, 5, 2, 1, 2),
        ),
        (Layout.of((6, 10), [axis(0) % 2, 9 - axis(1), axis(0) % 3]), (2, 10, 3)),
    ],
)
def test_a_layout_stores_each_element_at_its_address(layout, shape):
    stored = layout.pack(VALUES)
    assert stored.shape == shape and stored.sum() == VALUES.sum()
    for row, column in np.ndindex(6, 10):
        assert stored.flat[layout.address((affine(row), affine(column))).offset] == VALUES[row, column]
    np.testing.assert_array_equal(layout.unpack(stored, (6, 10)), VALUES)


def test_a_footprint_is_the_box_of_what_a_subtree_touches():
    inner = Tile((Loop.over("j", 3),), Assign(Y.at(i, j), X.at(i, 2 * j + i) + X.at(i + 1, 1)))
    region = footprint(accesses(inner), X, {"i": (0, 4)})
    for row in range(5):
        columns = [row, row + 4, 1]
        found = [(span.first.evaluate({"i": row}), span.last.evaluate({"i": row})) for span in region]
        assert found == [(row, row + 1), (min(columns), max(columns))]
    assert free_variables(inner) == {"i"}


def test_what_a_loop_uses_lives_through_all_of_it():
    loop = Tile((Loop.over("i", 2),), Scope((Call("f", ("a", "t")), Call("f", ("t", "b"))), (replace(X, name="t"),)))
    spans = lifetimes(Scope((Call("f", ("a",)), loop, Call("f", ("c",)))))
    assert spans == {"a": Lifetime(0, 2), "t": Lifetime(1, 2), "b": Lifetime(1, 2), "c": Lifetime(3, 3)}


@pytest.mark.parametrize("seed", range(5))
def test_packed_blocks_that_live_together_do_not_overlap(seed):
    draw = random.Random(seed)
    starts = (draw.randrange(30) for _ in range(25))
    blocks = [
        Reservation(draw.randrange(1, 999), Lifetime(n, n + draw.randrange(5)), draw.choice([1, 64])) for n in starts
    ]
    offsets = pack(blocks)
    assert max(live_bytes(blocks)) <= extent(blocks, offsets) <= 1.2 * max(live_bytes(blocks))
    late = Reservation(100, Lifetime(10, 20), 8)
    placed = [*zip(blocks, offsets, strict=True), (late, first_gap(late, zip(blocks, offsets, strict=True)))]
    assert all(offset % block.alignment == 0 for block, offset in placed)
    for (a, first), (b, second) in itertools.combinations(placed, 2):
        assert not a.lifetime.overlaps(b.lifetime) or first + a.size <= second or second + b.size <= first


def test_the_simplifier_uses_the_ranges_of_loops():
    value = select(holds(j), X.at(i, j % 10), Const(0, DType.I32))
    tree = Tile((Loop.over("i", 1), Loop.over("j", 10)), Scope((Assign(Y.at(i, j), value),)))
    assert format_tree(simplify_tree(tree, {})) == "tile j in 0..10:\n  y[0, j] = x[0, j]"


ROWS = StartCopy(Y.at(1, 0), X.at(0, 2), affine(8), (Stride(affine(3), 10, 20),), 2)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (Assign(Y.at(i, 0), X.at(0, 0)), "no loop binds"),
        (Assign(Y.at(6, 0), X.at(0, 0)), "never within"),
        (Tile((Loop.over("i", 4),), Scope((Assign(Y.at(6, 0), X.at(0, 0)),), guard=holds(i - 3))), "never within"),
        (Assign(Y.at(0, 0), Const(1, DType.F32)), "is assigned"),
        (Assign(Y.at(0), X.at(0, 0)), "does not match"),
        (Scope((), (X,)), "hides a name"),
        (Call("absent", ()), "not defined"),
        (ROWS, "never waited for"),
        (Scope((replace(ROWS, channel=99), WaitForCopies(99))), "no channel"),
        (Scope((replace(ROWS, strides=ROWS.strides * 3), WaitForCopies(2))), "more than rows and planes"),
        (Scope((replace(ROWS, run=j), WaitForCopies(2))), "no loop binds"),
    ],
)
def test_the_verifier_finds(body, fault):
    with pytest.raises(VerificationError, match=fault):
        verify_function(Function("f", (X, Y), body))


def test_a_statement_that_never_runs_may_lie_outside_its_array():
    store = Assign(Y.at(i, 0), X.at(0, 0))
    guarded = (Scope((store,), guard=guard) for guard in (holds(3 - i), X.at(0, 0) > 0))
    for body in (Tile((Loop("j", i, i),), store), *guarded):
        verify_function(Function("f", (X, Y), Tile((Loop("i", affine(6), affine(9)),), body)))


def test_a_copy_arrives_at_the_wait_on_its_channel():
    def result(*body):
        return run_function(Function("f", (X, Y), Scope(body)), {"x": VALUES, "y": np.zeros_like(VALUES)})["y"]

    np.testing.assert_array_equal(result(ROWS, WaitForCopies(2))[1:4, :8], VALUES[::2, 2:])
    assert (result(ROWS, WaitForCopies(1))[1:4, :8] == -1).all()
    assert format_tree(ROWS) == "start on 2: y[1, 0] <- x[0, 2], 8 x 3 (by 10 from 20)"
    with pytest.raises(VerificationError, match="leaves x"):
        result(replace(ROWS, source=X.at(2, 2)))


def test_copies_are_counted_as_they_run():
    ragged = StartCopy(Y.at(i, 0), X.at(i, 0), minimum(4, 10 - 2 * i))
    body = Tile((Loop.over("i", 6),), Scope((Scope((ragged,), guard=holds(4 - i)), WaitForCopies())))
    interpreter = Interpreter()
    run_function(Function("f", (X, Y), body), {"x": VALUES}, interpreter)
    assert count_copies(body) == Traffic(interpreter.copied_bytes, 5, 5) == Traffic(4 * (4 * 4 + 2), 5, 5)
