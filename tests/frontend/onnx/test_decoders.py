"""The operators of decoders, with their caches, against ONNX Runtime: at fixed sizes and at run-time sizes."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.onnx.models import assert_agrees, assert_all_agree, floats, kinds, one_node, onnx_runtime, parse
from tests.harness import assert_close
from tilewright.frontend.onnx.importer import import_model
from tilewright.frontend.onnx.runtime_schemas import DOMAIN

I32, DEPTH = np.int32, 16
ANGLES = np.outer(np.arange(40), 0.7 ** np.arange(DEPTH // 2)).astype(np.float32)
TABLES = {"cosines": np.cos(ANGLES), "sines": np.sin(ANGLES)}


def node(op_type, *inputs, constants=(), outputs=3, **attributes):
    model, arrays = one_node(op_type, inputs, constants, outputs, domain=DOMAIN, **attributes)
    model.opset_import.add(domain=DOMAIN, version=1)
    return model, arrays


def grouped(new, past, lengths, *more, groups=2, packed=False, depth=DEPTH, constants=(), **attributes):
    """A GroupQueryAttention node for sequences that have `lengths` tokens afterwards."""
    batch = len(lengths)
    tensors = [floats(batch, new, heads * depth, seed=seed) for seed, heads in enumerate((4, groups, groups))]
    tensors = [np.concatenate(tensors, 2), None, None] if packed else tensors
    caches = [None if past is None else floats(batch, groups, past, depth, seed=seed) for seed in (3, 4)]
    operands = [*tensors, *caches, I32(lengths) - 1, I32(max(lengths)), *more]
    return node("GroupQueryAttention", *operands, constants=constants, num_heads=4, kv_num_heads=groups, **attributes)


def test_group_query_attention():
    tables = TABLES.values()
    trials = [grouped(1, 5, [6], *tables, do_rotary=1), grouped(3, 4, [7], softcap=2.0, scale=0.5)]
    trials += [grouped(1, 5, [6, 3], *tables, do_rotary=1), grouped(5, None, [5], packed=True, groups=1)]
    for new, past in ((6, 0), (1, 7), (3, 5)):
        total = [past + new]
        trials += [grouped(new, past, total, groups=4), grouped(new, past, total, local_window_size=3)]
        trials += [grouped(new, past, total, *tables, packed=True, do_rotary=1, rotary_interleaved=1)]
        trials += [grouped(new, past, total, *tables, do_rotary=1, depth=2 * DEPTH)]
        trials += [grouped(new, past, total, *tables, 9 + 2 * np.arange(new)[None], do_rotary=1)]
        trials += [grouped(new, past, total, None, None, None, floats(1, 4, new, *total), softcap=1.5)]
        trials += [grouped(new, past, total, None, None, None, None, floats(4)), grouped(new, past, total, causal=0)]
        trials += [grouped(new, past, total, smooth_softmax=1)]
    assert_all_agree(trials, compiled=4)


def test_queries_and_keys_are_normalized_before_they_are_turned():
    """ONNX Runtime has this only for GPUs, so it is given the normalizations as nodes of their own."""
    weights = {"wq": floats(DEPTH), "wk": floats(DEPTH, seed=1), "last": I32([2]), "total": I32(3), **TABLES}
    weights |= {"heads": np.array([1, 3, -1, DEPTH]), "rows": np.array([1, 3, -1])}
    ports = "(float[1,3,64] q, float[1,3,32] k, float[1,3,32] v) => (float[1,3,64] y)"
    call = "com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1>"
    steps = "".join(
        f"{x}1 = Reshape({x}, heads) {x}2 = RMSNormalization<epsilon = 1e-6>({x}1, w{x}) {x}3 = Reshape({x}2, rows) "
        for x in "qk"
    )
    rest = 'v, "", "", last, total, cosines, sines'
    fused, apart = (
        runtime_model(f"{ports} {{ {body} }}", **weights)
        for body in (
            f'y, a, b = {call}(q, k, {rest}, "", "", "", "", "", wq, wk)',
            f"{steps} y, a, b = {call}(q3, k3, {rest})",
        )
    )
    inputs = {"q": floats(1, 3, 64), "k": floats(1, 3, 32), "v": floats(1, 3, 32, seed=1)}
    assert_agrees(fused, inputs, oracle=lambda _: onnx_runtime(apart))


def test_a_cache_of_one_size_is_filled_from_its_start():
    trials = [grouped(1, 9, [4, 6], constants=[6]), grouped(3, 9, [3], constants=[5, 6]), grouped(2, 9, [9])]
    for output in trials[-1][0].graph.output[1:]:
        output.type.CopyFrom(trials[-1][0].graph.input[3].type)
    assert_all_agree(trials)


def test_a_prompt_may_be_padded_at_its_end():
    model, inputs = grouped(5, 0, [5, 3], *TABLES.values(), do_rotary=1)
    (result, keys, _), expected = tw.compile(model).evaluate(inputs).values(), onnx_runtime(model).run(None, inputs)
    for sequence, length in enumerate((5, 3)):
        assert_close(result[sequence, :length], expected[0][sequence, :length], 1e-5)
        assert_close(keys[sequence, :, :length], expected[1][sequence, :, :length], 1e-5)
    assert np.isfinite(result).all()


@pytest.mark.parametrize("lengths", [[5], [9], [6, 0]])
def test_lengths_that_do_not_fit_the_cache_end_the_run(lengths):
    model, inputs = grouped(1, 5, lengths)
    with pytest.raises(tw.TilewrightError, match="seqlens_k"):
        tw.compile(model).evaluate(inputs)


def test_attention_with_a_cache():
    tensors = [floats(2, 3, 8, seed=seed) for seed in range(3)]
    caches, mask = [floats(2, 2, 4, 4, seed=seed) for seed in range(2)], I32([[1] * 7, [0, 0, *[1] * 5]])
    trials = []
    for causal in (0, 1):
        given = {"num_heads": 2, "unidirectional": causal}
        trials += [node("MultiHeadAttention", *tensors, floats(24), mask, floats(1, 2, 3, 7), *caches, **given)]
        trials += [node("Attention", tensors[0], floats(8, 24), floats(24), mask, np.stack(caches), outputs=2, **given)]
        trials += [node("MultiHeadAttention", *(x[:, :1] for x in tensors), None, None, None, *caches, **given)]
        trials += [node("MultiHeadAttention", *tensors, **given)]
        trials += [node("Attention", tensors[0], floats(8, 24), floats(24), outputs=2, **given)]
    assert_all_agree(trials, compiled=2)


def runtime_model(text, **weights):
    model = parse(text, 24, **weights)
    model.opset_import.add(domain=DOMAIN, version=1)
    return model


STEPS = {
    "grouped": """
        ones = ReduceSum<keepdims = 0>(mask, one) last = Sub(ones, one) lengths = Cast<to = 6>(last)
        extents = Shape(mask) length = Gather(extents, second) longest = Cast<to = 6>(length)
        n, "", "", s = com.microsoft.SkipSimplifiedLayerNormalization(q, q, gain)
        y, keys, values = com.microsoft.GroupQueryAttention<
            num_heads = 4, kv_num_heads = 2, do_rotary = 1, local_window_size = 4
        >(n, k, v, past_key, past_value, lengths, longest, cosines, sines)""",
    "multi_head": """
        flags = Cast<to = 6>(mask) n = SimplifiedLayerNormalization(q, gain) half = MatMul(n, narrow)
        a = com.microsoft.RotaryEmbedding(half, places, cosines, sines)
        c = com.microsoft.RotaryEmbedding<interleaved = 1>(k, places, cosines, sines)
        y, keys, values = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(
            a, c, v, "", flags, "", past_key, past_value)""",
    "standard": """
        n = RMSNormalization(q, gain) a = RotaryEmbedding<num_heads = 4>(n, cosines, sines, places)
        c = RotaryEmbedding<num_heads = 2>(k, cosines, sines, places)
        y, keys, values = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>(
            a, c, v, "", past_key, past_value)""",
}
RANGES = {"batch": 1, "new": (1, 8), "past": (0, 20), "total": (1, 21)}


def decoder(kind):
    ports = """(float[batch,new,64] q, float[batch,new,32] k, float[batch,new,32] v, int64[batch,total] mask,
        int64[batch,new] places, float[batch,2,past,16] past_key, float[batch,2,past,16] past_value)
        => (float[batch,new,?] y, float[batch,2,total,16] keys, float[batch,2,total,16] values)"""
    weights = {"one": np.array([1]), "second": np.array(1), "gain": floats(64), "narrow": floats(64, 32) / 8}
    return runtime_model(f"{ports} {{ {STEPS[kind]} }}", **weights, **TABLES)


def feeds():
    """The inputs of a prompt, a step, a longer piece and another step, without the cache."""
    for past, new in ((0, 5), (5, 1), (6, 3), (9, 1)):
        feed = {name: floats(1, new, 64 if name == "q" else 32, seed=past + ord(name)) for name in "qkv"}
        yield feed | {"mask": np.ones((1, past + new), np.int64), "places": past + np.arange(new)[None]}


@pytest.mark.parametrize("kind", STEPS)
def test_one_build_decodes_at_every_length(kind):
    model, reference = tw.compile(decoder(kind), dims=RANGES), onnx_runtime(decoder(kind))
    cache = dict.fromkeys(("past_key", "past_value"), floats(1, 2, 0, DEPTH))
    for feed in feeds():
        expected = reference.run(None, feed | cache)
        for actual, wanted in zip(model.run(feed | cache).values(), expected, strict=True):
            assert_close(actual, wanted, 1e-4)
        cache = dict(zip(cache, expected[1:], strict=True))


def test_a_session_keeps_the_cache_of_grouped_heads():
    model = tw.compile(decoder("grouped"), dims=RANGES, state={"past_key": "keys", "past_value": "values"})
    session, reference = model.session(), onnx_runtime(decoder("grouped"))
    cache = dict.fromkeys(("past_key", "past_value"), floats(1, 2, 0, DEPTH))
    for feed in feeds():
        expected, *present = reference.run(None, feed | cache)
        session.run(feed | {"k": 2 * feed["k"]})
        session.truncate(cache["past_key"].shape[2])
        assert_close(session.run(feed)["y"], expected, 1e-4)
        cache = dict(zip(cache, present, strict=True))


@pytest.mark.parametrize("kind", STEPS)
def test_a_cache_is_a_concatenation_and_its_heads_are_not_repeated(kind):
    graph = import_model(decoder(kind), dims=RANGES)
    for past, present in zip(graph.inputs[-2:], graph.outputs[1:], strict=True):
        assert graph.producers()[present].inputs[0] is past
    assert "Broadcast" not in kinds(graph)


def test_tokens_are_scattered_into_a_cache_of_one_size():
    model = runtime_model("""
        (float[2,4,new,8] q, float[2,2,new,8] k, float[2,2,12,8] cache, int64[2] starts, int64[2] counts)
        => (float[2,4,new,8] y, float[2,2,12,8] keys) {
        keys = TensorScatter(cache, k, starts)
        y = Attention<is_causal = 1>(q, keys, keys, "", "", "", counts) }""")
    compiled, reference = tw.compile(model, dims={"new": (1, 6)}), onnx_runtime(model)
    for new, starts in ((4, np.array([0, 0])), (1, np.array([4, 9])), (3, np.array([9, 2]))):
        feed = {"q": floats(2, 4, new, 8), "k": floats(2, 2, new, 8), "cache": floats(2, 2, 12, 8)}
        feed |= {"starts": starts, "counts": starts + new}
        for actual, wanted in zip(compiled.run(feed).values(), reference.run(None, feed), strict=True):
            assert_close(actual, wanted, 1e-4)
