"""A build keeps its schedule, which replays to the same bytes and can be edited."""

import re
from pathlib import Path

import pytest

import tilewright as tw
from tests import edits
from tests.harness import build, source_of
from tests.layers import Net, host_with, schedules
from tests.scratchpads import with_scratchpad
from tilewright.choose.cpu import register_tile
from tilewright.steps.binding import Parallel
from tilewright.steps.schedule import directives

DIGITS = Path(__file__).parents[2] / "examples" / "digits" / "digits.onnx"
AVX2 = host_with(like="x86-64-v3")


def assert_replays(source, target, **options):
    first = build(source, target, **options)
    again = build(source, target, **{**options, "schedule": tw.Schedule(first.schedule)})
    assert again.project.files == first.project.files and again.schedule == first.schedule
    return first


@pytest.mark.parametrize("target", ["host", "hexagon-v66", "cortex-m55"])
@pytest.mark.parametrize("name", ["resnet8_int8", "kws_dscnn"])
@pytest.mark.tools
def test_real_models_replay_to_the_same_bytes(data, name, target):
    assert_replays(data / "models" / f"{name}.onnx", target)


def test_branches_and_loops_replay(data):
    assert_replays(
        data / "models" / "silero_vad.onnx",
        "host",
        consts={"sr": 16000},
        shapes={"input": (1, 576), "state": (2, 1, 128)},
    )


@pytest.mark.parametrize(
    ("target", "options", "word"),
    [
        (AVX2, {"threads": 2}, "parallel("),
        (AVX2, {"max_ram": 60_000}, "slide("),
        (with_scratchpad(1 << 20), {}, "keep("),
        (with_scratchpad(2000), {}, "hoist_sum("),
        (with_scratchpad(1 << 20), {"max_ram": 150_000}, "scratchpad_bytes"),
        (with_scratchpad(1 << 20), {"schedule": tw.Slicing(h_split=1)}, "blocked=True"),
        (with_scratchpad(1 << 20), {"schedule": tw.Slicing(h_split=1, fuse=True)}, "compute_at('features"),
    ],
)
def test_each_choice_of_the_planner_is_in_the_schedule(target, options, word):
    net = Net()
    wide = net.conv(net.conv(net.input(1, 8, 24, 24), 64), 64, pad=0, stride=1 + ("threads" not in options))
    assert word in assert_replays(net.graph(net.inputs, [net.conv(wide, 4, kernel=1)]), target, **options).schedule


def twins():
    net = Net()
    return net, net.matmul(net.matmul(net.input(24, 32), net.weights(32, 32)), net.weights(32, 32))


def schedule_of_twins():
    net, y = twins()
    return build(net.graph(net.inputs, [y]), AVX2).schedule


def test_an_edit_changes_only_its_own_layer():
    net, y = twins()
    text = re.sub(r"split\('m', \d+", "split('m', 3", schedule_of_twins(), count=1)
    model = net.check(y, target=AVX2, schedule=tw.Schedule(text))
    assert ["3 m x" in schedule for schedule in schedules(model)] == [True, False]
    assert len({layer["function"] for layer in model.report["layers"]}) == 2


def test_steps_can_be_added_to_the_automatic_ones():
    net, y = twins()
    model = net.check(y, target=AVX2, schedule=tw.Schedule().layer("contract_2").unroll("k", 4))
    assert model.schedule == schedule_of_twins() + "  unroll('k', 4)\n"
    assert "k_inner" in source_of(model)


def test_isl_settles_an_edit_that_the_quick_test_doubts():
    net, y = twins()
    net.check(y, target=AVX2, schedule=tw.Schedule("layer contract:\n  skew('n', 'm')\n  reorder('n', 'm')"))


def test_layers_are_joined_as_the_schedule_says():
    net, y = twins()
    model = net.check(y, target=AVX2, schedule=tw.Schedule("layer contract + contract_2:\n  automatic()"))
    assert len(model.report["layers"]) == 1 and "of='partial'" in model.schedule


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "layer contract:\n\n  parallel('k')",
            r"line 3, parallel\('k'\) in the layer contract: .* dependence on sum\n.*k=0.*k=1.* at the same time",
        ),
        ("version 1\nlayer conv:", "line 2: the model has no layer conv"),
        (
            "# a comment\nlayer contract (product: 9x9 -> 9x9):",
            r"line 2: the layer contract is \(product mk,kn->mn: 24x32",
        ),
        ("layer contract\nlayer contract", "line 2: the layer contract is scheduled twice"),
        ("layer contract_2 + contract:\n", "line 1: .* cannot be joined"),
        ("version 2\n", "line 1: .* format version 2"),
        ("layer contract:\n  split('m' 4)", "line 2: cannot read"),
        ("layer contract:\n  split('m', 0)", "line 2: factor is 0"),
        ("layer contract:\n  relayout('input', 'd1, d0')", "line 2, .* shared with the caller"),
        ("layer contract:\n  relayout('weight', 'd1 // 2, d0')", "line 2, .* place of its own"),
        ("layer contract:\n  tensorize('dot_i8_u8', ('k',))", "line 2, .* no instruction 'dot_i8_u8'"),
        ("layer contract:\n  unroll('k')\n  winograd((2, 2))", "line 3, .* only loops"),
        ("layer contract:\n  keep('output', 'VTCM')", "line 2, .* no scratchpad 'VTCM'"),
        ("layer contract:\n  tensorize('dot_i8_u8', ('n', 'n', 'k'))", "line 2: something is named twice"),
        ("unroll('k')\n", "line 1: .* which layer"),
    ],
)
def test_a_wrong_schedule_is_refused_at_its_line(text, message):
    net, y = twins()
    with pytest.raises(tw.TilewrightError, match=message):
        build(net.graph(net.inputs, [y]), AVX2, schedule=tw.Schedule(text))


def test_the_command_line_replays_a_file_that_was_edited_in_place_on_windows(cli, tmp_path):
    kept, options = tmp_path / "digits.schedule", ("compile", DIGITS, "-o", tmp_path, "--target", "x86-64-v3")
    assert cli(*options)[0] == 0
    source, text = (tmp_path / "digits.cpp").read_text(), kept.read_text()
    kept.write_bytes(text.replace("\n", "\r\n").replace("\r\n  ", "\r\n\t").encode("utf-8-sig"))
    assert cli(*options, "--schedule", kept)[0] == 0
    assert (tmp_path / "digits.cpp").read_text() == source
    kept.write_text(f"{text}  reverse('nothing')\n")
    status, _, errors = cli(*options, "--schedule", kept)
    assert status == 2 and f"digits.schedule:{len(text.splitlines()) + 1}" in errors.replace("\n", "")


def test_a_refused_candidate_gives_way_to_the_next(monkeypatch):
    tried, steps = [], register_tile.tiling_steps

    def illegal_at_first(roles, tiling, *arguments):
        tried.append(tiling)
        return [Parallel("k")] if tiling == tried[0] else steps(roles, tiling, *arguments)

    monkeypatch.setattr(register_tile, "tiling_steps", illegal_at_first)
    net, y = twins()
    model = net.check(y, target=AVX2)
    assert len(set(tried)) == 2 and all("in registers" in schedule for schedule in schedules(model))


@pytest.mark.tools
def test_random_edits_are_refused_or_keep_the_result():
    assert {edits.outcome(seed) for seed in (*range(18), 407)} == {"refused", "obeyed"}


def test_the_manual_shows_every_step():
    manual = "".join(page.read_text() for page in DIGITS.parents[2].joinpath("docs").glob("*.md"))
    assert [word for word in directives() if not re.search(rf"\b{word}\(", manual)] == []


@pytest.mark.parametrize(
    ("steps", "limit"),
    [
        (["simplify()"] * 501, "500 steps"),
        ([f"unroll({x!r})" for x in "mnk"], "100,000 statements"),
        ([f"partition({x!r}, {tuple(range(1, 30))})" for x in "mnk"], "20,000 loops"),
    ],
)
def test_a_schedule_past_a_limit_is_refused(steps, limit):
    net = Net()
    y = net.matmul(net.input(64, 64), net.weights(64, 64))
    with pytest.raises(tw.TilewrightError, match=f"limit of {limit}"):
        build(net.graph(net.inputs, [y]), AVX2, schedule=tw.Schedule("\n".join(steps)))
