"""The random operators: their distributions, and that a seed gives the same bits everywhere."""

import numpy as np
import pytest
from scipy import stats

import tilewright as tw
from tests.devices import on
from tests.harness import build, source_of
from tilewright.core.functions import FUNCTIONS

HEAD = '<ir_version: 10, opset_import: ["" : 21]> g '
EVERY = """(float[n, 19] p) => (float[] normal, float[] shifted, float[] uniform, float16[] half, double[] wide,
                                bool[] coin, int32[] picked) {
    normal = RandomNormalLike (p)
    shifted = RandomNormal <shape = [3, 37], mean = 0.3, scale = 1.7> ()
    turned = Transpose (p)
    uniform = RandomUniformLike <low = -0.7, high = 2.2> (turned)
    half = RandomUniform <shape = [50], dtype = 10, low = 5.0, high = 5.01> ()
    wide = RandomNormalLike <dtype = 11, mean = -2.1, scale = 0.3> (p)
    coin = Bernoulli <dtype = 9> (p)
    picked = Multinomial <sample_size = 9> (p)
}"""
SEED = 0xFEDCBA9876543210


def feed(rows):
    return {"p": np.random.default_rng(0).random((rows, 19), np.float32)}


def bits(results):
    return {name: (x.shape, x.tobytes()) for name, x in results.items()}


def test_the_generator_gives_the_published_answers_of_threefry():
    cases = [
        (0, 0, 0, 0, 0x6B200159),
        (*[0xFFFFFFFF] * 4, 0x1CB996FC),
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xC4923A9C),
    ]
    *arguments, expected = np.array(cases, np.uint32).view(np.int32).T
    np.testing.assert_array_equal(FUNCTIONS["threefry"].evaluate(*arguments), expected)


def test_the_integer_transform_follows_box_and_muller():
    radius, angle = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 20000)).astype(np.int32)
    radius[:4], angle[:4] = [0, 0, -1, 2**31 - 1], [-(2**31), 2**31 - 1, 2**30, -(2**31)]
    exact = np.sqrt(-2 * np.log(((radius & 0x7FFFFFFF) | 1) / 2**31)) * np.sin(np.pi * angle / 2**32)
    error = np.abs(FUNCTIONS["box_muller"].evaluate(radius, angle) / 2**26 - exact)
    # Near a radius of zero, a few steps of the logarithm in Q26 move its root by about 2**-12.
    assert error.max() < 2**-11 and np.quantile(error, 0.99) < 1e-6


@pytest.mark.parametrize(
    ("node", "distribution"),
    [
        ("RandomNormal <shape = [50000], mean = 3.0, scale = 0.5>", stats.norm(3, 0.5)),
        ("RandomUniform <shape = [50000], low = -2.0, high = 5.0>", stats.uniform(-2, 7)),
    ],
)
def test_floats_have_their_distribution_and_are_independent(node, distribution):
    model = build(f"{HEAD}() => (float[] y, float[] z) {{ y = {node} ()  z = {node} () }}")
    (y, z), again = model.evaluate({}).values(), model.evaluate({}, 1 << 32)["y"]
    assert stats.kstest(y, distribution.cdf).pvalue > 0.01
    assert np.abs(np.corrcoef([y, z, again, np.roll(y, 1)]) - np.eye(4)).max() < 0.02


def test_coins_and_classes_have_their_probabilities():
    p = np.array([0, 0.1, 0.25, 0.65, 0], np.float32)
    model = build(
        HEAD + "(float[20000, 6] p, float[1, 5] logits) => (float[] coin, int64[] picked) "
        "{ coin = Bernoulli (p)  picked = Multinomial <sample_size = 20000, dtype = 7> (logits) }"
    )
    with np.errstate(divide="ignore"):
        coin, picked = model.evaluate({"p": np.tile([*p, 1], (20000, 1)), "logits": np.log(p[None]) + 50}).values()
    np.testing.assert_allclose(coin.mean(0), [*p, 1], rtol=0.05)
    np.testing.assert_allclose(np.bincount(picked[0], minlength=5) / 20000, p, rtol=0.05)


def test_a_seed_gives_the_same_bits_in_every_build_and_in_evaluate():
    model, fixed = build(HEAD + EVERY, dims={"n": (1, 40)}, threads=2), build(HEAD + EVERY, dims={"n": 21})
    assert "Vec<" in source_of(model) or "tw::splat" in source_of(model)
    for rows, seed in ((1, 0), (40, 7), (21, SEED)):
        results = model.run(feed(rows), seed)
        assert bits(results) == bits(model.evaluate(feed(rows), seed))
    assert bits(results) == bits(fixed.evaluate(feed(21), SEED))
    assert not bits(results).items() & bits(model.run(feed(21))).items()
    assert results["half"].min() == 5 and results["half"].max() < np.float16(5.01)
    for seed in (-1, 1 << 64, 0.5, None):
        with pytest.raises(tw.TilewrightError, match="the seed is"):
            model.run(feed(1), seed)


@on("cortex-m55", "aarch64")
def test_a_device_draws_the_same_bits(target):
    model = build(HEAD + EVERY, target, dims={"n": (1, 8)})
    assert bits(model.run(feed(5), SEED)) == bits(model.evaluate(feed(5), SEED))


def test_each_iteration_of_a_loop_draws_its_own_numbers_and_a_seed_attribute_ties_nodes():
    model = build(
        HEAD
        + """(int64 trips) => (float[] rows, float[] a, float[] b) {
            rows = Loop (trips, "") <body = body (int64 i, bool more) => (bool again, float[4] row) {
                again = Identity (more)
                row = RandomUniform <shape = [4]> ()
            }>
            a = RandomNormal <shape = [4], seed = 3.0> ()
            b = RandomNormal <shape = [4], seed = 3.0> ()
        }""",
        dims={"rows": (0, 9)},
    )
    results = model.run({"trips": np.array(5)}, 1)
    assert len(np.unique(results["rows"])) == 20 and (results["a"] == results["b"]).all()
    assert bits(results) == bits(model.evaluate({"trips": np.array(5)}, 1))
