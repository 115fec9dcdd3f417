import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from tilewright.choose.mapper.batch import evaluate
from tilewright.choose.mapper.bounds import lower_bound
from tilewright.choose.mapper.build import build
from tilewright.choose.mapper.search import Goal, search
from tilewright.choose.mapper.space import SearchSpace
from tilewright.choose.mapper.templates import Arrangement, arrangements, template
from tilewright.choose.mapper.variation import Breeder, size_of
from tilewright.core.diagnostics import TilewrightError
from tilewright.cost.simulate import simulate
from tilewright.cost.traffic import Rules
from tilewright.frontend.mapping.einsum import Line, read_einsum
from tilewright.hardware.load import load_target
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Arithmetic, Memory, Target
from tilewright.kernel.mapping import Constraint, LoopSpec, OpSpec, ScopeSpec, TileSpec, walk
from tilewright.plan.mapping import find_mapping

PRODUCT = "C[m, n] += A[m, k] * B[k, n]"
CONVOLUTION = "O[k, p] += I[c, p + r] * W[k, c, r]"


def workload(*lines, **dimensions):
    return read_einsum("test", [Line(text, "test:1") for text in lines], dimensions)


def small_machine(words, fanout=(2, 1), keeps=("inputs", "weights", "outputs")):
    main = Memory("DRAM", "main", bandwidth=2, latency=3, fanout=fanout, word_bits=8, read_energy=100, access_bytes=2)
    buffer = Memory("buffer", "scratchpad", words, 3, 2, keeps=keeps, word_bits=8, read_energy=2)
    return Machine.of(Target("small", (main, buffer), arithmetic=Arithmetic(energy=1)))


DEEP = Machine.of(
    Target(
        "deep",
        (
            Memory("DRAM", "main", bandwidth=8, latency=20, fanout=(2, 1), read_energy=100),
            Memory("L1", "scratchpad", 4096, 16, 8, 2, fanout=(4, 4), double_buffered=True, read_energy=5),
            Memory("L0", "registers", 256, 8, 8, overlapped=False, read_energy=1),
        ),
        arithmetic=Arithmetic(function_cycles=(("exp", 4),), energy=1),
    )
)


@pytest.mark.parametrize("counting", ["exact", "timeloop"])
@pytest.mark.parametrize(
    "lines", [[PRODUCT], [CONVOLUTION], [PRODUCT, "X[m, n] = exp(C[m, n])", "E[m, c] += X[m, n] * D[n, c]"]]
)
def test_a_batch_agrees_with_the_simulator_where_tiles_divide(lines, counting):
    work, rules, checked = workload(*lines, m=16, n=8, k=8, c=4, p=16, r=4), Rules(counting), 0
    for arrangement in arrangements(work, "sequence", DEEP, ()):
        space = SearchSpace(work, template(work, arrangement, DEEP, ()), DEEP, (), open_ended=True)
        genes = Breeder(space, 1).random(200)
        costs = evaluate(space, genes, rules)
        for column in np.flatnonzero(costs.even)[:12]:
            result = simulate(
                build(work, space.mapping(genes[:, column], costs.steps[:, column]), DEEP).function, DEEP, rules
            )
            assert costs.cycles[column] == result.cycles
            assert costs.energy[column] == pytest.approx(result.energy)
            assert any(np.broadcast_to(x, 200)[column] > 1 for x in costs.faults.values()) == bool(result.problems)
            checked += 1
    assert checked >= 12


@pytest.mark.parametrize(
    ("timing", "second"),
    [("pipeline", "X[m, n] = exp(C[m, n])"), ("parallel", CONVOLUTION), ("sequence", "X[m] max= C[m, n]")],
)
def test_a_batch_agrees_on_concurrent_scopes_and_on_tensors_that_stay_on_chip(timing, second):
    main, *others = DEEP.target.memories
    machine = Machine.of(replace(DEEP.target, memories=(replace(main, fanout=(1, 1)), *others)))
    work = workload(PRODUCT, second, m=16, n=8, k=8, c=4, p=16, r=4).holding({"A": "L1"})
    given = template(work, next(arrangements(work, timing, machine, ())), machine, ())
    space = SearchSpace(work, given, machine, (), open_ended=True)
    genes = Breeder(space, 1).random(500)
    costs = evaluate(space, genes, Rules())
    is_legal = np.all([np.broadcast_to(ratio, 500) <= 1 for ratio in costs.faults.values()], 0)
    columns = np.flatnonzero(costs.even & is_legal)[:5]
    assert len(columns) == 5
    for column in columns:
        mapping = space.mapping(genes[:, column], costs.steps[:, column])
        result = simulate(build(work, mapping, machine).function, machine)
        assert (result.cycles, result.problems) == (costs.cycles[column], ())
        # A pipeline that runs only once needs one copy of what it passes on, and the batch counts two.
        spare = costs.held[1][column] - result.levels[1].occupied_bytes
        assert spare == 0 or (timing == "pipeline" and spare == 512)


def every_mapping(work):
    """All mappings onto the small machine whose tiles divide, listed without the search's own machinery."""
    (statement,) = work.statements
    options = [
        [
            (name, outer, spread, n // outer // spread)
            for spread in (1, 2)
            for outer in range(1, n + 1)
            if n % (outer * spread) == 0
        ]
        for name, n in statement.axes
    ]
    for choice in itertools.product(*options):
        inner = TileSpec("buffer", tuple(LoopSpec(name, last) for name, _, _, last in choice), OpSpec(statement.name))
        array = TileSpec(
            "DRAM", tuple(LoopSpec(name, spread, binding="x") for name, _, spread, _ in choice), inner, True
        )
        if math.prod(spread for _, _, spread, _ in choice) <= 2:
            for order in itertools.permutations(LoopSpec(name, outer) for name, outer, _, _ in choice if outer > 1):
                yield TileSpec("DRAM", order, array)


@pytest.mark.parametrize(
    ("line", "sizes"),
    [(PRODUCT, {"m": 4, "n": 4, "k": 2}), ("O[k, p] += I[p + r] * W[k, r]", {"k": 2, "p": 4, "r": 2})],
)
def test_the_search_equals_brute_force(line, sizes):
    work, machine = workload(line, **sizes), small_machine(8)
    results = [simulate(build(work, mapping, machine).function, machine) for mapping in every_mapping(work)]
    legal, bound = [result for result in results if not result.problems], lower_bound(work, machine)
    assert 20 < len(legal) < len(results)
    for objective in ("latency", "energy", "edp"):
        goal = Goal(objective)
        found = find_mapping(work, machine, goal).simulation
        assert goal.value(found.cycles, found.energy) == min(goal.value(x.cycles, x.energy) for x in legal)
        assert found.cycles >= bound.cycles and found.energy >= bound.energy


@pytest.mark.parametrize("objective", ["latency", "energy", "edp"])
@pytest.mark.parametrize("line", [PRODUCT, "O[n, m] += I[m + k] * W[n, k]"])
def test_evolution_finds_what_enumeration_does(line, objective):
    work, machine = workload(line, m=8, n=6, k=5), small_machine(16, (3, 1), keeps=None)
    space = SearchSpace(work, template(work, Arrangement(), machine, ()), machine, (), open_ended=True)
    evolved, listed = (search(space, Goal(objective), limit) for limit in (0, size_of(space)))
    assert evolved.candidates < listed.candidates / 10
    assert evolved.estimate == listed.estimate


def test_the_search_is_deterministic_and_keeps_an_array_busy():
    work, machine = workload(PRODUCT, m=1024, n=1024, k=1024), Machine.of(load_target("eyeriss"))
    first, second = (find_mapping(work, machine, Goal()) for _ in range(2))
    assert first.mapping == second.mapping
    assert first.simulation.utilization > 0.9


def test_tiles_that_do_not_divide_fill_the_array():
    work, machine = workload(PRODUCT, m=251, n=257, k=263), Machine.of(load_target("eyeriss"))
    assert find_mapping(work, machine, Goal()).simulation.utilization > 0.8


def test_constraints_are_kept():
    constraints = [
        Constraint("l1", temporal={"k": (2, 2)}, innermost=("m", "k"), axes={"x": ("m",), "y": ("n",)}, bypass=("B",)),
        Constraint("L0", temporal={"m": (1, 1), "n": (1, 2)}, keep=("A", "B", "C")),
    ]
    mapping = find_mapping(workload(PRODUCT, m=32, n=32, k=32), DEEP, Goal(), None, constraints).mapping
    tiles = {(x.level, x.spatial): x for x in walk(mapping) if isinstance(x, TileSpec)}
    assert tiles["L1", False].splits[-1] == LoopSpec("k", 2)
    assert "B" in tiles["L1", False].bypass
    assert {(x.binding, x.dimension) for x in tiles["L1", True].splits} == {("x", "m"), ("y", "n")}
    assert not tiles["L0", False].bypass
    assert "m" not in [split.dimension for split in tiles["L0", False].splits]


def test_an_unknown_has_one_value_everywhere():
    inner = TileSpec("buffer", (LoopSpec("m", "T"), LoopSpec("n", "T"), LoopSpec("k", "?")), OpSpec("C"))
    given = TileSpec("DRAM", tuple(LoopSpec(name, "?") for name in "mnk"), inner)
    mapping = find_mapping(workload(PRODUCT, m=12, n=24, k=4), small_machine(30), Goal(), given).mapping
    factors = {split.dimension: split.factor for split in mapping.body.splits}
    assert factors["m"] == factors["n"] > 1


def test_the_reason_when_nothing_fits():
    with pytest.raises(TilewrightError, match=r"(?s)no legal mapping.*buffer is exceeded by 1 words: its tiles need 3"):
        find_mapping(workload(PRODUCT, m=8, n=8, k=8), small_machine(2), Goal())
    with pytest.raises(TilewrightError, match=r"buffer is exceeded by 1 words: its tiles need 17"):
        find_mapping(
            workload(PRODUCT, m=8, n=8, k=8), small_machine(16), Goal(), None, [Constraint("buffer", {"k": (0, 0)})]
        )


def test_a_chain_with_halos_is_fused_when_main_memory_is_slow():
    lines = "T[c, q] += I[k, q + r] * V[c, k, r]", "O[k, p] += T[c, p + r] * W[k, c, r]"
    work, machine = workload(*lines, c=16, k=2, p=500, q=502, r=3), DEEP
    fused, apart = (find_mapping(work, machine, Goal("energy", effort=0.3), fuse=fuse) for fuse in (True, False))
    assert isinstance(apart.mapping, ScopeSpec) and isinstance(fused.mapping, TileSpec)
    assert fused.simulation.levels[0].tensors["T"].totals == {"reads": 0, "fills": 0, "updates": 0}
    assert fused.simulation.computes > apart.simulation.computes
    assert fused.simulation.energy < apart.simulation.energy
