"""Models of one layer and a neighbour or two. They build quickly, so most draws are of these."""

import numpy as np

from tests.combinations.sources import Source, floats, sizes, stateless, weights_of
from tests.frontend.onnx.models import onnx_runtime, parse


def _pick(random, *choices):
    return choices[random.integers(len(choices))]


def product(random, folder):
    depth, width = _pick(random, 32, 40, 64, 96), _pick(random, 32, 33, 48, 70)
    before = _pick(random, "Identity(x)", "Identity(x)", "Abs(x)", "LayerNormalization(x, gain)")
    layer = _pick(random, "MatMul(a, matrix)", "Gemm(a, matrix, bias)", "Gemm<transB = 1>(a, turned)")
    after = _pick(random, "Identity(b)", "Relu(b)", "Tanh(b)", "Add(b, bias)", "Transpose(b)", "Softmax(b)")
    graph = f"(float[rows, {depth}] x) => (float[] y) {{ a = {before}  b = {layer}  y = {after} }}"
    weights = weights_of(random, matrix=(depth, width), bias=(width,))
    weights |= {"turned": weights["matrix"].T.copy(), "gain": np.ones(depth, np.float32)}
    dims, runs = sizes(random, rows=(1, _pick(random, 3, 9, 40)))
    return stateless(_parse(graph, weights), [{"x": floats(random, n["rows"], depth)} for n in runs], dims)


def lookup(random, folder):
    words, width = _pick(random, 37, 64), _pick(random, 32, 50, 64)
    after = _pick(random, "Identity(a)", "Add(a, bias)", "ReduceMean(a, first)", "Gemm<transB = 1>(a, table)")
    graph = f"(int64[tokens] ids) => (float[] y) {{ a = Gather(table, ids)  y = {after} }}"
    weights = weights_of(random, table=(words, width), bias=(width,)) | {"first": [0]}
    dims, runs = sizes(random, tokens=(1, 12))
    return stateless(_parse(graph, weights), [{"ids": random.integers(0, words, n["tokens"])} for n in runs], dims)


def window(random, folder):
    channels, size, stride = _pick(random, 1, 3, 8, 12), _pick(random, 1, 2, 3, 3), _pick(random, 1, 1, 2)
    groups, filters = _pick(random, (1, 5), (1, 16), (channels, channels))
    shape = f"kernel_shape = [{size}, {size}], strides = [{stride}, {stride}], pads = {[size // 2] * 4}"
    layer = _pick(random, *[f"Conv<{shape}, group = {groups}>(x, kernel, bias)"] * 3, f"MaxPool<{shape}>(x)")
    after = _pick(random, "Identity(a)", "LeakyRelu(a)", "Sigmoid(a)", "Concat<axis = 1>(a, a)", "Flatten(a)")
    graph = f"(float[1, {channels}, height, width] x) => (float[] y) {{ a = {layer}  y = {after} }}"
    weights = weights_of(random, kernel=(filters, channels // groups, size, size), bias=(filters,))
    dims, runs = sizes(random, height=(3, 9), width=(3, 20))
    feeds = [{"x": floats(random, 1, channels, n["height"], n["width"])} for n in runs]
    return stateless(_parse(graph, weights), feeds, dims, has_matrices=False)


def attention(random, folder):
    depth, keys = _pick(random, 4, 16), _pick(random, 20, 110, 200)
    dims, runs = sizes(random, queries=(1, 24), keys=(keys // 2, keys))
    mask_rows = _pick(random, "queries", "1")
    graph = f"""(float[queries, {depth}] q, float[keys, {depth}] k, float[{mask_rows}, keys] mask) => (float[] y) {{
        turned = Transpose(k)  products = MatMul(q, turned)  scores = Add(products, mask)
        shares = Softmax(scores)  y = MatMul(shares, k)
    }}"""

    def feed(n):
        seen = np.arange(n["keys"]) <= random.integers(n["keys"]) + np.arange(n.get(mask_rows, 1))[:, None]
        mask = np.where(seen[:, :: _pick(random, 1, -1)], 0, hidden).astype(np.float32)
        return {"q": floats(random, n["queries"], depth) / depth, "k": floats(random, n["keys"], depth), "mask": mask}

    hidden = _pick(random, -1e4, -np.inf, np.finfo(np.float32).min)
    return stateless(parse(graph), [feed(n) for n in runs], dims, has_matrices=False)


def recurrence(random, folder):
    width = _pick(random, 32, 35, 48)
    update = _pick(random, "Tanh(b)", "Identity(b)", "Max(b, h)")
    graph = f"""(float[frames, {width}] x, float[1, {width}] h) => (float[] y, float[1, {width}] h_next) {{
        y = Add(x, h)  a = ReduceMean(y, first)  b = MatMul(a, matrix)  h_next = {update}
    }}"""
    model = _parse(graph, weights_of(random, matrix=(width, width)) | {"first": [0]})
    dims, runs = sizes(random, frames=(1, 7))
    feeds = [{"x": floats(random, n["frames"], width)} for n in runs]
    return _with_state(model, feeds, dims, np.zeros((1, width), np.float32))


def cache(random, folder):
    width = _pick(random, 32, 36)
    after = _pick(random, "ReduceMean(h_next, first)", "ReduceMax(h_next, first)", "Gemm<transB = 1>(x, h_next)")
    graph = f"""(float[tokens, {width}] x, float[past, {width}] h) => (float[] y, float[total, {width}] h_next) {{
        a = MatMul(x, matrix)  h_next = Concat<axis = 0>(h, a)  y = {after}
    }}"""
    model = _parse(graph, weights_of(random, matrix=(width, width)) | {"first": [0]})
    dims, runs = sizes(random, tokens=(1, 6))
    feeds = [{"x": floats(random, n["tokens"], width)} for n in runs]
    return _with_state(model, feeds, dims | {"past": (0, 12)}, np.zeros((0, width), np.float32))


def _parse(graph, weights):
    return parse(graph, **{name: x for name, x in weights.items() if f" {name}" in graph or f"({name}" in graph})


def _with_state(model, feeds, dims, state):
    session, expected = onnx_runtime(model), []
    for feed in feeds:
        y, state = session.run(None, {**feed, "h": state})
        expected.append([y])
    return Source(model, feeds, expected, {"dims": dims, "state": {"h": "h_next"}})


SHORT = (product, lookup, window, recurrence, product, window, cache, product, attention, lookup, window)
