"""Chooses which designs to map when a sweep has a budget, with Optuna's tree-structured Parzen estimator.

The designs come in batches of a fixed size, and their results are told in a fixed order. So the same designs are
chosen with any number of workers, and a sweep that is resumed retraces its steps.
"""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator, Sequence

from tilewright.api.sweep.designs import Design, Designs
from tilewright.api.sweep.settings import as_number

_BATCHES = 20
_LEAST_BATCH = 4
_MOST_VISITS = 3000
"""The designs that are looked at in search of one that is new and fits."""


def search_designs(designs: Designs, budget: int, measure: Callable[[Sequence[Design]], Sequence[float]]) -> None:
    """Calls `measure` on `budget` different designs in all, in search of its least value."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

    orders = [list(range(designs.shape[0]))]
    space: dict[str, BaseDistribution] = {"0": CategoricalDistribution(orders[0])}
    for axis, values in enumerate(designs.settings.values(), 1):
        numbers = [as_number(value) for value in values]
        orders.append(sorted(range(len(values)), key=lambda position: numbers[position] or 0))
        is_ordered = None not in numbers
        space[str(axis)] = (
            IntDistribution(0, len(values) - 1) if is_ordered else CategoricalDistribution(sorted(orders[-1]))
        )

    def design_at(ranks: Design) -> Design:
        return tuple(order[rank] for order, rank in zip(orders, ranks, strict=True))

    size, seen, dice = max(_LEAST_BATCH, budget // _BATCHES), set[Design](), random.Random(0)

    def nearest_new(start: Design) -> Design | None:
        """The optimizer often asks again for what it has had, and knows nothing of the budget for area."""
        while not designs.fits(design_at(start)):
            smaller = min([start, *_neighbours(start, designs.shape)], key=lambda x: designs.area(design_at(x)))
            if smaller == start:
                break
            start = smaller
        ring, visited = [start], {start}
        while ring and len(visited) < _MOST_VISITS + len(seen):
            ring.sort(key=lambda _: dice.random())
            if found := next((x for x in ring if x not in seen and designs.fits(design_at(x))), None):
                return found
            ring = list(dict.fromkeys(x for each in ring for x in _neighbours(each, designs.shape) if x not in visited))
            visited.update(ring)
        if not seen:
            raise designs.too_large(design_at(start))
        return None

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        sampler = optuna.samplers.TPESampler(seed=0, multivariate=True, n_startup_trials=max(size, budget // 8))
    study = optuna.create_study(sampler=sampler)
    while len(seen) < budget:
        batch: list[Design] = []
        for _ in range(min(size, budget - len(seen))):
            trial = study.ask(space)
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            if ranks := nearest_new(tuple(trial.params[name] for name in space)):
                batch.append(ranks)
                seen.add(ranks)
        if not batch:
            return
        for ranks, value in zip(batch, measure(list(map(design_at, batch))), strict=True):
            parameters = dict(zip(space, ranks, strict=True))
            study.add_trial(optuna.trial.create_trial(params=parameters, distributions=space, value=value))


def _neighbours(ranks: Design, shape: Sequence[int]) -> Iterator[Design]:
    for axis, rank in enumerate(ranks):
        yield from ((*ranks[:axis], x, *ranks[axis + 1 :]) for x in (rank - 1, rank + 1) if 0 <= x < shape[axis])
