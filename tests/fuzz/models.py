"""Damaged ONNX models and input files."""

import functools
import io
import json
import math

import numpy as np
import onnx

import tilewright as tw
from tests.frontend.onnx.models import floats, parse
from tests.frontend.onnx.node_cases import numeric_cases
from tests.fuzz.mutations import INTEGERS, mutate_bytes, mutate_message, mutate_text
from tilewright.api.arrays import conform_all
from tilewright.api.samples import read_runs
from tilewright.codegen.interface import Port
from tilewright.core.dtypes import DType
from tilewright.frontend.onnx.importer import import_model
from tilewright.graph.nodes import TensorType, Value
from tilewright.graph.verifier import verify_graph
from tilewright.quantize.samples import read_samples
from tilewright.samples.columns import Declared

_BRANCHING = """(float[1,2,6,6] x, bool flag) => (float[] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w)
    b = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a)
    c = Reshape (b, shape)
    y = If (flag) <then_branch = p () => (float[] d) { d = Softmax (c) },
                   else_branch = q () => (float[] e) { e = Relu (c) }>
}"""
_LOOPING = """(float[N,3] x) => (float[] y, float[] z) {
    y, z = Loop (trips, "", x) <body = b (int64 i, bool go, float[] v) => (bool more, float[] next, float[] seen) {
        more = Identity (go)
        next = my.Twice <alpha = 0.5> (v)
        seen = ReduceSum (next)
    }>
}
<domain: "my", opset_import: ["": 21]> Twice <alpha> (a) => (c) {
    b = Add (a, a)
    c = LeakyRelu <alpha: float = @alpha> (b)
}"""
_QUANTIZED = """(float[1,2,4,4] x) => (float[] y) {
    q = QuantizeLinear (x, scale, zero)
    a = DequantizeLinear (q, scale, zero)
    k = DequantizeLinear <axis = 0> (w, scales)
    b = Conv (a, k)
    r = QuantizeLinear (b, scale, zero)
    y = DequantizeLinear (r, scale, zero)
}"""


@functools.cache
def whole_models():
    eighths = {"scale": np.float32(0.125), "zero": np.int8(3), "scales": np.float32([0.5, 0.25])}
    return [
        parse(_BRANCHING, w=floats(1, 2, 3, 3), shape=[1, -1]),
        parse(_LOOPING, trips=3),
        parse(_QUANTIZED, w=np.ones((2, 2, 3, 3), np.int8), **eighths),
    ]


@functools.cache
def _cases_by_operator():
    groups = {}
    for case in numeric_cases().values():
        if case.inputs and case.model.ByteSize() + sum(x.nbytes for x in case.inputs.values()) < 20_000:
            nodes = case.model.graph.node
            groups.setdefault(nodes[0].op_type if len(nodes) == 1 else f"{len(nodes) % 20} nodes", []).append(case)
    return groups


def damaged_model(rng):
    model = onnx.ModelProto.FromString(rng.choice(whole_models()).SerializeToString())
    if rng.random() < 0.4:
        return {"net.onnx": mutate_bytes(model.SerializeToString(), rng)}
    for _ in range(rng.randint(1, 3)):
        mutate_message(model, rng, ["Concat", "Gemm", "If", "Twice", "my"])
    return {"net.onnx": model.SerializeToString()}


def damaged_node(rng):
    """One of ONNX's node tests with a field, shape or operand changed. Integer inputs are stored, to be read."""
    case = rng.choice(rng.choice(list(_cases_by_operator().values())))
    model, inputs = onnx.ModelProto.FromString(case.model.SerializeToString()), dict(case.inputs)
    for _ in range(rng.choice([1, 1, 2])):
        node, name = rng.choice(model.graph.node), rng.choice(list(inputs))
        match rng.randrange(8):
            case 0 | 1 if node.attribute:
                mutate_message(rng.choice(node.attribute), rng)
            case 2:
                inputs[name] = np.resize(inputs[name], [rng.randrange(4) for _ in range(rng.randrange(5))])
            case 3 if inputs[name].size:
                inputs[name] = inputs[name].copy()
                where = rng.choice([slice(None), rng.randrange(inputs[name].size)])
                with np.errstate(over="ignore"):
                    inputs[name].reshape(-1)[where] = np.int64(rng.choice(INTEGERS)).astype(inputs[name].dtype)
            case 4:
                mutate_message(node, rng, [*inputs, rng.choice(list(_cases_by_operator()))])
            case 5:
                model.opset_import[0].version = rng.randrange(1, 30)
            case _:
                inputs[name] = inputs[name][..., : rng.randrange(2)] if inputs[name].ndim else inputs[name][None]
    stored = [name for name, x in inputs.items() if x.dtype.kind == "i" or x.size < 5]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(inputs[name], name) for name in stored)
    for info in model.graph.input:
        info.type.tensor_type.ClearField("shape")
    shapes = {name: x.shape for name, x in inputs.items() if name not in stored}
    return {"net.onnx": model.SerializeToString(), "shapes.json": json.dumps(shapes).encode()}


def _shapes(folder):
    path = folder / "shapes.json"
    return {name: tuple(x) for name, x in json.loads(path.read_text()).items()} if path.exists() else {}


def read_model(folder):
    graph = import_model(folder / "net.onnx", shapes=_shapes(folder))
    verify_graph(graph)
    return graph


def compile_model(folder):
    """What the importer lets through must also pass the rest of the compiler. Huge tensors are slow by right."""
    graph = read_model(folder)
    values = [*graph.outputs, *(value for node in graph.nodes for value in (*node.inputs, *node.outputs))]
    if all(math.prod(value.shape) < 10**6 for value in values):
        tw.compile(folder / "net.onnx", "x86-64-v3", shapes=_shapes(folder)).save(folder / "out")


def damaged_arrays(rng):
    array = np.arange(6).reshape(rng.choice([(2, 3), (1, 2, 3)])).astype(rng.choice(["f4", ">f8", "i8", "u1", "?"]))
    file = io.BytesIO()
    match rng.randrange(5):
        case 0:
            tensor = onnx.numpy_helper.from_array(array.astype("f4"), "x")
            mutate_message(tensor, rng)
            return {"input": tensor.SerializeToString()}
        case 1:
            np.save(file, array)
            head, newline, values = file.getvalue()[10:].partition(b"\n")
            head = mutate_text(head.decode().rstrip(), rng, "'|O' '<U3' '<c8' '<M8' True").encode() + newline
            return {"input": b"\x93NUMPY\1\0" + (len(head) % 2**16).to_bytes(2, "little") + head + values}
        case 2:
            np.save(file, np.asfortranarray(array))
        case _:
            rng.choice([np.savez, np.savez_compressed])(file, x=array)
    whole = file.getvalue()
    kept = rng.choice([0, 0, len(whole) - array.nbytes])  # Damage to a header is nearly always fatal.
    return {"input": whole[:kept] + mutate_bytes(whole[kept:], rng)}


def read_arrays(folder):
    for sample in read_runs([str(folder / "input")], Declared({"x": (2, 3)})).samples:
        conform_all([Port("x", "x", "x", DType.F32, (2, 3))], sample)


def read_calibration(folder):
    list(read_samples(folder / "input", [Value("x", TensorType(DType.F32, (2, 3)))]))
