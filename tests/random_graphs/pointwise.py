"""Steps that add elementwise work, or control flow around it."""

import numpy as np
from onnx import TensorProto, helper

from tests.random_graphs.case import require
from tests.random_graphs.draw import broadcasts

NUMERIC = ("float16", "float32", "float32", "float64", "int8", "uint8", "int16", "int32", "int32", "int64", "uint32")


def activation(draw, x):
    require(x.dtype.kind == "f")

    def number(value):
        return draw.constant(value, x.dtype)

    match draw.randrange(10):
        case 0:
            return draw.add("Clip", x, *draw.choice([(number(0), number(6)), (None, number(0.5)), (number(-1),)]))
        case 1:
            return draw.add("Mul", x, draw.add(draw.choice(["Sigmoid", "Tanh"]), x))
        case 2 if x.dtype == np.float32:
            gate = draw.add("Add", draw.add("Erf", draw.add("Div", x, number(2**0.5))), number(1))
            return draw.add("Mul", draw.add("Mul", x, gate), number(0.5))
        case 3 if x.dtype == np.float32:
            newer = ["HardSwish"] * (draw.case.opset >= 14) + ["Gelu", "Mish"] * (draw.case.opset >= 20)
            return draw.add(draw.choice(["HardSigmoid", "Elu", "Selu", "Softplus", "Softsign", *newer]), x)
        case 4:
            return draw.add("PRelu", x, draw.weights([n if draw.chance(0.4) else 1 for n in x.shape], x.dtype))
        case 5 | 6:
            return draw.add(draw.choice(["LeakyRelu", "Sigmoid", "Tanh"]), x)
    return draw.add("Relu", x)


def function(draw, x):
    require(x.dtype.kind in "fi")
    if x.dtype.kind == "i" or draw.chance(0.2):
        return draw.add(draw.choice(["Abs", "Neg"]), x)
    if not x.tolerance and draw.chance(0.4):
        return draw.add(draw.choice(["Floor", "Ceil", "Round", "Sign"]), x)
    if draw.chance(0.5):
        require(np.abs(x.array).max() < 5)
        return draw.add(draw.choice(["Exp", "Sin", "Cos", "Atan"]), x)
    away_from_zero = draw.add("Add", draw.add("Abs", x), draw.constant(0.5, x.dtype))
    return draw.add(draw.choice(["Sqrt", "Log", "Reciprocal"]), away_from_zero)


def arithmetic(draw, x):
    if x.dtype.kind == "b":
        return draw.add(draw.choice(["And", "Or", "Xor"]), x, draw.partner(x))
    require(x.dtype.itemsize >= 4 or x.dtype.kind == "f" or draw.case.opset >= 14)
    if draw.chance(0.15):
        operator = "Div" if x.dtype.kind == "f" else draw.choice(["Div", "Mod"])
        divisor = np.abs(draw.values([n if draw.chance(0.5) else 1 for n in x.shape], x.dtype)) + 1
        return draw.add(operator, x, draw.case.tensor(divisor, is_constant=draw.chance(0.6)))
    bitwise = ["BitwiseAnd", "BitwiseXor"] * (x.dtype.kind != "f" and draw.case.opset >= 18)
    operator = draw.choice(["Add", "Add", "Sub", "Mul", "Mul", "Min", "Max", *bitwise])
    return draw.add(operator, *draw.sample([x, draw.partner(x)], 2))


def selection(draw, x):
    require(x.dtype.kind != "b")
    key = x if not x.tolerance else draw.input(x.shape[draw.randint(0, x.rank) :], np.float32)
    other = draw.partner(key)
    require(not other.tolerance and broadcasts(x, other))
    mask = draw.add(draw.choice(["Less", "GreaterOrEqual", "Equal"]), key, other)
    mask = draw.add("Not", mask) if draw.chance(0.2) else mask
    if draw.chance(0.15):
        return mask
    return draw.add(
        "Where",
        mask,
        *draw.sample([x, draw.weights([], x.dtype) if draw.chance(0.5) else draw.input(x.shape, x.dtype)], 2),
    )


def conversion(draw, x):
    target = np.dtype(draw.choice([*NUMERIC, "bool"]))
    if x.dtype.kind == "f" and target.kind != "f":
        # ONNX leaves a float that is out of range undefined.
        require(not x.tolerance and np.abs(x.array).max() < 100 and (target.kind != "u" or x.array.min() >= 0))
    return draw.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(target))


def quantization(draw, x):
    # The reference has these from opset 19. A scale that is a power of two leaves one right answer.
    require(draw.case.opset >= 19 and not x.tolerance)
    scale = draw.constant(2.0 ** -draw.randint(2, 6), np.float32)
    if x.dtype == np.float32:
        zero_point = draw.constant(draw.randrange(100), draw.choice([np.int8, np.uint8]))
        x = draw.add("QuantizeLinear", x, scale, zero_point)
    require(x.dtype in (np.int8, np.uint8))
    return draw.add("DequantizeLinear", x, scale, draw.constant(draw.randrange(100), x.dtype))


def branch(draw, x):
    require(x.dtype == np.float32)
    bodies = {}
    for side in ("then_branch", "else_branch"):
        name, other = f"{x.name}_{len(draw.case.tensors)}_{side}", draw.weights(x.shape[-1:], x.dtype)
        nodes = [
            helper.make_node(draw.choice(["Add", "Mul", "Max"]), [x.name, other.name], [f"{name}_inner"]),
            helper.make_node(draw.choice(["Relu", "Tanh", "Identity"]), [f"{name}_inner"], [name]),
        ]
        bodies[side] = helper.make_graph(nodes, side, [], [x.info(name)])
    return draw.add("If", draw.case.tensor(draw.chance(0.5), is_constant=draw.chance(0.2)), **bodies)


def loop(draw, x):
    require(x.dtype == np.float32 and x.rank >= 1 and x.shape[-1] < 100)
    step, going, still, state, mixed, new = (f"{x.name}_{len(draw.case.tensors)}_{role}" for role in "igcsmn")
    weights = draw.weights(x.shape[-1:] * 2, x.dtype, x.shape[-1] ** -0.5)
    nodes = [
        helper.make_node("Identity", [going], [still]),
        helper.make_node("MatMul", [state, weights.name], [mixed]),
        helper.make_node("Tanh", [mixed], [new]),
    ]
    counter = helper.make_tensor_value_info(step, TensorProto.INT64, [])
    before, after = (helper.make_tensor_value_info(name, TensorProto.BOOL, []) for name in (going, still))
    body = helper.make_graph(nodes, "body", [counter, before, x.info(state)], [after, x.info(new)])
    count = draw.case.tensor(np.int64(draw.randrange(4)), is_constant=draw.chance(0.5))
    return draw.add("Loop", count, draw.constant(True, bool), x, body=body)
