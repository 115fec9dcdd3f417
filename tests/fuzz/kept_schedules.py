"""The schedules that builds of small models keep, with an edit or a slip in them."""

import functools
import re

import numpy as np

import tilewright as tw
from tests.frontend.onnx.models import floats, parse
from tests.fuzz.mutations import mutate_text
from tilewright.tree.interpreter import run_program

_CONVOLUTIONS = """(float[1, 2, 5, 4] x) => (float[1, 3, ?, ?] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w)  b = Relu(a)  y = MaxPool<kernel_shape = [2, 2]>(b)
}"""
_PRODUCTS = "(float[5, 6] x) => (float[5, 9] y) { a = MatMul(x, w)  y = Softmax(a) }"
_INTEGERS = "(uint8[5, 12] x) => (int32[5, 9] y) { y = MatMulInteger(x, w) }"
_ATTENTION = """(float[9, 101] x) => (float[9, 3] y) <int64[2] starts = {0, 0}, int64[2] ends = {9, 3}> {
    q = Slice(x, starts, ends)  a = MatMul(q, w)  b = Add(a, x)  p = Softmax(b)  v = Transpose(w)  y = MatMul(p, v)
}"""
BUILDS = [
    (text, target)
    for text in (_CONVOLUTIONS, _PRODUCTS, _INTEGERS)
    for target in ("x86-64-v3", "aarch64", "cortex-m4", "hexagon-v66")
] + [(_ATTENTION, "x86-64-v3")]


@functools.cache
def _build(number):
    """The model, its input, its schedule and its result."""
    text, target = BUILDS[number]
    random = np.random.default_rng(0)
    x, w = {
        _CONVOLUTIONS: (floats(1, 2, 5, 4), floats(3, 2, 3, 3)),
        _PRODUCTS: (floats(5, 6), floats(6, 9)),
        _ATTENTION: (floats(9, 101), floats(3, 101)),
        _INTEGERS: (random.integers(0, 256, (5, 12), np.uint8), random.integers(-128, 128, (12, 9), np.int8)),
    }[text]
    compiled = tw.compile(model := parse(text, w=w), target)
    return model, x, compiled.schedule, compiled.evaluate({"x": x})["y"]


def _edited(text, rng):
    """One step is dropped, repeated or moved, or takes another number or a name from the same file."""
    lines = text.split("\n")
    places = [n for n, line in enumerate(lines) if line.startswith(" ")]
    place = rng.choice(places)
    match rng.randrange(6):
        case 0:
            del lines[place]
        case 1:
            lines.insert(rng.choice(places), lines[place])
        case 2:
            lines.insert(rng.choice(places), lines.pop(place))
        case _ if tokens := list(re.finditer(r"'\w+'|\b\d+|True|False", lines[place])):
            token = rng.choice(tokens)
            alike = re.findall(r"'\w+'", text) if "'" in token[0] else ["True", "False"]
            new = str(rng.randrange(10)) if token[0].isdigit() else rng.choice(alike)
            lines[place] = lines[place][: token.start()] + new + lines[place][token.end() :]
    return "\n".join(lines)


def damaged_schedule(rng):
    number = rng.randrange(len(BUILDS))
    text = _build(number)[2]
    text = _edited(text, rng) if rng.random() < 0.75 else mutate_text(text, rng)
    return {"build": b"%d" % number, "net.schedule": text.encode()}


def read_schedule(folder):
    """One that is accepted must also print, and give the model's result."""
    number = int((folder / "build").read_text())
    model, x, _, expected = _build(number)
    compiled = tw.compile(model, BUILDS[number][1], schedule=folder / "net.schedule")
    assert compiled.project.files
    (found,) = run_program(compiled.compilation.program, [x])
    np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=0, atol=1e-4)
