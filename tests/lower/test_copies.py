"""The passes over copies, on trees small enough for the interpreter."""

import random
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.harness import build, source_of
from tests.scratchpads import run_checked, with_scratchpad
from tilewright.core.affine import affine, var
from tilewright.core.dtypes import DType
from tilewright.lower.dead_code import remove_dead_statements
from tilewright.lower.hoist_copies import hoist_copies
from tilewright.lower.pipeline_copies import pipeline_copies
from tilewright.lower.start_copies import start_copies
from tilewright.tree.copies import count_copies
from tilewright.tree.interpreter import Interpreter, run_function
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import COPY, Assign, Buffer, Function, Loop, Scope, Tile
from tilewright.tree.printer import format_tree
from tilewright.tree.traversal import local_buffers
from tilewright.tree.verifier import verify_function

X, Y, W = (Buffer(name, DType.I32, (6, 4)) for name in "xyw")
A, B, C = (Buffer(name, DType.I32, (4,), level="SRAM", copies=2) for name in "abc")
i, j, k = var("i"), var("j"), var("k")


def each(target, value, instruction=""):
    return Tile((Loop.over("j", 4),), Assign(target, value), instruction=instruction)


def copy(target, source):
    return each(target, source, COPY)


def looped(*children, loops="i", buffers=(A, B)):
    return Function("f", (X, Y, W), Tile(tuple(Loop.over(name, 5) for name in loops), Scope(children, buffers)))


def lowered(function):
    """After all passes, each of which must leave the results as they were."""
    arrays = {x.name: np.random.default_rng(n).integers(0, 99, x.shape) for n, x in enumerate(function.parameters)}
    wanted = run_function(function, arrays)
    for run in (hoist_copies, pipeline_copies, start_copies, remove_dead_statements):
        function, interpreter = run(function), Interpreter()
        verify_function(function)
        np.testing.assert_equal(run_function(function, arrays, interpreter), wanted)
    assert interpreter.copied_bytes == count_copies(function.body).bytes
    return function


def doubled(function):
    return {buffer.name for buffer in local_buffers(function.body) if len(buffer.shape) == 2}


def test_a_pipeline_has_a_prologue_and_an_epilogue():
    function = looped(copy(A.at(j), X.at(i, j)), each(B.at(j), A.at(j) + 1), copy(Y.at(i, j), B.at(j)))
    assert [line.strip() for line in format_tree(lowered(function).body).splitlines()[3:]] == [
        "start on 2: a[0, 0] <- x[0, 0], 4",
        "tile i in 0..5:",
        "scope:",
        "wait on 2",
        "scope if 3 - i >= 0:",
        "start on 2: a[((i + 1) % 2), 0] <- x[i + 1, 0], 4",
        "tile j in 0..4:",
        "b[(i % 2), j] = a[(i % 2), j] + 1",
        "wait on 3",
        "start on 3: y[i, 0] <- b[(i % 2), 0], 4",
        "wait on 3",
    ]


@pytest.mark.parametrize(("written", "pairs"), [(i, {"a", "b"}), (i + 1, set())])
def test_an_array_is_pipelined_in_place_only_if_no_iteration_feeds_the_next(written, pairs):
    function = looped(copy(A.at(j), X.at(i, j)), each(B.at(j), A.at(j) + 1), copy(X.at(written, j), B.at(j)))
    assert doubled(lowered(function)) == pairs


def test_what_the_work_writes_is_not_read_early():
    assert not doubled(lowered(looped(copy(A.at(j), X.at(i, j)), each(X.at(i + 1, j), A.at(j) + 1), buffers=(A,))))


def test_a_copy_leaves_the_loops_that_it_does_not_depend_on():
    reads = copy(A.at(j), X.at(i, j)), copy(C.at(j), W.at(k, j)), copy(B.at(j), W.at(5, j))
    function = looped(*reads, each(Y.at(i, j), Y.at(i, j) + A.at(j) * C.at(j) + B.at(j)), loops="ki", buffers=(A, B, C))
    assert count_copies(lowered(function).body).copies == 25 + 5 + 1
    assert doubled(lowered(function)) == {"a", "c"}


def test_a_copy_of_what_changes_stays_in_its_loop():
    function = looped(copy(A.at(j), X.at(0, j)), each(X.at(0, j), A.at(j) + 1), buffers=(A,))
    assert count_copies(lowered(function).body).copies == 5


def test_a_copy_of_a_copy_waits_for_it():
    lowered(looped(copy(A.at(j), X.at(i, j)), copy(B.at(j), A.at(j)), copy(Y.at(i, j), B.at(j))))


def test_what_nothing_reads_is_removed():
    function = lowered(looped(copy(A.at(j), X.at(i, j)), each(B.at(j), A.at(j) + 1), each(Y.at(i, j), X.at(i, j))))
    assert format_tree(function.body) == "tile i in 0..5, j in 0..4:\n  y[i, j] = x[i, j]"


def random_buffer(name, draw):
    indices = [axis(position) for position in range(3)]
    for position in draw.sample(range(3), draw.randrange(3)):
        block = draw.choice([2, 4])
        indices[position] = axis(position) // block
        indices.append(axis(position) % block)
    draw.shuffle(indices)
    return Buffer(name, DType.I16, (7, 9, 6), Layout.of((7, 9, 6), indices))


@pytest.mark.parametrize("seed", range(40))
def test_a_box_is_copied_between_any_two_layouts(seed):
    draw = random.Random(seed)
    source, target = random_buffer("x", draw), random_buffer("y", draw)
    loops = tuple(
        Loop(name, affine(draw.randrange(2)), affine(n - draw.randrange(1, 3)))
        for name, n in zip("ijk", source.shape, strict=True)
    )
    ends = (buffer.at(*(index + draw.randrange(2) for index in (i, j, k))) for buffer in (target, source))
    lowered(Function("f", (source, target), Tile(loops, Assign(*ends), instruction=COPY)))


def test_equal_layouts_make_one_run():
    source = Buffer("x", DType.I8, (8, 16), Layout.of((8, 16), [axis(1) // 4, axis(0), axis(1) % 4]))
    target = replace(source, name="y")
    nest = Tile((Loop.over("i", 8), Loop.over("j", 16)), Assign(target.at(i, j), source.at(i, j)), instruction=COPY)
    assert count_copies(lowered(Function("f", (source, target), nest)).body).runs == 1


def smooth(A, B):
    for i in range(1, 39):
        for j in range(50):
            B[i, j] = A[i - 1, j] + A[i + 1, j]


def smooth_some(A, B, n):
    for i in range(1, n):
        for j in range(50):
            B[i, j] = A[i - 1, j]


@pytest.mark.parametrize(("function", "extra", "copied"), [(smooth, {}, 38 * 2 * 50 * 4), (smooth_some, {"n": 9}, 0)])
def test_what_a_loop_nest_stages_in_the_scratchpad_is_copied_if_the_count_is_known(function, extra, copied):
    inputs = {"A": np.arange(2000, dtype=np.float32).reshape(40, 50), "B": np.zeros((40, 50), np.float32), **extra}
    schedule = tw.Schedule().stage("A", "i", memory="SRAM")
    model = build(function, with_scratchpad(4096), inputs=inputs, schedule=schedule)
    found = run_checked(model, inputs)["B"]
    function(**inputs)
    np.testing.assert_array_equal(found, inputs["B"])
    assert model.report["predicted"]["dma_bytes"] == copied
    assert ("% 2" in source_of(model)) == bool(copied)
