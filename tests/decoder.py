"""A small decoder in the form that exporters give: rotary positions, grouped heads, caches and a tied embedding."""

import numpy as np
import onnx

from tests.frontend.onnx.models import floats, onnx_runtime, parse

WIDTH, HEADS, GROUPS, DEPTH, WORDS, LAYERS = 64, 4, 2, 16, 96, 2
DIMS = {"tokens": (1, 12), "past": (0, 23), "total": (1, 24)}
CACHES = [f"{layer}_{part}" for layer in range(LAYERS) for part in ("key", "value")]

_NORM = """
    {y}_square = Mul({x}, {x})
    {y}_mean = ReduceMean({y}_square, last)
    {y}_padded = Add({y}_mean, epsilon)
    {y}_root = Sqrt({y}_padded)
    {y} = Div({x}, {y}_root)"""
_HEADS = """
    {y}_flat = MatMul({x}, {y}_weight)
    {y}_split = Reshape({y}_flat, to_heads)
    {y} = Transpose<perm = [0, 2, 1, 3]>({y}_split)"""
_ROTATE = """
    {x}_low, {x}_high = Split<axis = -1, num_outputs = 2>({x})
    {x}_minus = Neg({x}_high)
    {x}_turned = Concat<axis = -1>({x}_minus, {x}_low)
    {x}_cos = Mul({x}, cos)
    {x}_sin = Mul({x}_turned, sin)
    {x}_placed = Add({x}_cos, {x}_sin)"""
_CACHE = """
    present_{n}_{part} = Concat<axis = 2>(past_key_values_{n}_{part}, {x})
    {part}{n}_spaced = Unsqueeze(present_{n}_{part}, two)
    {part}{n}_repeated = Expand({part}{n}_spaced, repeats)
    {part}{n} = Reshape({part}{n}_repeated, all_heads)"""
_REST = """
    keys{n} = Transpose<perm = [0, 1, 3, 2]>(key{n})
    products{n} = MatMul(q{n}_placed, keys{n})
    scaled{n} = Mul(products{n}, scale)
    scores{n} = Add(scaled{n}, bias)
    shares{n} = Softmax<axis = -1>(scores{n})
    mixed{n} = MatMul(shares{n}, value{n})
    rows{n} = Transpose<perm = [0, 2, 1, 3]>(mixed{n})
    joined{n} = Reshape(rows{n}, to_rows)
    out{n} = MatMul(joined{n}, out{n}_weight)
    middle{n} = Add(x{n}, out{n})
    gate{n} = MatMul(middle{n}, gate{n}_weight)
    up{n} = MatMul(middle{n}, up{n}_weight)
    open{n} = Sigmoid(gate{n})
    hidden{n} = Mul(open{n}, up{n})
    down{n} = MatMul(hidden{n}, down{n}_weight)
    x{after} = Add(middle{n}, down{n})"""
_START = """
    x0 = Gather(table, ids)
    cos = Gather(cosines, places)
    sin = Gather(sines, places)
    total_list = Shape<start = 1>(mask)
    total = Squeeze(total_list)
    columns = Range(zero, total, one)
    own = Reshape(places, to_column)
    earlier = LessOrEqual(columns, own)
    given = Cast<to = 9>(mask)
    seen = And(earlier, given)
    bias = Where(seen, nothing, lowest)"""


def decoder(positions=32):
    text, weights = _START, {"table": floats(WORDS, WIDTH)}
    for n in range(LAYERS):
        text += _NORM.format(x=f"x{n}", y=f"norm{n}")
        text += "".join(_HEADS.format(x=f"norm{n}", y=f"{name}{n}") for name in "qkv")
        text += _ROTATE.format(x=f"q{n}") + _ROTATE.format(x=f"k{n}")
        text += _CACHE.format(n=n, part="key", x=f"k{n}_placed") + _CACHE.format(n=n, part="value", x=f"v{n}")
        text += _REST.format(n=n, after=n + 1)
        shapes = dict.fromkeys(["q", "out"], (WIDTH, WIDTH)) | dict.fromkeys("kv", (WIDTH, GROUPS * DEPTH))
        shapes |= dict.fromkeys(["gate", "up"], (WIDTH, 160)) | {"down": (160, WIDTH)}
        for name, shape in shapes.items():
            weights[f"{name}{n}_weight"] = floats(*shape, seed=len(weights)) / np.float32(shape[0] ** 0.5)
    text += _NORM.format(x=f"x{LAYERS}", y="final") + "\nlogits = MatMul(final, head)"
    angles = np.tile(np.arange(positions)[:, None] / 100 ** np.linspace(0, 1, DEPTH // 2), 2).astype(np.float32)
    weights |= {"head": weights["table"].T.copy(), "cosines": np.cos(angles), "sines": np.sin(angles)}
    numbers = {"epsilon": 1e-5, "scale": DEPTH**-0.5, "nothing": 0, "lowest": np.finfo(np.float32).min}
    weights |= {name: np.float32(value) for name, value in numbers.items()}
    weights |= {"zero": 0, "one": 1, "two": [2], "last": [-1], "to_column": [-1, 1], "to_rows": [0, 0, -1]}
    weights |= {"to_heads": [0, 0, -1, DEPTH], "repeats": [HEADS // GROUPS, 1, 1], "all_heads": [1, HEADS, -1, DEPTH]}
    pasts = "".join(f", float[1, {GROUPS}, past, {DEPTH}] past_key_values_{name}" for name in CACHES)
    presents = "".join(f", float[1, {GROUPS}, ?, {DEPTH}] present_{name}" for name in CACHES)
    inputs = f"int64[1, tokens] ids, int64[1, total] mask, int64[1, tokens] places{pasts}"
    return parse(f"({inputs}) => (float[1, tokens, {WORDS}] logits{presents}) {{ {text} }}", **weights)


def feed(tokens, past=0):
    end = past + len(tokens)
    return {"ids": np.array([tokens]), "mask": np.ones((1, end), np.int64), "places": np.arange(past, end)[None]}


def advance(session, tokens):
    return session.run(feed(tokens, session.length))["logits"][0]


def expected_logits(tokens, model: onnx.ModelProto | None = None):
    """From one run of ONNX Runtime, without a cache."""
    empty = {f"past_key_values_{name}": np.zeros((1, GROUPS, 0, DEPTH), np.float32) for name in CACHES}
    return onnx_runtime(model or decoder()).run(["logits"], feed(tokens) | empty)[0][0]
