"""Random functions with control, subscripts and slices from data give Python's results, or an error where it does."""

import copy
import os
import random

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.nest.functions import assert_same

ERRORS = (IndexError, ValueError, UnboundLocalError)
HELPERS = """\
import numpy as np
def bump(x, v):
    x[0] += 1
    for e in x:
        if e > v:
            return e
    return v - 1
def pick(p, q):
    if p > q:
        return q
    return p + 1
"""


class Writer:
    def __init__(self, seed):
        self.choose, self.chance, self.loops = (rng := random.Random(seed)).choice, rng.random, 0

    def index(self, names):
        i = self.choose([*names, *names, "n", "0"])
        return self.choose(
            [i, i, i, f"{i} // 2", "-1", f"{i} - 1", f"({i} + 1) % len(a)", f"w[{i} % 3]", "k % 3", f"w[0] + {i} // 4"]
        )

    def element(self, names):
        return self.choose(
            [f"{self.choose('abc')}[{self.index(names)}]", f"M[{self.index(names)}, {self.index(names)}]"]
        )

    def value(self, names, depth=2):
        if not depth or self.chance() < 0.3:
            return self.choose([self.element(names), self.element(names), "s", "t", "0.5", *names])
        x, y = self.value(names, depth - 1), self.value(names, depth - 1)
        calls = [f"pick({x}, {y})", f"bump(c, {x})", f"a[1:{self.index(names)}].sum()"]
        return self.choose(
            [f"({x} + {y})", f"({x} - 0.5 * {y})", f"max({x}, {y})", f"({x} if {self.test(names)} else {y})", *calls]
        )

    def test(self, names):
        data, place = f"{self.value(names, 0)} > {self.choose(['0.5', 's'])}", f"{self.choose([*names, 'n', 'k'])} < 3"
        return self.choose([data, place, f"{place} and {data}", f"{data} or not {place}"])

    def block(self, names, depth, in_loop):
        return [line for _ in range(self.choose([1, 2, 2, 3])) for line in self.statement(names, depth, in_loop)]

    def statement(self, names, depth, in_loop):
        def under(head, *arguments):
            return [head, *(f"    {line}" for line in self.block(*arguments))]

        kind = self.choose(
            ["store"] * 4 + ["scalar", "arrays", "jump"] + (["for"] * 4 + ["if", "while"] if depth else [])
        )
        if kind == "store":
            return [f"{self.element(names)} {self.choose(['=', '+='])} {self.value(names)}"]
        if kind == "scalar":
            return [self.choose([f"s = {self.value(names)}", f"t += {self.value(names)}", "s, t = t, s", "k += 1"])]
        if kind == "arrays":
            i = self.index(names)
            slices = [
                "a[1:] = b[:-1] + a[:-1]",
                f"M[{i}] -= M[0] * s",
                f"b[{i}:] *= 0.5",
                f"c[:{i}] = a[:{i}]",
                "M[:, 1] = a[::-1]",
            ]
            return [self.choose([*slices, "a, b = b, a", "a, b = b, a", "c = c * 0.5 + a", "b = a.copy()"])]
        if kind == "jump":
            return [
                f"if {self.test(names)}:",
                "    " + self.choose(["return s + t, k", *(["break", "continue"] * 2 if in_loop else [])]),
            ]
        if kind == "if":
            otherwise = under("else:", names, depth - 1, in_loop) if self.chance() < 0.5 else []
            return under(f"if {self.test(names)}:", names, depth - 1, in_loop) + otherwise
        self.loops += 1
        name = f"i{self.loops}"
        if kind == "while":
            head, *body = under(f"while {name} < 3 and ({self.test(names)}):", [*names, name], depth - 1, True)
            return [f"{name} = 0", head, f"    {name} += 1", *body]
        ends = self.choose(
            [
                "len(a)",
                "1, len(a) - 1",
                "n",
                "len(M) - 1, -1, -1",
                "w[1], w[2] + 2",
                f"{self.index(names)}, 5",
                "0, 6, n",
            ]
        )
        return under(f"for {name} in range({ends}):", [*names, name], depth - 1, True)


def written(seed, folder):
    lines = [
        "s, t, k = 0.0, 1.0, 0",
        "c = np.ones(len(a))",
        *Writer(seed).block([], 3, False),
        "return s + t + c.sum(), k",
    ]
    text = HELPERS + "def f(a, b, M, w, n):\n" + "".join(f"    {line}\n" for line in lines)
    (path := folder / f"random_{seed}.py").write_text(text)
    exec(compile(text, str(path), "exec"), names := {})
    return names["f"], text


def compare(compiled, function, seed, size, text):
    rng = np.random.default_rng([seed, size])
    ours = [
        rng.random(size),
        rng.random(size),
        rng.random((size, size)),
        rng.integers(-2, 7, 3),
        int(rng.integers(1, 5)),
    ]
    theirs = copy.deepcopy(ours)
    try:
        expected = function(*theirs)
    except ERRORS:
        with pytest.raises(ERRORS):
            compiled(*ours)
        return
    try:
        assert_same([*map(float, compiled(*ours)), *ours], [*map(float, expected), *theirs])
    except AssertionError as error:
        raise AssertionError(f"{text}\n{error}") from None


@pytest.mark.tools
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("TILEWRIGHT_SEEDS", "0 6").split())))
def test_random_functions(seed, tmp_path):
    function, text = written(seed, tmp_path)
    # Any choice but the default makes the scheduler's order be used, whatever is predicted for it.
    compiled = tw.jit(function, schedule="automatic('pluto', 'parallelism')", threads=1 + seed % 2)
    for size in (8, 13, 6):
        compare(compiled, function, seed, size, text)
