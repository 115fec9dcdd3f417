"""The versions of a ragged tile are printed as one body."""

import re
import shutil

import numpy as np
import pytest

from benchmarks.application import WARNINGS, execute
from tests.harness import assert_close, build, run_guarded, source_of
from tests.layers import Net, host_with
from tilewright.codegen.versions import Version, common_template
from tilewright.core.affine import minimum, var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, holds
from tilewright.tree.nodes import LANES, REGISTERS, Assign, Buffer, Function, Loop, Scope, Tile

X, Y = Buffer("x", DType.F32, (15, 29)), Buffer("y", DType.F32, (15, 29))
o, i, k, lane = map(var, ("o", "i", "k", "lane"))


def piece(guard, first, rows, vectors=3, lanes=8, factor=2.0):
    """`y[first + i, 8 * k + lane] = x[...] * factor + 1`, through a tile of registers."""
    tile = Buffer("held", DType.F32, (rows, vectors, 8), level=REGISTERS)
    loops = (Loop.over("i", rows), Loop.over("k", vectors), Loop.over("lane", lanes, LANES))
    held, place = tile.at(i, k, lane), (first + i, 8 * k + lane)
    steps = Assign(held, X.at(*place) * factor), Assign(Y.at(*place), held + 1.0)
    return Scope(tuple(Tile(loops, step) for step in steps), (tile,), holds(*guard))


def run(*pieces):
    clear = Tile((Loop.over("i", 15), Loop.over("k", 29)), Assign(Y.at(i, k), Const(0, DType.F32)))
    model = build(Function("pieces", (X, Y), Scope((clear, Tile((Loop.over("o", 4),), Scope(pieces))))))
    x = np.arange(15 * 29, dtype=np.float32).reshape(15, 29)
    return x, next(iter(run_guarded(model, {port.name: x for port in model.interface.inputs}).values())), model


def test_pieces_with_their_own_rows_and_a_partial_vector_share_a_body():
    x, y, model = run(
        piece([2 - o], 4 * o, 4),
        piece([o - 3], 4 * o, 2, 3, minimum(8, 21 - 8 * k)),
        piece([o - 3], 4 * o + 2, 1),
    )
    expected = 2 * x + 1
    expected[:, 24:] = expected[12:14, 21:] = 0
    np.testing.assert_array_equal(y, expected)
    assert source_of(model).count("2.0f") == 1


def test_pieces_of_four_two_and_one_rows_share_a_body():
    x, y, model = run(piece([2 - o], 4 * o, 4), piece([o - 3], 4 * o, 2), piece([o - 3], 4 * o + 2, 1))
    np.testing.assert_array_equal(y[:, :24], 2 * x[:, :24] + 1)
    assert source_of(model).count("2.0f") == 1 and "tile(tw::size<1>, 2);" in source_of(model)


@pytest.mark.parametrize("lanes", [3, 4])
def test_a_version_keeps_its_narrower_vectors(lanes):
    x, y, model = run(piece([2 - o], 4 * o, 4, 1), piece([o - 3], 4 * o, 3, 1, lanes))
    expected = 2 * x + 1
    expected[:, 8:] = expected[12:, lanes:] = 0
    np.testing.assert_array_equal(y, expected)
    assert source_of(model).count("2.0f") == 1 and "tw::load<8>" not in source_of(model)


def test_versions_that_compute_other_things_stay_apart():
    def template(last):
        ranges = {"o": (0, 3)}
        return common_template([Version.under(x, ranges) for x in (piece([2 - o], 4 * o, 4), last)], ranges)

    assert template(piece([o - 3], 4 * o, 3))
    assert template(piece([o - 3], 4 * o, 3, factor=3.0)) is None
    assert template(piece([o - 3], 4 * o - 2 * i, 3)) is None


def test_the_pieces_that_a_run_time_size_leaves_share_the_body_of_the_whole_tile():
    text = '<ir_version: 9, opset_import: ["" : 20]> g (float[T,24] x) => (float[] y)'
    text += "{ t = Transpose(x) y = MatMul(x, t) }"
    model = build(text, host_with(like="x86-64-v3"), dims={"T": (1, 100)})
    assert len(re.findall(r"sum\S* \+=", source_of(model))) == 1
    for rows in (1, 2, 5, 15, 27, 46):
        x = np.random.default_rng(rows).standard_normal((rows, 24), np.float32)
        assert_close(model.run({"x": x})["y"], x @ x.T)


@pytest.mark.parametrize("cxx", ["g++", "clang++"])
def test_ragged_layers_are_right_and_build_without_warnings(cxx, tmp_path):
    if not shutil.which(cxx):
        pytest.skip(f"{cxx} is not installed")
    net = Net()
    product = net.contract("mk,kn->mn", net.input(37, 20), net.weights(20, 77))
    model = net.check(net.conv(net.input(1, 5, 7, 23), 43), product, target=host_with(like="x86-64-v3"), cxx=cxx)
    assert "TW_TILE" in source_of(model)
    model.save(tmp_path)
    unit = tmp_path / model.project.units[0]
    execute(cxx, "-std=c++17", "-O1", "-Wno-psabi", *WARNINGS, "-c", unit, "-o", tmp_path / "unit.o")
