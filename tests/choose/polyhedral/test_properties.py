"""Random nests under random and automatic schedules, judged by Python and by enumeration.

TILEWRIGHT_NEST_SEEDS=first:stop runs a longer batch.
"""

import contextlib
import itertools
import os
import random
import re

import pytest

from tests.choose.polyhedral import random_nests as nests
from tests.choose.polyhedral.random_nests import TARGET, TINY
from tests.harness import compile_and_run
from tilewright.choose.nest import schedule_nest
from tilewright.choose.polyhedral import automatic, sharing
from tilewright.frontend.nest import import_nest
from tilewright.kernel.directive import ScheduleError
from tilewright.steps.polyhedral import directed
from tilewright.steps.polyhedral.legality import Original
from tilewright.steps.schedule import Schedule, Section
from tilewright.tree.verifier import verify_function


def seeds(count):
    return range(*map(int, os.environ.get("TILEWRIGHT_NEST_SEEDS", f"0:{count}").split(":")))


def grown(rng, function, count, kinds=None):
    """Random schedules that fit the loops, each a step longer than the last, with their unchecked results."""
    schedule = Schedule()
    for _ in range(4 * count):
        try:
            longer = nests.random_step(rng, schedule, function, kinds)
            function = directed.carry_out(function, longer.sections[0].steps[-1], TARGET)
        except ScheduleError:
            continue
        yield (schedule := longer), function
        if len(schedule.sections[0].steps) == count:
            return


def accepted(rng, function, count):
    best = Schedule(), function
    for schedule, _ in grown(rng, function, count):
        try:
            best = schedule, schedule_nest(function, TARGET, 2, schedule, "exact").function
        except ScheduleError:
            continue
    return best


@pytest.mark.parametrize("seed", seeds(24))
def test_accepted_schedules_give_pythons_bits(seed, tmp_path):
    rng = random.Random(seed)
    source, arguments = nests.random_nest(rng, tmp_path / "nest.py")
    function = import_nest(source, arguments)
    for n in (5, 2):
        schedule, scheduled = accepted(rng, function, 3)
        verify_function(scheduled)
        given = {**arguments, "n": n}
        nests.assert_same_bits(nests.interpreted(scheduled, given), nests.python_results(source, given), schedule)


@pytest.mark.parametrize("seed", seeds(5))
def test_the_cpp_gives_pythons_bits(seed, tmp_path):
    rng = random.Random(1_000_000 + seed)
    source, arguments = nests.random_nest(rng, tmp_path / "nest.py", extent=11)
    schedule, _ = accepted(rng, import_nest(source, arguments), 4)
    results = compile_and_run(f"{tmp_path}/nest.py:nest", arguments, schedule=schedule, threads=2)
    nests.assert_same_bits(results, nests.python_results(source, arguments), schedule)


@pytest.mark.parametrize("seed", seeds(40))
def test_a_schedule_is_refused_exactly_when_enumeration_finds_a_broken_dependence(seed, tmp_path):
    rng = random.Random(2_000_000 + seed)
    source, arguments = nests.random_nest(rng, tmp_path / "nest.py", locals_too=False)
    function = import_nest(source, arguments, {"n": 5})
    original = Original(function)
    kinds = [
        "split",
        "tile",
        "reorder",
        "reverse",
        "skew",
        "scale",
        "shift",
        "fuse",
        "fuse",
        "distribute",
        "parallel",
        "vectorize",
        "unroll",
    ]
    for schedule, scheduled in grown(rng, original.marked, 3, kinds):
        broken, violation = nests.broken_pairs(function, original.unmarked(scheduled), 5), original.violation(scheduled)
        assert bool(violation) == bool(broken), schedule
        if violation and violation.sink:
            ends = [(end.label, end.values) for end in (violation.source, violation.sink)]
            assert {(violation.array, *ends), (violation.array, *ends[::-1])} & broken, schedule


@pytest.mark.parametrize(
    ("writer", "seed"),
    [
        *itertools.product((nests.random_source, nests.random_product), seeds(10)),
        *itertools.product((nests.random_filter, nests.random_recurrence), seeds(4)),
        (nests.random_product, 123),  # a wavefront over rows of different bands
        (nests.random_product, 140),  # a product in skewed tiles
    ],
)
@pytest.mark.tools
def test_automatic_schedules_and_their_accepted_edits_give_pythons_bits(seed, writer, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(automatic, "MIN_GAIN", 0)
    monkeypatch.setattr(automatic, "MIN_CYCLES", 0)
    monkeypatch.setattr(sharing, "MIN_PARALLEL_CYCLES", 0)
    rng = random.Random(3_000_000 + seed)
    source, arguments = nests.random_nest(rng, tmp_path / "nest.py", extent=11, writer=writer)
    options = [(), (), (), (), ("feautrier",), ("pluto", "parallelism")][seed % 6]
    function = import_nest(source, arguments)
    target = TARGET if writer is nests.random_recurrence else TINY
    chosen = schedule_nest(function, target, 1 + seed // 6 % 2, Schedule().automatic(*options), "exact")
    assert "refused" not in caplog.text
    text, expected = str(Schedule.of([Section(steps=chosen.steps)])), nests.python_results(source, arguments)
    assert schedule_nest(function, target, 1, text, "exact").function == chosen.function
    trees = {text: chosen.function}
    if seed % 3 == 0:
        with contextlib.suppress(ScheduleError):
            changed = edited(rng, text)
            trees[changed] = schedule_nest(function, target, 2, changed, "exact").function
    for schedule, scheduled in trees.items():
        verify_function(scheduled)
        nests.assert_same_bits(nests.interpreted(scheduled, arguments), expected, schedule)
        assert nests.races(scheduled) is None


def edited(rng, text):
    """The schedule with one change that a person might make."""
    head, marker, body = text.partition("reschedule")
    changes = {
        r"(?<![\w'])\d+": lambda x: str(max(1, int(x[0]) + rng.choice([-2, -1, 1, 3]))),
        r" \+ ": lambda x: " - ",
        r"(\w+), (\w+)(?=[,'])": lambda x: f"{x[2]}, {x[1]}",
        r"(?<=')\w+, ": lambda x: "",
        r"loops\('(\w+)[^']*'": lambda x: f"{x[0]}, {rng.choice([f'threads={x[1]!r}', 'lanes=4', 'peel=True'])}",
        r"(?m)^.*\)\n": lambda x: "",
        r"(?m)^( *loops.*\)\n)( *loops.*\)\n)": lambda x: x[2] + x[1],
    }
    places = [(x, change) for pattern, change in changes.items() for x in re.finditer(pattern, body)]
    if not places:
        return text
    place, change = rng.choice(places)
    return head + marker + body[: place.start()] + change(place) + body[place.end() :]
