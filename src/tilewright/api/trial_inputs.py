"""Makes up seeded inputs that a compiled model accepts, for checks and timings that are given none."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.api.integer_ranges import Bounds, draw_integers, integer_ranges
from tilewright.api.model import CompiledModel
from tilewright.api.sizes import named_sizes
from tilewright.codegen.interface import Port
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, Shape
from tilewright.core.sizes import at_sizes

Sample = dict[str, Any]
_Draw = Callable[[np.random.Generator, Shape], Array]

_FLOATS: tuple[_Draw, ...] = (
    lambda generator, shape: generator.standard_normal(shape),
    lambda generator, shape: generator.uniform(0.05, 0.95, shape),
    lambda generator, shape: generator.uniform(1.05, 3, shape),
    lambda generator, shape: generator.uniform(-0.95, -0.05, shape),
    lambda generator, shape: generator.uniform(1e-4, 1e-2, shape),
    lambda generator, shape: generator.uniform(10, 100, shape),
    lambda generator, shape: _dominant(generator.uniform(0.05, 0.95, shape)),
)
"""The ways to draw a float input, in the order in which they are tried."""
_NARROWER: tuple[Bounds, ...] = ((-(2**63), 2**64), (-(2**31), 2**31), (-(2**15), 2**15), (1, 100), (1, 9), (0, 1))
"""Likewise for an integer input. Each is cut to the range that the model allows."""
_MOST_ONE_BY_ONE = 8
"""The most inputs for which a way of drawing is searched one input at a time."""


def trial_inputs(
    model: CompiledModel,
    count: int,
    run: Callable[[Sample], Mapping[str, Any]] | None = None,
    sizes: Sequence[Mapping[str, int]] = (),
) -> list[Sample]:
    """Floats are normal, and integers span the range that the model allows.

    Where `run` refuses those or gives NaN or infinity, as for a logarithm, narrower ranges are tried, and the inputs
    that give the most numbers are taken. Without `run`, only a nest is tried, by running it.

    `sizes` has the run-time sizes of each sample. Without it, they are the typical ones.
    """
    ports, sizes = model.interface.inputs, sizes or [named_sizes(model.interface, {}, "")] * count
    ranges = {key: integer_ranges(model, dict(key)) for key in dict.fromkeys(tuple(at.items()) for at in sizes)}
    run = run or (model.run if model.nest else None)

    def drawn(ways: Sequence[int]) -> list[Sample]:
        generator = np.random.default_rng(0)
        samples = [
            {
                x.name: _drawn(replace(x, shape=at_sizes(x.shape, at)), way, ranges[tuple(at.items())], generator)
                for x, way in zip(ports, ways, strict=True)
            }
            for at in sizes
        ]
        return list(map(model.nest.typed, samples)) if model.nest else samples

    best, ways = -1.0, [0] * len(ports)
    for candidate in _candidates(ports, ways) if run else ():
        assert run
        if (share := _share_of_numbers(run, drawn(candidate))) > best:
            best, ways[:] = share, candidate
        if best == 1:
            break
    return drawn(ways)


def _candidates(ports: Sequence[Port], best: list[int]) -> Iterator[list[int]]:
    """The ways to draw each input. `best` is the best so far, which the caller keeps up to date."""
    floats = [port.dtype.is_float for port in ports]
    yield list(best)
    for is_float in dict.fromkeys(floats):
        start = list(best)
        for way in range(1, len(_FLOATS if is_float else _NARROWER)):
            yield [way if kind == is_float else old for kind, old in zip(floats, start, strict=True)]
    if len(set(floats)) > 1:
        yield from ([1 if is_float else way for is_float in floats] for way in range(1, len(_NARROWER)))
    for place, is_float in enumerate(floats) if 1 < len(ports) <= _MOST_ONE_BY_ONE else ():
        yield from ([*best[:place], way, *best[place + 1 :]] for way in range(len(_FLOATS if is_float else _NARROWER)))


def _share_of_numbers(run: Callable[[Sample], Mapping[str, Any]], samples: Sequence[Sample]) -> float:
    """The mean over the outputs of the share of their values that are finite. It is -1 if a sample is refused."""
    try:
        outputs = [np.asarray(x) for sample in samples for x in run(sample).values()]
    except TilewrightError:
        return -1
    return float(np.mean([np.isfinite(x).mean() if x.dtype.kind == "f" and x.size else 1 for x in outputs] or 1))


def _dominant(values: Array) -> Array:
    """Gives square matrices a heavy diagonal, so that they can be factored."""
    is_square = values.ndim >= 2 and values.shape[-1] == values.shape[-2]
    return values + values.shape[-1] * np.eye(values.shape[-1]) if is_square else values


def _drawn(port: Port, way: int, ranges: Mapping[str, Bounds], generator: np.random.Generator) -> Array:
    if port.dtype.is_float:
        return np.asarray(_FLOATS[way](generator, port.shape), port.dtype.numpy)
    low, high = ranges[port.name]
    return draw_integers(generator, port.dtype, port.shape, *(min(max(end, low), high) for end in _NARROWER[way]))
