"""Checks the claims that conversion to integers rests on."""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np

from tilewright.core.functions import FUNCTIONS
from tilewright.graph.evaluator import evaluate
from tilewright.graph.ops import reductions, windows
from tilewright.quantize.scaled import Term


@contextlib.contextmanager
def recorded_terms():
    """Collects every claim about the bounds of a tensor."""
    terms, initialize = [], Term.__init__

    def record(self, *args, **keywords):
        initialize(self, *args, **keywords)
        terms.append(self)

    with mock.patch.object(Term, "__init__", record):
        yield terms


def _must_fit(name, exact, result):
    result = np.asarray(result)
    if result.dtype.kind == "i":
        # float64 is exact on 32 bits, and rounds 64 by far less than wrapping around changes them.
        assert np.all(np.abs(exact() - result) < (2 if result.itemsize < 8 else 2**32)), (
            f"{name} overflows {result.dtype}"
        )
    return result


def _without_overflow(name, exact):
    row = FUNCTIONS[name]

    def evaluate(*args):
        return _must_fit(
            name,
            lambda: exact(*(np.asarray(x, np.float64) for x in args)),
            np.asarray(row.evaluate(*args)).astype(args[0].dtype),
        )

    return replace(row, evaluate=evaluate)


def evaluate_soundly(graph, inputs, terms):
    """Evaluates `graph`, and fails if an integer overflows or leaves the bounds that `terms` claim."""
    claims = {}
    for term in terms:
        claims.setdefault(term.value, []).append(term)

    def observe(value, array):
        for term in claims.get(value, ()):
            assert term.low <= array.min() and array.max() <= term.high, f"{value.name} leaves its bounds"

    def sum_of_products(equation, left, right, dtype, unchecked=reductions.sum_of_products):
        result = unchecked(equation, left, right, dtype)
        if dtype.is_integer:
            exact = np.einsum(equation, left.astype(np.float64), right.astype(np.float64))
            assert np.abs(exact).max(initial=0) <= dtype.highest, f"a sum of products overflows {dtype}"
        return result

    exact = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "shift_left": lambda x, n: x * 2**n}
    exact["requantize"] = lambda x, lift, multiplier, offset, shift: (
        (x * 2 ** (lift - 32) * multiplier + offset) / 2**shift
    )
    with (
        mock.patch.dict(FUNCTIONS, {name: _without_overflow(name, function) for name, function in exact.items()}),
        mock.patch.object(reductions, "sum_of_products", sum_of_products),
        mock.patch.object(windows, "sum_of_products", sum_of_products),
    ):
        return evaluate(graph, inputs, observe)
