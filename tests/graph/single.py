"""Runs one operation's statements in the tree's interpreter."""

from tilewright.core.dtypes import DType
from tilewright.graph.nodes import Formulaic, TensorType
from tilewright.tree.interpreter import run_function
from tilewright.tree.nodes import Buffer, Function
from tilewright.tree.verifier import verify_function


def interpreted(op, arrays):
    (result,) = op.infer(*map(TensorType.of, arrays))
    inputs = [Buffer(f"input{p}", DType.of(array.dtype), array.shape) for p, array in enumerate(arrays)]
    output = Buffer("output", result.dtype, result.shape)
    body = op.formula(inputs, result).nest(output) if isinstance(op, Formulaic) else op.statements(inputs, [output])
    function = Function("operation", (*inputs, output), body)
    verify_function(function)
    return run_function(function, {buffer.name: array for buffer, array in zip(inputs, arrays, strict=True)})["output"]
