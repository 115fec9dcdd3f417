"""What is checked and timed. Weights and inputs are seeded, so nothing is downloaded."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx

from benchmarks.gpu import peers
from benchmarks.models import convolutional, sequence
from benchmarks.models.network import Network

SOLVERS = ("cholesky", "lu", "ludcmp", "trisolv", "gramschmidt")


@dataclass(frozen=True)
class Case:
    compiled: object
    inputs: dict
    tolerance: float
    """The largest error, as a share of the largest result."""
    peer: Callable | None = None
    """PyTorch's version. It takes the inputs and the weights as tensors by name, and gives the results by name."""
    weights: dict = field(default_factory=dict)
    on_processor: Callable | None = None
    """Compiles it for this machine. Where there is this, its results are the reference."""


def product(compile, small, dtype, float_mode="fast"):
    n, kind = 96 if small else 4096, "float16" if dtype is np.float16 else "float"
    graph = f"product ({kind}[{n},{n}] a, {kind}[{n},{n}] b) => ({kind}[{n},{n}] c) {{ c = MatMul(a, b) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    a, b = np.random.default_rng(0).standard_normal((2, n, n), np.float32).astype(dtype)
    tolerance = 1e-4 if (dtype, float_mode) == (np.float32, "fast") else 3e-3
    return Case(compile(model, float_mode=float_mode), {"a": a, "b": b}, tolerance, peers.product)


def _network(compile, model, sample, peer):
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    return Case(compile(model, inputs={"input": sample}), {"input": sample}, 1e-3, peer, weights)


def resnet18(compile, small):
    image = np.random.default_rng(0).standard_normal((1, 3, *[64 if small else 224] * 2), np.float32)
    return _network(compile, convolutional.resnet_in(Network("resnet18", image), 18), image, peers.resnet18)


def minilm(compile, small):
    tokens, blocks = (16, 1) if small else (128, 6)
    ids = sequence.token_ids(np.random.default_rng(0), tokens)
    return _network(compile, sequence.text_encoder(tokens, blocks=blocks), ids, partial(peers.minilm, blocks=blocks))


def polybench(kernel, compile, small):
    size = "MINI" if small else "LARGE"
    macros = re.search(rf"(?s)ifdef {size}_DATASET(.*?)endif", kernel.path.with_suffix(".h").read_text())[1]
    sizes = {name.lower(): int(value) for name, value in re.findall(r"define (\w+) (\d+)", macros)}
    # Columns beyond the number of rows would be normalized rounding errors.
    swapped = {"M": str(sizes["n"]), "N": str(sizes["m"])} if kernel.name == "gramschmidt" else {}
    sizes |= {name.lower(): int(value) for name, value in swapped.items()}
    options = {"defines": {f"{size}_DATASET": None, **swapped}, "include_dirs": [kernel.utilities], "consts": sizes}
    options["float_mode"] = "fast"  # cuBLAS reorders sums too.
    model, random = compile(kernel.path, **options), np.random.default_rng(0)
    inputs = {x.name: _argument(kernel.name, x.shape, x.dtype.numpy, random) for x in model.interface.inputs}
    tolerance = 1e-4 if kernel.dtype is np.float32 else 1e-8
    on_processor = partial(compile, kernel.path, target="host", **options)
    return Case(model, inputs, tolerance, peers.POLYBENCH.get(kernel.name), on_processor=on_processor)


def _argument(name, shape, dtype, random):
    """Values with which the solvers are stable."""
    if np.dtype(dtype).kind != "f":
        return random.integers(0, 4 if len(shape) < 2 else 100, shape).astype(dtype)
    values = np.asarray(random.uniform(0.5, 1.5, shape))
    if name in SOLVERS and len(shape) == 2:
        values = (values + values.T if shape[0] == shape[1] else values) + 4 * max(shape) * np.eye(*shape)
    return (values / (4 * math.prod(shape)) if name == "durbin" else values).astype(dtype)


MODELS = {
    "product-f32": partial(product, dtype=np.float32),
    "product-tf32": partial(product, dtype=np.float32, float_mode="fastest"),
    "product-f16": partial(product, dtype=np.float16),
    "resnet18": resnet18,
    "minilm": minilm,
}
