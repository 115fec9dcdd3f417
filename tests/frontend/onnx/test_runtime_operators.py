"""ONNX Runtime's own operators, one node at a time, against its kernels and its schemas."""

import itertools

import numpy as np
import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

from tests.frontend.onnx.models import (
    assert_agrees,
    assert_all_agree,
    evaluated,
    floats,
    one_node,
    onnx_runtime,
    parse,
    problems_of,
)
from tests.harness import assert_close
from tilewright.frontend.onnx.registry import built_in_operators, qualified
from tilewright.frontend.onnx.runtime_schemas import DOMAIN, ENTRIES, runtime_schema

F32, I32, I8, U8 = np.float32, np.int32, np.int8, np.uint8


def node(op_type, *inputs, variables=1, outputs=1, opset=None, **attributes):
    """The model and its inputs. Only the first `variables` operands are inputs, and the others are weights."""
    model, arrays = one_node(op_type, inputs, range(variables, len(inputs)), outputs, domain=DOMAIN, **attributes)
    model.opset_import.add(domain=DOMAIN, version=1)
    if opset:
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    return model, arrays


def steps(dtype, *shape, seed=0):
    """Signed weights stay within 7 bits, since ONNX Runtime's sums of pairs saturate on some processors."""
    low, high = (-64, 64) if dtype is I8 else (0, 256)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return np.asarray(0.002 + 0.002 * np.abs(floats(*shape)), F32)


def without_outputs(trial, *positions):
    model, _ = trial
    for position in sorted(positions, reverse=True):
        model.graph.node[0].output[position] = ""
        del model.graph.output[position]
    return trial


def test_schemas_are_those_of_onnx_runtime():
    theirs = {(s.domain, s.name): s for s in get_all_operator_schema() if s.since_version == 1}
    for domain, entries in ENTRIES.items():
        for name in entries:
            ours, other = runtime_schema(domain, name), theirs[domain, name]
            assert qualified(domain, name) in built_in_operators()
            assert (len(ours.inputs), len(ours.outputs)) == (len(other.inputs), len(other.outputs)), name
            for own, wanted in zip(ours.inputs, other.inputs, strict=True):
                assert own.option.name in (wanted.option.name, "Optional"), (name, own.name)
            assert ours.attributes.keys() == other.attributes.keys(), name
            for key, own in ours.attributes.items():
                wanted = other.attributes[key]
                assert (own.type.name, own.required) == (wanted.type.name, wanted.required), (name, key)
                default = onnx.AttributeProto.FromString(wanted._default_value)
                assert [getattr(own.default_value, x) for x in "fis"] == [getattr(default, x) for x in "fis"]
    assert {name for name in built_in_operators() if name.startswith(DOMAIN)} == {
        qualified(DOMAIN, name) for name in ENTRIES[DOMAIN]
    }


def test_a_chain_of_fused_operators():
    model = parse(
        """(float[1,3,4] x, float[1,3,4] skip) => (float[1,3,3] y) <float[4] w = {1,2,3,4}> {
        n = com.microsoft.SkipLayerNormalization<epsilon = 1e-5>(x, skip, w, w)
        a = com.microsoft.BiasGelu(n, w)
        l = LayerNormalization(a, w, w)
        r = SimplifiedLayerNormalization(l, w)
        y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(r, x) }""",
        opset=14,
    )
    model.opset_import.add(domain=DOMAIN, version=1)
    assert_agrees(model, {"x": floats(1, 3, 4), "skip": floats(1, 3, 4, seed=1)}, compiled=True)


def test_activations_convolutions_and_products():
    x, image, kernel = 3 * floats(2, 3, 5), floats(1, 4, 6, 5), floats(6, 2, 3, 3)
    trials = [node("Gelu", x), node("BiasGelu", x, floats(5)), node("FastGelu", x), node("FastGelu", x, floats(5))]
    trials += [node("QuickGelu", x), node("QuickGelu", x, alpha=1.0)]
    activations = {"Relu": [], "Tanh": [], "Sigmoid": [], "LeakyRelu": [0.2], "Clip": [-1.0, 2.0]}
    for name, values in (activations | {"HardSigmoid": [0.3, 0.4]}).items():
        given = {"activation": name, "group": 2, "pads": [1, 0, 1, 2]} | (
            {"activation_params": values} if values else {}
        )
        trials.append(node("FusedConv", image, kernel, floats(6), **given))
        trials.append(node("FusedConv", image, kernel, None, floats(1, 6, 6, 5), **given))
    parameters = {"Relu": "", "Softplus": "", "Softsign": "", "Elu": "alpha", "ThresholdedRelu": "alpha"}
    parameters |= {"Selu": "alpha gamma"} | dict.fromkeys(
        ["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], "alpha beta"
    )
    for name, words in parameters.items():
        given = {f"activation_{word}": 0.3 + len(word) / 10 for word in words.split()}
        operands = floats(3, 4), floats(5, 4), floats(5)
        trials.append(node("FusedGemm", *operands, transB=1, alpha=0.5, beta=2.0, activation=name, **given))
    for flags in itertools.product((0, 1), repeat=4):
        given = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
        trials.append(node("FusedMatMul", floats(3, 3, 3, 3), floats(3, 3, 3, 3, seed=1), alpha=0.25, **given))
    trials += [node("FusedMatMul", floats(4), floats(2, 3, 4), transA=1, transB=1)]
    trials += [node("TransposeMatMul", floats(2, 4, 3), floats(4, 5), transA=1)]
    trials += [node("NhwcMaxPool", steps(U8, 1, 7, 6, 3), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)]
    assert_all_agree(trials, compiled=8)


def test_normalizations():
    x, gamma, beta, bias = floats(2, 3, 8), floats(8), floats(8, seed=1), floats(8, seed=2)
    trials = []
    for skip in (floats(2, 3, 8, seed=1), floats(1, 3, 8), floats(3, 8)):
        trials.append(node("SkipLayerNormalization", x, skip, gamma, variables=2))
        full = node("SkipLayerNormalization", x, skip, gamma, beta, bias, outputs=4, epsilon=0.1)
        simple = node("SkipSimplifiedLayerNormalization", x, skip, gamma, bias, outputs=4)
        trials += [without_outputs(full, 1, 2), without_outputs(simple, 1, 2)]
    trials.append(one_node("SimplifiedLayerNormalization", [x, gamma], outputs=2, opset=13))
    trials.append(one_node("SimplifiedLayerNormalization", [x, floats(3, 8)], axis=1, epsilon=0.1))
    trials.append(one_node("LayerNormalization", [x, gamma, beta], outputs=3, opset=11))
    ids, segments = I32([[3, 0, 6], [1, 1, 5]]), I32([[0, 1, 1], [1, 0, 0]])
    words, places, kinds = floats(7, 8), floats(5, 8), floats(2, 8)
    for mask, order in ((None, None), (I32([[1, 1, 0], [1, 0, 1]]), I32([[4, 0, 2]])), (ids * 0 + 1, ids % 5)):
        operands = ids, segments, words, places, kinds, gamma, beta, mask, order
        trials.append(node("EmbedLayerNormalization", *operands, variables=2, outputs=3))
    trials.append(node("EmbedLayerNormalization", ids, None, words, places, None, gamma, beta, outputs=2))
    tables = [steps(U8, *x.shape, seed=p) for p, x in enumerate((words, places, kinds, gamma, beta))]
    grids = [F32(0.01 * p) for p in range(1, 6)] + [U8(100 + 9 * p) for p in range(5)]
    trials.append(node("QEmbedLayerNormalization", ids, segments, *tables, segments, *grids, outputs=2))
    assert_all_agree(trials[::-1], compiled=4)


MASKS = [
    None,
    I32([3, 0]),
    I32([4, 3, 1, 0]),
    I32([[1, 0, 1, 1], [0, 0, 2, 1]]),
    (floats(2, 4, 4) > 0).astype(I32) | np.eye(4, dtype=I32),
]


def test_attention():
    x, weights, bias = floats(2, 4, 6), floats(6, 24) / 2, floats(24)
    trials = []
    # A small filter value tells adding it from replacing the score, and keeps the scores of a row that is all masked.
    for mask, causal in itertools.product(MASKS, (0, 1)):
        given = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": -3.0}
        trials.append(node("Attention", x, weights, bias, mask, None, floats(1, 2, 4, 4), scale=0.3, **given))
        quantized = steps(U8, 2, 4, 6), steps(I8, 6, 24), bias, F32(0.03), scales(24), mask, U8(120), np.zeros(24, I8)
        trials.append(node("QAttention", *quantized, **given))
        if mask is None or mask.shape != (4,):
            parts = floats(2, 4, 8), floats(2, 4, 8, seed=1), floats(2, 4, 4)
            trials.append(node("MultiHeadAttention", *parts, floats(20), mask, floats(2, 1, 4, 4), **given))
    trials.append(node("Attention", x, weights, bias, MASKS[3], variables=4, num_heads=2, qkv_hidden_sizes=[6, 6, 12]))
    trials.append(node("Attention", x, weights, bias, I32([[1], [1]]), num_heads=4))
    quantized = steps(U8, 2, 4, 6), steps(U8, 6, 24), bias, F32(0.03), F32(0.004), None, U8(120), U8(131)
    trials.append(node("QAttention", *quantized, num_heads=2))
    for rows, causal in ((1, 0), (1, 1), (3, 0)):
        parts = floats(2, rows, 8), floats(2, 5, 8), floats(2, 5, 8, seed=1)
        trials.append(node("MultiHeadAttention", *parts, variables=3, num_heads=2, unidirectional=causal))
    by_head = floats(2, 3, 8), floats(2, 2, 5, 4), floats(2, 2, 5, 4, seed=1), floats(24)
    trials.append(node("MultiHeadAttention", *by_head, num_heads=2))
    assert_all_agree(trials[::-1], compiled=8)


def test_packed_attention_is_that_of_its_parts():
    packed = floats(2, 5, 2, 3, 4)
    q, k, v = (packed[:, :, :, p].reshape(2, 5, 8) for p in range(3))
    model, inputs = node("MultiHeadAttention", q, k, v, None, num_heads=2)
    (expected,) = onnx_runtime(model).run(None, inputs)
    for operands in ([packed], [q, packed[:, :, :, 1:]]):
        assert_close(evaluated(*node("MultiHeadAttention", *operands, num_heads=2))[0], expected, 1e-5)


def test_rotary_embedding():
    trials = []
    for interleaved, places in itertools.product((0, 1), (np.array([2]), np.array([[0, 5, 1], [2, 2, 6]]))):
        for x, half, given in (
            (floats(2, 3, 16), 4, {}),
            (floats(2, 2, 3, 8), 4, {}),
            (floats(2, 3, 16), 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
        ):
            tables = floats(7, half), floats(7, half, seed=1)
            trials.append(node("RotaryEmbedding", x, places, *tables, variables=2, interleaved=interleaved, **given))
    assert_all_agree(trials[::-1], compiled=2)


def test_operators_that_onnx_runtime_has_only_for_gpus():
    """Each is compared with the standard operators that its documentation describes."""
    x, w, image, skip = floats(2, 3, 4), floats(4), floats(2, 3, 5, 4), floats(2, 4)
    normalize = """f = Transpose<perm = [0, 3, 1, 2]>(s) g = GroupNormalization<num_groups = 2>(f, x1, x2)
        n = Transpose<perm = [0, 2, 3, 1]>(g)"""
    convolve = "f = Transpose<perm = [0, 3, 1, 2]>(x0) c = Conv(f, k) n = Transpose<perm = [0, 2, 3, 1]>(c)"
    cases = [
        (node("BiasAdd", x, w, 2 * x), "s = Add(x0, x1) y = Add(s, x2)"),
        (
            node("BiasSplitGelu", x, w),
            "s = Add(x0, x1) a, b = Split<axis = -1, num_outputs = 2>(s) g = Gelu(b) y = Mul(a, g)",
        ),
        (
            node("GemmFastGelu", x, floats(4, 4), w),
            'p = MatMul(x0, x1) s = Add(p, x2) y = Gelu<approximate = "tanh">(s)',
        ),
        (node("BiasSoftmax", x, floats(2, 1, 4), axis=2, is_inner_broadcast=1), "s = Add(x0, x1) y = Softmax(s)"),
        (node("BiasSoftmax", x, floats(3, 4), axis=2, is_inner_broadcast=0), "s = Add(x0, x1) y = Softmax(s)"),
        (
            node("GroupNorm", image, w, -w, groups=2, activation=1),
            f"s = Identity(x0) {normalize} e = Sigmoid(n) y = Mul(n, e)",
        ),
        (
            node("SkipGroupNorm", image, w, -w, skip, w, groups=2, activation=0),
            f"""axes = Constant<value_ints = [1, 2]>() u = Unsqueeze(x3, axes) s = Sum(x0, u, x4)
            {normalize} y = Identity(n)""",
        ),
        (
            node("NhwcConv", image, floats(6, 2, 3, 4)),
            f"k = Transpose<perm = [0, 3, 1, 2]>(x1) {convolve} y = Identity(n)",
        ),
        (
            node("NhwcFusedConv", image, floats(6, 4, 2, 3), activation="Relu"),
            f"k = Identity(x1) {convolve} y = Relu(n)",
        ),
    ]
    for (model, inputs), text in cases:
        plain = parse(f"(float[{','.join(map(str, inputs['x0'].shape))}] x0) => (y) {{ {text} }}")
        plain.graph.initializer.extend(model.graph.initializer)
        assert_close(evaluated(model, inputs)[0], onnx_runtime(plain).run(None, inputs)[0], 1e-5)


def test_dynamic_products():
    x, trials = floats(2, 3, 8), []
    for dtype, shape in itertools.product((I8, U8), ((), (1,), (5,))):
        weights, zero_point = steps(dtype, 8, 5), steps(dtype, *shape)
        trials.append(node("DynamicQuantizeMatMul", x, weights, scales(*shape), zero_point, floats(5)))
        operands = steps(U8, 2, 3, 8), weights, F32(0.02), scales(*shape), U8(99), zero_point, floats(5)
        trials.append(node("MatMulIntegerToFloat", *operands))
    trials.append(node("DynamicQuantizeMatMul", 0 * x, steps(I8, 8, 5), scales()))
    trials.append(node("MatMulIntegerToFloat", steps(U8, 2, 3, 8), steps(U8, 2, 8, 4), scales(), scales(), variables=4))
    assert_all_agree(trials[::-1], compiled=4)


def test_dynamic_lstm():
    trials = []
    for direction, dtype, per_column, lengths in (
        ("forward", I8, False, None),
        ("bidirectional", U8, False, None),
        ("bidirectional", I8, True, None),
        ("reverse", I8, True, I32([3, 3])),
    ):
        count = 1 + (direction == "bidirectional")
        shape = (count, 16) if per_column else (count,)
        grid = 3 * scales(*shape), np.full(shape, 0 if dtype is I8 else 125, dtype)
        x = floats(4, 2, 6) * F32([1, 1, 1, 4])[:, None, None]
        state = floats(count, 2, 4), floats(count, 2, 4, seed=1), floats(count, 12)
        operands = x, steps(dtype, count, 6, 16), steps(dtype, count, 4, 16), floats(count, 32), lengths, *state
        trials.append(
            node("DynamicQuantizeLSTM", *operands, *grid, *grid, outputs=3, hidden_size=4, direction=direction)
        )
    assert_all_agree(trials[::-1], compiled=2)


@pytest.mark.parametrize("dtype", [U8, I8])
def test_qlinear_operators_are_within_a_step(dtype):
    def tensor(*shape, seed=0):
        return steps(dtype, *shape, seed=seed), F32(0.02 + seed / 100), dtype(7 + seed)

    x, other, result = tensor(1, 4, 5, 6), tensor(1, 4, 5, 6, seed=1), (F32(0.05), dtype(20))
    weights = steps(I8, 3, 6, 2, 2), scales(3), np.zeros(3, I8)
    matrix = steps(I8, 3, 6), scales(3), np.zeros(3, I8)
    trials = [
        node("QLinearAdd", *x, *other, *result),
        node("QLinearMul", *x, *tensor(6), F32(0.1)),
        node("QLinearSigmoid", *x, F32(1 / 128), dtype(0)),
        node("QLinearLeakyRelu", *x, *result, alpha=0.2),
        node("QLinearSoftmax", *x, F32(1 / 256), dtype(np.iinfo(dtype).min), axis=2, opset=13),
        node("QLinearSoftmax", *x, F32(1 / 256), dtype(np.iinfo(dtype).min), axis=2, opset=11),
        node("QLinearGlobalAveragePool", *x, *result, channels_last=1),
        node("QLinearAveragePool", *x, *result, kernel_shape=[2, 3], pads=[1, 1, 0, 0], channels_last=1),
        node("QLinearConcat", *result, *x, *other, variables=3, axis=-1),
        node("QLinearWhere", floats(5, 6) > 0, *x, *other, *result),
        node("QLinearConv", *x, *weights, *result, I32([900, -500, 0]), channels_last=1),
        node("QGemm", *tensor(6, 2), *matrix, I32([[900], [-500]]), *result, transA=1, transB=1, alpha=0.5),
    ]
    for model, inputs in trials:
        (actual,), (expected,) = evaluated(model, inputs), onnx_runtime(model).run(None, inputs)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape) and len(np.unique(expected)) > 2
        assert np.abs(actual.astype(int) - expected).max() <= 1, model.graph.node[0].op_type
    (mean,) = evaluated(*node("QLinearReduceMean", *x, *result, axes=[1, -1], keepdims=0))
    assert np.abs(mean - ((x[0].mean((1, 3)) - 7) * 0.02 / 0.05 + 20)).max() <= 0.501


ATTENTION = floats(1, 2, 4), floats(4, 12), floats(12)
HEADS = [floats(1, 2, 4)] * 3


@pytest.mark.parametrize(
    ("trial", "named"),
    [
        (node("Gelu", floats(2), approximate="tanh"), "'approximate'"),
        (node("QLinearSigmoid", U8([1]), F32(1), U8(0), F32(1), U8(0), channels_last=1), "'channels_last'"),
        (node("FusedConv", floats(1, 1, 3), floats(1, 1, 1), activation="Sine"), "'Sine'"),
        (node("FusedConv", floats(1, 1, 3), floats(1, 1, 1), activation="Clip"), "takes 2 parameters"),
        (node("FusedGemm", floats(2, 2), floats(2, 2), activation="Relu", activation_beta=1.0), "'activation_beta'"),
        (node("BiasGelu", floats(2, 3), floats(2)), "the bias"),
        (node("Attention", *ATTENTION), "'num_heads'"),
        (node("Attention", *ATTENTION, num_heads=2, do_rotary=1), "'do_rotary'"),
        (node("Attention", *ATTENTION, I32([1, 2, 3, 4, 5]), num_heads=2), "a mask of"),
        (node("MultiHeadAttention", *HEADS, None, None, None, floats(1, 2, 1, 2), num_heads=2), "go together"),
        (node("MultiHeadAttention", *HEADS, outputs=4, num_heads=2), "'qk'"),
        (node("RotaryEmbedding", HEADS[0], np.array([0]), floats(4, 2), floats(4, 2), scale=2.0), "'scale'"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(trial, named):
    (problem,) = problems_of(trial[0])
    assert named in problem
