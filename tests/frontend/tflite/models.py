"""Writes .tflite files, and runs them on TFLite Micro and LiteRT."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


class Tensor:
    def __init__(self, number, shape, dtype, scale, zero, name):
        self.number, self.shape, self.dtype = number, tuple(shape), np.dtype(dtype)
        self.scale, self.zero, self.name = scale, zero, name


class Graph:
    """A subgraph under construction. The first of a file draws its numbers from `seed`."""

    def __init__(self, seed=0, parent=None):
        self.rng = parent.rng if parent else np.random.default_rng(seed)
        self.file = parent.file if parent else schema.ModelT()
        if parent is None:
            self.file.version, self.file.subgraphs = 3, []
            self.file.buffers, self.file.operatorCodes = [schema.BufferT()], []
        self.table, self.number = schema.SubGraphT(), len(self.file.subgraphs)
        self.table.tensors, self.table.operators, self.table.inputs, self.table.outputs = [], [], [], []
        self.file.subgraphs.append(self.table)
        self.draws, self.outputs, self.label = {}, [], "t"

    def integer(self, low, high):
        """Both ends are included."""
        return int(self.rng.integers(low, high + 1))

    def pick(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def shape(self, rank=None, most=6):
        return tuple(self.integer(1, most) for _ in range(self.integer(1, 4) if rank is None else rank))

    def grid(self, dtype, reach=4.0):
        """A scale and a zero point under which the integers span about `reach` on each side."""
        if np.dtype(dtype).name not in ("int8", "int16"):
            return None, 0
        scale = float(np.float32(reach * self.rng.uniform(0.7, 1.4) / np.iinfo(dtype).max))
        return scale, self.integer(-60, 60) if np.dtype(dtype) == np.int8 else 0

    def tensor(self, shape, dtype, grid=(None, 0), data=None, axis=0, variable=False, element_type=None):
        table, (scale, zero) = schema.TensorT(), grid
        table.name, table.shape = f"{self.label}_{len(self.table.tensors)}", [int(n) for n in shape]
        table.type = getattr(schema.TensorType, element_type or np.dtype(dtype).name.upper())
        table.isVariable = variable
        if scale is not None:
            table.quantization = schema.QuantizationParametersT()
            table.quantization.scale = np.ravel(scale).astype(np.float32)
            table.quantization.zeroPoint = np.full(np.size(scale), zero, np.int64)
            table.quantization.quantizedDimension = axis
        if data is not None:
            table.buffer = len(self.file.buffers)
            self.file.buffers.append(schema.BufferT())
            self.file.buffers[-1].data = np.frombuffer(np.asarray(data, dtype).tobytes(), np.uint8)
        self.table.tensors.append(table)
        return Tensor(len(self.table.tensors) - 1, shape, dtype, scale, zero, table.name)

    def constant(self, data, dtype="int32", grid=(None, 0), axis=0):
        return self.tensor(np.shape(data), dtype, grid, data, axis)

    def values(self, shape, dtype, low=None, high=None):
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            return self.rng.uniform(-4 if low is None else low, 4 if high is None else high, shape).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.7)
        limits = np.iinfo(dtype if dtype.itemsize < 4 else np.int16)
        low, high = limits.min if low is None else low, limits.max if high is None else high
        return np.asarray(self.rng.integers(low, high + 1, shape)).astype(dtype)

    def input(self, shape, dtype, grid=None, low=None, high=None):
        tensor = self.tensor(shape, dtype, grid or self.grid(dtype))
        self.table.inputs.append(tensor.number)
        self.draws[tensor.name] = lambda: self.values(shape, dtype, low, high)
        return tensor

    def like(self, x, shape=None):
        return self.tensor(x.shape if shape is None else shape, x.dtype, (x.scale, x.zero))

    def result(self, shape, dtype, reach=4.0):
        return self.tensor(shape, dtype, self.grid(dtype, reach))

    def add(self, name, inputs, outputs, options=None, custom=None, **fields):
        """Appends an operator, and returns its outputs. `options` names its table of options, without `Options`."""
        code, table = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name if custom is None else "CUSTOM")
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        if custom is not None:
            code.customCode, table.customOptions = name, list(custom)
        table.opcodeIndex = len(self.file.operatorCodes)
        self.file.operatorCodes.append(code)
        table.inputs = [-1 if x is None else x.number for x in inputs]
        table.outputs = [x.number for x in (outputs if isinstance(outputs, list) else [outputs])]
        if options:
            table.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            table.builtinOptions = getattr(schema, f"{options}OptionsT")()
            for field, value in fields.items():
                assert hasattr(table.builtinOptions, field), field
                setattr(table.builtinOptions, field, value)
        self.table.operators.append(table)
        return outputs

    def output(self, tensors):
        for tensor in tensors if isinstance(tensors, list) else [tensors]:
            self.table.outputs.append(tensor.number)
            self.outputs.append(tensor.name)
        return self

    def sample(self):
        return {name: draw() for name, draw in self.draws.items()}

    def contents(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.file.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, path):
        path.write_bytes(self.contents())
        return path


def run_micro(contents, samples):
    """The outputs of TFLite Micro for each sample of one session, as lists in the model's order."""
    from tflite_micro.python.tflite_micro import runtime

    interpreter, results = runtime.Interpreter.from_bytes(contents, arena_size=1 << 23), []
    count = schema.Model.GetRootAs(contents).Subgraphs(0).OutputsLength()
    for sample in samples:
        for number, array in enumerate(sample.values()):
            interpreter.set_input(array, number)
        interpreter.invoke()
        results.append([interpreter.get_output(number).copy() for number in range(count)])
    return results


def run_litert(contents, samples):
    """The same from LiteRT's reference kernels."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(model_content=contents, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    results = []
    for sample in samples:
        for detail, array in zip(interpreter.get_input_details(), sample.values(), strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        results.append([interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details()])
    return results
