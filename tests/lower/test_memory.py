"""The passes that store buffers, give them to threads, and place them."""

from dataclasses import replace

import numpy as np

from tilewright.core.affine import var
from tilewright.core.dtypes import DType
from tilewright.hardware.target import Memory
from tilewright.lower.allocate import allocate, workspace_of
from tilewright.lower.assign_cores import assign_cores
from tilewright.lower.hoist_scratch import hoist_scratch
from tilewright.tree.flatten_layouts import flatten_layouts
from tilewright.tree.interpreter import run_function, run_program
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import CORES, REGISTERS, Assign, Buffer, Call, Function, Loop, Prefetch, Program, Scope, Tile
from tilewright.tree.printer import format_tree
from tilewright.tree.traversal import local_buffers
from tilewright.tree.verifier import verify_function, verify_program

X, Y = Buffer("x", DType.I32, (7, 32)), Buffer("y", DType.I32, (7, 32))
ROW = Buffer("row", DType.I32, (32,))
VALUES = np.arange(224, dtype=np.int32).reshape(7, 32)
i, j = var("i"), var("j")

STEPS = (
    Tile((Loop.over("j", 32),), x) for x in (Assign(ROW.at(j), X.at(i, j) + 1), Assign(Y.at(i, j), ROW.at(31 - j)))
)
MIRROR = Function("mirror", (X, Y), Tile((Loop.over("i", 7, CORES),), Scope(tuple(STEPS), (ROW,))))


def test_each_thread_has_its_own_share_and_its_own_buffers():
    function = assign_cores(MIRROR, 3)
    assert function.body.loops == (Loop.over("worker", 3, CORES),)
    assert [buffer.shape for buffer in local_buffers(function.body)] == [(3, 32)]
    np.testing.assert_array_equal(run_function(function, {"x": VALUES})["y"], VALUES[:, ::-1] + 1)
    assert not assign_cores(MIRROR, 1).body.loops[0].binding


def test_digits_of_one_index_are_joined():
    image, flat = (
        Buffer("x", DType.I8, (1, 5, 7, 7), Layout.ordered((1, 5, 7, 7), (0, 2, 3, 1))),
        Buffer("y", DType.I8, (49, 5)),
    )
    body = Tile((Loop.over("i", 49), Loop.over("j", 5)), Assign(flat.at(i, j), image.at(0, j, i // 7, i % 7)))
    assert format_tree(flatten_layouts(Function("f", (image, flat), body)).body.body) == "y[i, j] = x[i, j]"
    ahead = Tile((Loop.over("i", 49),), Prefetch(image.at(0, 0, i // 7, i % 7), i))
    verify_function(flatten_layouts(Function("f", (image, flat), Scope((ahead, body)))))


def test_a_hoisted_buffer_does_not_hide_one_in_registers():
    scope = MIRROR.body.body
    small = replace(scope, buffers=(replace(ROW, level=REGISTERS),))
    twice = replace(MIRROR, body=replace(MIRROR.body, body=Scope((scope, small))))
    program = hoist_scratch(Program(Function("run", (X, Y), Call("mirror", ("x", "y"))), (twice,), ("x",), ("y",), {}))
    verify_program(program)
    np.testing.assert_array_equal(run_program(program, [VALUES])[0], VALUES[:, ::-1] + 1)


def four_mirrors(level=""):
    tensors = tuple(replace(X, name=name, level=level) for name in "abc")
    calls = tuple(Call("mirror", pair) for pair in zip("xabc", "abcy", strict=True))
    return hoist_scratch(Program(Function("run", (X, Y), Scope(calls, tensors)), (MIRROR,), ("x",), ("y",), {}))


def placed(program, scratchpad=None):
    program = allocate(program, scratchpad)
    verify_program(program)
    np.testing.assert_array_equal(run_program(program, [VALUES])[0], VALUES + 4)
    return workspace_of(program)


def test_dead_tensors_give_way():
    workspace = placed(four_mirrors())
    assert workspace.bytes == workspace.lower_bound == 2 * X.bytes + ROW.bytes


def test_the_scratchpad_is_the_end_of_the_workspace():
    workspace = placed(four_mirrors("SRAM"), Memory("SRAM", "scratchpad", 2 * X.bytes))
    assert (workspace.bytes, workspace.scratchpad_bytes) == (ROW.bytes + 2 * X.bytes, 2 * X.bytes)


def test_what_overflows_the_scratchpad_goes_to_the_workspace():
    workspace = placed(four_mirrors("SRAM"), Memory("SRAM", "scratchpad", 2 * X.bytes - 1))
    assert workspace.scratchpad_bytes == X.bytes
