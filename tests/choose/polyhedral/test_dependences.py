"""Direct dependences against a replay of the accesses, and the coverage half of the legality check."""

import dataclasses
import random
import re

import islpy as isl
import numpy as np
import pytest

from tests.choose.polyhedral import random_nests as nests
from tilewright.frontend.nest import import_nest
from tilewright.steps.polyhedral.dependences import direct_dependences
from tilewright.steps.polyhedral.legality import Original
from tilewright.steps.polyhedral.model import statements_of
from tilewright.tree.nodes import Scope, Tile


def replayed(function):
    found, writer, readers = set(), {}, {}
    for key, _, elements in nests.executions(function, 0):
        for element, is_write in elements:
            if element in writer:
                found.add(("output" if is_write else "flow", element[0], writer[element], key))
            if is_write:
                found |= {("anti", element[0], reader, key) for reader in readers.pop(element, ()) if reader != key}
                writer[element] = key
            else:
                readers.setdefault(element, []).append(key)
    return found


def listed(function):
    found = set()
    for d in direct_dependences(statements_of(function)):
        points, depth = [], len(d.source.loops)
        d.pairs.wrap().flatten().foreach_point(points.append)
        for point in points:
            x = [point.get_coordinate_val(isl.dim_type.set, n).to_python() for n in range(depth + len(d.sink.loops))]
            found.add((d.kind, d.array, (d.source.node.label, tuple(x[:depth])), (d.sink.node.label, tuple(x[depth:]))))
    return found


@pytest.mark.parametrize("seed", range(25))
def test_direct_dependences_are_exact(seed, tmp_path):
    source, arguments = nests.random_nest(random.Random(seed), tmp_path / "nest.py", locals_too=False)
    function = import_nest(source, arguments, {"n": 4})
    if all(statement.space.exact for statement in statements_of(function)):
        assert listed(function) == replayed(function)
    else:
        assert listed(function) >= replayed(function)


def scale(a):
    for i in range(8):
        twice = 2 * a[i]
        a[i] = twice


def test_every_iteration_must_run_once():
    original = Original(import_nest(scale, {"a": np.zeros(9)}))
    function = original.marked
    (loop,) = function.body.loops

    def over(*ranges):
        loops = (dataclasses.replace(loop, start=loop.start + a, stop=loop.start + b) for a, b in ranges)
        return dataclasses.replace(function, body=Scope(tuple(Tile((x,), function.body.body) for x in loops)))

    assert original.violation(over((4, 8), (0, 4))) is None
    for ranges, message in [
        (((0, 5), (4, 8)), r"S0\(i=4\) runs more than once"),
        (((0, 3), (4, 8)), r"S0\(i=3\) runs in the original, but not"),
        (((0, 9),), r"S0\(i=8\) runs although the original does not"),
    ]:
        assert re.search(message, original.violation(over(*ranges)).what)


def test_a_private_scalar_must_keep_its_value():
    original = Original(import_nest(scale, {"a": np.zeros(9)}))
    function = original.marked
    tile = function.body
    shared = Scope(tuple(Tile(tile.loops, statement) for statement in tile.body.children), tile.body.buffers)
    violation = original.violation(dataclasses.replace(function, body=shared))
    assert re.search(r"S0\(i=0\) writes twice.*gone by then", violation.what)
