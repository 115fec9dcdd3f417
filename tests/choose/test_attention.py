"""Attention in one pass over blocks of keys gives what a whole softmax gives, and reads no block that is hidden."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.onnx.models import parse
from tests.harness import assert_close, build
from tests.layers import host_with
from tilewright.tree.interpreter import run_program

AVX2 = host_with(like="x86-64-v3")
LOWEST = np.finfo(np.float32).min
SOURCE = parse("""(float[2, queries, 4] q, float[2, 4, keys] k, float[2, keys, 8] v, float[queries, keys] mask)
    => (float[] y) {
    products = MatMul(q, k)  scores = Add(products, mask)  shares = Softmax(scores)  y = MatMul(shares, v)
}""")


def feed_for(mask):
    random, (queries, keys) = np.random.default_rng(0), mask.shape
    shapes = {"q": (2, queries, 4), "k": (2, 4, keys), "v": (2, keys, 8)}
    return {**{x: random.standard_normal(shape, np.float32) for x, shape in shapes.items()}, "mask": mask.astype("f")}


def expected(feed):
    with np.errstate(all="ignore"):
        scores = (feed["q"] @ feed["k"] + feed["mask"]).astype(np.float64)
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return (powers / powers.sum(-1, keepdims=True) @ feed["v"]).astype(np.float32)


def masks(queries, keys):
    causal, column = np.tri(queries, keys, keys // 3, bool), np.arange(keys)
    blind = causal & (np.arange(queries) != queries // 2)[:, None]
    yield from (np.where(causal, 0, hidden) for hidden in (-np.inf, LOWEST, -1e4))
    yield from (np.where(seen, 0, hidden) for seen in (causal[:, ::-1], blind) for hidden in (-np.inf, LOWEST))
    # Each block outweighs all before it.
    yield np.broadcast_to(column * 3.0, (queries, keys))
    yield from (np.where(causal | (column < keys - 1), np.where(causal, 0, -np.inf), x) for x in (np.nan, np.inf))


@pytest.fixture(scope="module")
def ranged():
    return tw.compile(SOURCE, dims={"queries": (1, 40), "keys": (1, 200)})


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (5, 47), (16, 96), (17, 97), (40, 200)])
def test_every_mask_gives_the_result_of_a_whole_softmax(ranged, queries, keys):
    assert "stream_softmax(" in ranged.schedule
    for feed in map(feed_for, masks(queries, keys)):
        np.testing.assert_allclose(ranged.run(feed)["y"], expected(feed), rtol=0, atol=2e-4)


@pytest.mark.parametrize(("hidden", "is_read"), [(-np.inf, False), (LOWEST, False), (-1e4, True)])
def test_the_values_of_a_hidden_block_are_not_read(ranged, hidden, is_read):
    feed = feed_for(np.where(np.tri(40, 200), 0, hidden))
    feed["v"][:, 100:] = np.nan
    assert np.isnan(ranged.run(feed)["y"]).any() == is_read


def test_one_pass_needs_memory_for_one_block_and_replays():
    dims = {"queries": 9, "keys": 101}
    model, feed = build(SOURCE, AVX2, dims=dims), feed_for(next(masks(9, 101)))
    assert_close(*run_program(model.compilation.program, list(feed.values())), expected(feed))
    assert build(SOURCE, AVX2, dims=dims, schedule=model.schedule).project.files == model.project.files
    few, many = (build(SOURCE, AVX2, dims={"queries": 32, "keys": n}).report["ram_bytes"] for n in (480, 4800))
    assert few == many


@pytest.mark.parametrize(
    ("steps", "float_mode", "message"),
    [
        ("stream_softmax('powers', 8, 'keys')", "fused", "changes the order of a sum"),
        ("stream_softmax('scores', 8, 'keys')", "fast", "does not hold the powers of a softmax"),
        ("parallel('m', of='scores')\nstream_softmax('powers', 8, 'keys')", "fast", "in plain loops"),
        ("stream_softmax('powers', 8, 'm')", "fast", "already in use"),
        ("preload('peak', 'copy', of='scores')", "fast", "ends by reading peak once"),
        ("peel_last('m', of='scores')", "fast", "not the outer loop of a split"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(steps, float_mode, message):
    with pytest.raises(tw.TilewrightError, match=message):
        build(SOURCE, AVX2, dims={"queries": 9, "keys": 20}, schedule=tw.Schedule(steps), float_mode=float_mode)


def test_a_softmax_whose_powers_are_stored_is_refused():
    source = parse("(float[3, 20] x) => (float[] y) { y = Softmax(x) }")
    with pytest.raises(tw.TilewrightError, match="that only sums read"):
        build(source, AVX2, schedule=tw.Schedule("stream_softmax('powers', 8, 'keys')"))


def test_only_the_last_vector_of_a_ragged_row_has_a_mask():
    source = parse("(float[3, n] x) => (float[] y) { y = Softmax(x) }")
    text = build(source, AVX2, dims={"n": (1, 300)}).project.source.text
    calls = [line for line in text.splitlines() if "exp_to_one" in line]
    assert ["count" in line for line in calls] == [False, True]


@pytest.mark.parametrize(("keys", "is_streamed"), [(200, False), (40_000, True)])
def test_without_a_mask_only_rows_that_pass_the_cache_are_streamed(keys, is_streamed):
    source = parse(f"(float[1, 1, 16, 8] q, float[1, 1, {keys}, 8] k) => (float[] y) {{ y = Attention(q, k, k) }}", 23)
    model, random = tw.compile(source), np.random.default_rng(0)
    feed = {name: random.standard_normal((1, 1, n, 8), np.float32) for name, n in (("q", 16), ("k", keys))}
    assert ("stream_softmax(" in model.schedule) == is_streamed
    assert_close(model.run(feed)["y"], model.evaluate(feed)["y"])
