"""Damaged TensorFlow Lite models."""

import tilewright as tw
from tests.frontend.tflite.cases import CASES, add_case
from tests.frontend.tflite.models import Graph
from tests.fuzz.mutations import mutate_bytes
from tilewright.frontend.tflite.importer import import_tflite
from tilewright.graph.verifier import verify_graph

_INTEGERS = (-(2**31), -2, -1, 0, 1, 2, 3, 5, 100, 2**16, 2**31 - 1)
_SCALES = (0.0, -1.0, 1e-38, 1e-9, 1e6, 3e38, float("inf"), float("nan"))


def _case(rng):
    return add_case(Graph(rng.getrandbits(32)), *rng.choice(list(CASES)))


def damaged_file(rng):
    return {"net.tflite": mutate_bytes(_case(rng).contents(), rng)}


def damaged_operator(rng):
    """A valid FlatBuffer in which an option, a shape, a type, a scale, an operand or a constant is changed."""
    g = _case(rng)
    for _ in range(rng.choice([1, 1, 2])):
        graph = rng.choice(g.file.subgraphs)
        operator, tensor = rng.choice(graph.operators), rng.choice(graph.tensors)
        match rng.randrange(9):
            case 0 | 1 if operator.builtinOptions:
                _change_option(operator.builtinOptions, rng)
            case 2 if tensor.quantization:
                tensor.quantization.scale = [rng.choice(_SCALES)] * rng.choice([1, 1, 3])
                tensor.quantization.quantizedDimension = rng.choice(_INTEGERS)
            case 3 if tensor.quantization:
                tensor.quantization.zeroPoint = [rng.choice(_INTEGERS)]
            case 4:
                tensor.type = rng.choice([0, 1, 2, 3, 4, 5, 6, 7, 9, 13, 17, 99])
            case 5:
                _change_list(
                    operator.inputs if rng.random() < 0.7 else operator.outputs, range(-1, len(graph.tensors)), rng
                )
            case 6 if tensor.buffer and tensor.type == 2 and _holds_words(g.file.buffers[tensor.buffer].data):
                (values := g.file.buffers[tensor.buffer].data.view("<i4").copy())[rng.randrange(values.size)] = (
                    rng.choice(_INTEGERS)
                )
                g.file.buffers[tensor.buffer].data = values.view("u1")
            case 7:
                tensor.isVariable, tensor.quantization = rng.choice([(True, tensor.quantization), (False, None)])
            case _:
                _change_list(tensor.shape, (0, 1, 1, 2, 3, 7, 2**31 - 1), rng)
    return {"net.tflite": g.contents()}


def _holds_words(data):
    """An earlier change may have given the tensor its type."""
    return data is not None and len(data) > 0 and len(data) % 4 == 0


def _change_option(options, rng):
    if numbers := [name for name, value in vars(options).items() if isinstance(value, int | float)]:
        name = rng.choice(numbers)
        is_byte = name in ("padding", "mode", "weightsFormat") or name.endswith(("Function", "Type"))
        choices = {float: _SCALES, bool: (False, True)}.get(type(getattr(type(options)(), name)), _INTEGERS)
        setattr(options, name, rng.choice(range(-1, 7) if is_byte else choices))


def _change_list(entries, choices, rng):
    place = rng.randint(0, len(entries))
    entries[place : place + rng.choice([0, 1, 1])] = rng.choice([[], [rng.choice(choices)], [rng.choice(choices)]])


def read_model(folder):
    verify_graph(import_tflite(folder / "net.tflite"))


def compile_model(folder):
    return tw.compile(folder / "net.tflite").project
