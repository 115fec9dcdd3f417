"""Small sources of each kind, with inputs and the results that another program gives for them."""

from dataclasses import dataclass, field

import numpy as np

from tests import decoder as decoders
from tests.frontend.onnx.models import onnx_runtime, parse
from tests.frontend.tflite.models import Graph, run_litert
from tests.random_graphs.case import Case, model_of
from tests.random_graphs.generator import generate
from tests.random_graphs.ranges import generate_with_ranges
from tests.random_graphs.sanitized import refusal
from tilewright.quantize.weights import LEAST_COMPRESSED

RUNS = 3


@dataclass
class Source:
    given: object
    feeds: list
    expected: list
    """For each feed, the outputs in order. Where there is state, the feeds are the runs of one session."""
    options: dict = field(default_factory=dict)
    is_model: bool = True
    tolerance: float = 2e-4
    case: Case | None = None
    """A random graph has a tolerance for each output. It may compare and sort, so no format has a least accuracy."""
    has_matrices: bool = True
    """Whether `weights` may find something to compress."""


def weights_of(random, **shapes):
    def draw(shape):
        depth = shape[0] if len(shape) == 2 else np.prod(shape[1:])
        return (random.standard_normal(shape) / np.sqrt(depth)).astype(np.float32)

    return {name: draw(shape) for name, shape in shapes.items()}


def sizes(random, **limits):
    """Each dimension as a range or as one size, and the sizes of each run."""
    dims = {name: ends if random.random() < 0.4 else int(random.integers(*ends)) for name, ends in limits.items()}
    runs = [
        {name: x if isinstance(x, int) else [*x, int(random.integers(*x))][run] for name, x in dims.items()}
        for run in range(RUNS)
    ]
    return dims, runs


def floats(random, *shape):
    return random.standard_normal(shape).astype(np.float32)


def stateless(model, feeds, dims, **fields):
    session = onnx_runtime(model)
    return Source(model, feeds, [session.run(None, feed) for feed in feeds], {"dims": dims}, **fields)


def image(random, folder):
    few, wide, stride = int(random.choice([1, 3, 10])), int(random.choice([8, 12, 32, 40])), random.integers(1, 3)
    text = f"""(float[batch, {few}, height, width] x) => (float[batch, 35] y, float[batch, {2 * wide}, ?, ?] maps) {{
        a = Conv<pads = [1, 1, 1, 1], strides = [{stride}, {stride}]>(x, first, bias)  b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1], group = {wide}>(b, depthwise)  mean = GlobalAveragePool(c)  gate = Sigmoid(mean)
        gated = Mul(c, gate)  d = Conv(gated, pointwise)  e = Add(d, b)  f = Conv<pads = [1, 1, 1, 1]>(e, dense)
        joined = Concat<axis = 1>(b, f)
        maps = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(joined)
        pooled = GlobalAveragePool(maps)  row = Flatten(pooled)  y = MatMul(row, head)
    }}"""
    shapes = {"first": (wide, few, 3, 3), "bias": (wide,), "depthwise": (wide, 1, 3, 3), "head": (2 * wide, 35)}
    weights = weights_of(random, **shapes, pointwise=(wide, wide, 1, 1), dense=(wide, wide, 3, 3))
    dims, runs = sizes(random, batch=(1, 3), height=(4, 19), width=(5, 23))
    feeds = [{"x": floats(random, n["batch"], few, n["height"], n["width"])} for n in runs]
    return stateless(parse(text, **weights), feeds, dims)


def text(random, folder):
    width = int(random.choice([32, 48, 64]))
    graph = """(int64[batch, tokens] ids) => (float[batch, tokens, 40] y) {
        x = Gather(table, ids)  n = LayerNormalization(x, gain)  q = MatMul(n, queries)  k = MatMul(n, keys)
        turned = Transpose<perm = [0, 2, 1]>(k)  products = MatMul(q, turned)  scores = Mul(products, scale)
        shares = Softmax(scores)  mixed = MatMul(shares, n)  sum = Add(mixed, n)  active = Gelu(sum)
        y = MatMul(active, head)
    }"""
    weights = weights_of(random, table=(50, width), queries=(width, width), keys=(width, width), head=(width, 40))
    model = parse(graph, **weights, gain=np.ones(width, np.float32), scale=np.float32(width**-0.5))
    dims, runs = sizes(random, batch=(1, 3), tokens=(1, 21))
    return stateless(model, [{"ids": random.integers(0, 50, (n["batch"], n["tokens"]))} for n in runs], dims)


def stream(random, folder):
    width = int(random.choice([32, 36]))
    graph = f"""(float[1, 6, frames] x, float[1, {width}] h) => (float[1, 33] y, float[1, {width}] h_next) {{
        a = Conv<pads = [1, 1]>(x, kernel)  b = ReduceMax<keepdims = 0>(a, last)  c = MatMul(h, recurrent)
        d = Add(b, c)  h_next = Tanh(d)  y = MatMul(h_next, head)
    }}"""
    weights = weights_of(random, kernel=(width, 6, 3), recurrent=(width, width), head=(width, 33))
    model, (dims, runs) = parse(graph, **weights, last=[2]), sizes(random, frames=(1, 30))
    feeds, expected, state = [{"x": floats(random, 1, 6, n["frames"])} for n in runs], [], np.zeros((1, width), "f")
    for feed in feeds:
        y, state = onnx_runtime(model).run(None, {**feed, "h": state})
        expected.append([y])
    return Source(model, feeds, expected, {"dims": dims, "state": {"h": "h_next"}})


def decoder(random, folder):
    tokens, first = random.integers(0, decoders.WORDS, 12).tolist(), int(random.integers(1, 9))
    cuts, logits = [(0, first), (first, first + 1), (first + 1, 12)], decoders.expected_logits(tokens)
    feeds, expected = [decoders.feed(tokens[a:b], a) for a, b in cuts], [[logits[None, a:b]] for a, b in cuts]
    return Source(decoders.decoder(), feeds, expected, {"dims": decoders.DIMS, "state": "auto"})


def tflite(random, folder):
    g, dtype = Graph(int(random.integers(1 << 30))), str(random.choice(["float32", "int8"]))
    is_float, side, wide = dtype == "float32", 2 * g.integer(2, 5), g.pick(8, 12, 16)

    def weights(*shape):
        values = g.values(shape, dtype, -0.2, 0.2) if is_float else g.values(shape, "int8", -127)
        return g.constant(values, dtype, (None, 0) if is_float else (0.001, 0))

    x = g.input((1, side, side, 4), dtype)
    bias = g.constant(np.zeros(wide), "float32" if is_float else "int32", (x.scale and x.scale * 0.001, 0))
    y = g.result((1, side, side, wide), dtype)
    g.add("CONV_2D", [x, weights(wide, 3, 3, 4), bias], y, "Conv2D", strideH=1, strideW=1)
    window = {"strideH": side // 2, "strideW": side // 2, "filterHeight": side // 2, "filterWidth": side // 2}
    y = g.add("MAX_POOL_2D", [y], g.like(y, (1, 2, 2, wide)), "Pool2D", **window)
    g.output(g.add("FULLY_CONNECTED", [y, weights(33, 4 * wide), None], g.result((1, 33), dtype), "FullyConnected"))
    feeds = [g.sample() for _ in range(RUNS)]
    # LiteRT rounds some integer layers once, where TFLite Micro rounds twice.
    return Source(g.save(folder / "net.tflite"), feeds, run_litert(g.contents(), feeds), tolerance=0.03)


def _smooth(a, b, c):
    for i in range(1, a.shape[0] - 1):
        for j in range(a.shape[1]):
            b[i, j] = (a[i - 1, j] + a[i + 1, j]) / 2
    for i in range(a.shape[0]):
        for j in range(a.shape[0]):
            for k in range(a.shape[1]):
                c[i, j] += b[i, k] * a[j, k]


_SMOOTH_IN_C = """void smooth(const float a[{n}][{m}], float b[{n}][{m}], float c[{n}][{n}]) {{
  for (int i = 1; i < {n} - 1; i++)
    for (int j = 0; j < {m}; j++) b[i][j] = (a[i - 1][j] + a[i + 1][j]) / 2;
  for (int i = 0; i < {n}; i++)
    for (int j = 0; j < {n}; j++)
      for (int k = 0; k < {m}; k++) c[i][j] += b[i][k] * a[j][k];
}}
"""


def nest(random, folder):
    n, m = map(int, random.integers(3, 26, 2))
    feed = {"a": floats(random, n, m), "b": floats(random, n, m), "c": floats(random, n, n)}
    _smooth(**(after := {name: x.copy() for name, x in feed.items()}))
    (path := folder / "smooth.c").write_text(_SMOOTH_IN_C.format(n=n, m=m))
    given = _smooth if random.random() < 0.5 else f"{path}:smooth"
    return Source(given, [feed], [[after["b"], after["c"]]], {"inputs": feed}, is_model=False)


def graph(random, folder):
    make = generate_with_ranges if random.random() < 0.35 else generate
    case = make(int(random.integers(1 << 30)))
    if case.trials > 1 and refusal(case):
        return graph(random, folder)
    feeds = [case.feeds(trial) for trial in range(case.trials)]
    expected = [[x.at(trial) for x in case.outputs()] for trial in range(case.trials)]
    matrices = any(x.is_constant and x.rank == 2 and x.array.size >= LEAST_COMPRESSED for x in case.tensors.values())
    options = {"dims": case.ranges() if case.trials > 1 else {}}
    return Source(model_of(case), feeds, expected, options, case=case, has_matrices=matrices)


WHOLE = (image, text, stream, decoder, tflite, nest, image, text, stream, *[graph] * 8)
