"""State between runs, against ONNX Runtime and against feeding the same model by hand."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest

import tilewright as tw
from tests.decoder import CACHES, DEPTH, DIMS, GROUPS, WORDS, advance, decoder, expected_logits, feed
from tests.devices import on
from tests.frontend.onnx.models import floats, onnx_runtime, parse
from tests.harness import assert_close
from tests.layers import host_with

TEXTS = np.random.default_rng(0).integers(0, WORDS, (2, 24)).tolist()


@pytest.fixture(scope="module")
def model():
    return tw.compile(decoder(), state="auto", dims=DIMS, name="net")


def recurrent():
    """Its two outputs that are state each read the other's old value."""
    text = """(float[1, 8] x, float[1, 8] h, float[1, 8] c) => (float[1, 8] y, float[1, 8] h2, float[1, 8] c2) {
        mixed = MatMul(c, w)
        sum = Add(mixed, x)
        h2 = Tanh(sum)
        c2 = Sub(x, h)
        y = Add(h2, h) }"""
    return parse(text, w=floats(8, 8))


@pytest.mark.parametrize("parts", [[12, 12], [1] * 24, [5, 1, 1, 9, 2, 6]])
def test_two_interleaved_sessions_agree_however_the_tokens_are_split(model, parts):
    sessions, found, ends = [model.session(), model.session()], [[], []], np.cumsum(parts)
    for start, end in zip(ends - parts, ends, strict=True):
        for session, text, logits in zip(sessions, TEXTS, found, strict=True):
            logits.append(advance(session, text[start:end]))
    for text, logits in zip(TEXTS, found, strict=True):
        assert_close(np.concatenate(logits), expected_logits(text))


def test_a_long_cache_is_summed_in_blocks():
    source, text = decoder(300), np.random.default_rng(1).integers(0, WORDS, 259).tolist()
    dims = {"tokens": (1, 127), "past": (0, 299), "total": (1, 300)}
    target = host_with(1 << 14, like="x86-64-v3", bytes=16, registers=8)
    model = tw.compile(source, target, state="auto", dims=dims)
    session, ends = model.session(), [0, 1, 127, 128, 129, 255, 256, 257, 259]
    logits = [advance(session, text[start:end]) for start, end in itertools.pairwise(ends)]
    assert "hoist_sum" in model.schedule
    assert_close(np.concatenate(logits), expected_logits(text, source))


def test_a_session_can_be_cut_back_and_reset(model):
    session = model.session()
    advance(session, TEXTS[0][:10])
    session.truncate(4)
    assert_close(advance(session, TEXTS[1][:3]), expected_logits(TEXTS[0][:4] + TEXTS[1][:3])[4:])
    with pytest.raises(tw.TilewrightError, match="is 8, over the limit of 7"):
        session.truncate(8)
    session.reset()
    assert_close(advance(session, TEXTS[1][:5]), expected_logits(TEXTS[1][:5]))


def test_a_full_cache_is_an_error_that_leaves_the_session_as_it_was(model):
    session, text = model.session(), TEXTS[0]
    advance(session, text[:12])
    advance(session, text[12:22])
    with pytest.raises(tw.TilewrightError, match="the state is full"):
        advance(session, [1, 2, 3])
    assert session.length == 22
    assert_close(advance(session, text[22:]), expected_logits(text)[22:])


def test_the_state_holds_each_cache_once_and_the_embedding_is_stored_once():
    model = tw.compile(decoder(), state="auto", dims=DIMS, weights="f16")
    assert 0 <= model.report["state_bytes"] - len(CACHES) * GROUPS * 24 * DEPTH * 4 <= 256
    assert len([x for x in model.report["quantization"]["layers"] if x["name"] in ("table", "head")]) == 1


def test_only_the_last_row_is_given_on_request():
    session = tw.compile(decoder(), state="auto", dims=DIMS, last_row="logits", threads=2).session()
    expected = expected_logits(TEXTS[0][:9])
    assert_close(advance(session, TEXTS[0][:8]), expected[7:8])
    assert_close(advance(session, TEXTS[0][8:9]), expected[8:])


def test_run_and_evaluate_start_a_new_session(model):
    for results in (model.run(feed(TEXTS[0][:3])), model.evaluate(feed(TEXTS[0][:3]))):
        assert list(results) == ["logits"]
        assert_close(results["logits"][0], expected_logits(TEXTS[0][:3]))


@on("host", "cortex-m55")
def test_recurrent_state_equals_feeding_it_by_hand(target):
    session = tw.compile(recurrent(), target, state={"h": "h2", "c": "c2"}).session()
    peer, h, c = onnx_runtime(recurrent()), *np.zeros((2, 1, 8), np.float32)
    for step in range(4):
        x = floats(1, 8, seed=step)
        y, h, c = peer.run(None, {"x": x, "h": h, "c": c})
        assert_close(session.run({"x": x})["y"], y)
    with pytest.raises(tw.TilewrightError, match="cannot be cut back"):
        session.truncate(0)


def test_calibration_carries_the_state_from_sample_to_sample():
    stream, state = [{"x": floats(1, 8, seed=step)} for step in range(12)], {"h": "h2", "c": "c2"}
    exact = tw.compile(recurrent(), state=state).session()
    rounded = tw.compile(recurrent(), state=state, quantize="fx16", calibration=stream).session()
    for sample in stream[:4]:
        assert_close(rounded.run(sample)["y"], exact.run(sample)["y"], 0.02)


def test_each_prompt_of_the_calibration_starts_a_session():
    prompts = [feed(text[:9]) for text in TEXTS]
    model = tw.compile(decoder(), state="auto", dims=DIMS, weights="int8", calibration=prompts)
    logits = model.report["quantization"]["outputs"][0]
    assert logits["name"] == "logits" and 30 < logits["snr_db"] < 50


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"h": "n"}, r"it is f32\[2\], but the output 'n' is i32\[2\]"),
        ({"h": "long"}, "If it grows"),
        ({"g": "n"}, "no input 'g'"),
        ({"h": "m"}, "no output 'm'"),
        ("auto", "no inputs past_key_values"),
    ],
)
def test_a_pair_that_does_not_fit_is_an_error(state, message):
    text = "(float[2] h) => (int32[2] n, float[4] long) { n = Cast<to = 6>(h) long = Concat<axis = 0>(h, h) }"
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile(parse(text), state=state)


def test_the_commands_take_state(cli, tmp_path):
    path, ranges = tmp_path / "net.onnx", [f"--dim={name}={low}..{high}" for name, (low, high) in DIMS.items()]
    path.write_bytes(decoder().SerializeToString())
    np.savez(tmp_path / "in.npz", **feed(TEXTS[0][:5]))
    options = [
        path,
        "--state",
        "auto",
        "--last-row",
        "logits",
        "--schedule=none",
        *ranges,
        "--input",
        tmp_path / "in.npz",
    ]
    status, _, errors = cli("run", *options, "--output", tmp_path / "out.npz")
    assert status == 0, errors
    assert_close(np.load(tmp_path / "out.npz")["logits"][0], expected_logits(TEXTS[0][:5])[-1:])
    status, *printed = cli("validate", *options)
    assert status == 0, printed
    status, *printed = cli("validate", *options[:-2], "--layers")
    assert status == 0, printed


def test_the_commands_take_their_samples_as_one_session(cli, tmp_path):
    (tmp_path / "net.onnx").write_bytes(recurrent().SerializeToString())
    np.save(tmp_path / "x.npy", stream := floats(3, 1, 8))
    options = [tmp_path / "net.onnx", "--state", "h=h2", "--state", "c=c2", "--input", tmp_path / "x.npy"]
    assert cli("run", *options, "--output", tmp_path / "y.npy")[0] == cli("validate", *options)[0] == 0
    session = tw.compile(recurrent(), state={"h": "h2", "c": "c2"}).session()
    assert_close(np.load(tmp_path / "y.npy"), [session.run({"x": x})["y"] for x in stream])


_CALLER = """
#include <cstdio>
#include "net.h"
static net::State state;
static net::Workspace workspace;
static float logits[12 * 96];
static int run(int count) {
  int64_t ids[12] = {}, mask[40], places[12];
  net::Sizes sizes{};
  sizes.tokens = count;
  sizes.total = net_length(&state) + count;
  for (int i = 0; i < 40; ++i) mask[i] = 1;
  for (int i = 0; i < count; ++i) ids[i] = places[i] = net_length(&state) + i;
  return net::run(ids, mask, places, sizes, logits, &state, &workspace);
}
int main() {
  if (run(12) || run(11) || run(2) != TW_STATE_FULL || net_length(&state) != 23) return 1;
  if (net_truncate(&state, 7) || run(1)) return 2;
  for (int i = 0; i < 96; ++i) std::printf("%.9g\\n", logits[i]);
  net_reset(&state);
  return int(net_length(&state));
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_cpp_program_owns_its_sessions(model, tmp_path):
    model.save(tmp_path)
    (tmp_path / "main.cpp").write_text(_CALLER)
    sources = sorted(path.name for path in tmp_path.glob("*.cpp"))
    flags = ["-std=c++17", "-march=native", "-fsanitize=address", "-I.", "-Iinclude"]
    subprocess.run(["g++", *flags, *sources, "-o", "caller"], cwd=tmp_path, check=True)
    printed = subprocess.run(["./caller"], cwd=tmp_path, check=True, capture_output=True).stdout
    assert_close(np.array(printed.split(), np.float32), expected_logits(list(range(8)))[-1])
