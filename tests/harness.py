"""Runs generated code twice, on a workspace of exactly the reported size, full of junk, between guards."""

import numpy as np
import onnx

import tilewright as tw
from tilewright.api.compiler import from_function, from_graph
from tilewright.graph.nodes import Graph
from tilewright.hardware.load import load_target
from tilewright.pipeline import Options
from tilewright.toolchain.native import aligned_bytes
from tilewright.tree.nodes import Function

GUARD = 256
GUARD_BYTE = 0xA5


def build(source, target="host", **options):
    """Compiles a `Graph`, a tree `Function` (as it is), ONNX text, or whatever `tw.compile` takes."""
    if isinstance(source, Graph):
        cxx = options.pop("cxx", None)
        return from_graph(source, Options(load_target(target), verify=True, **options), cxx=cxx)
    if isinstance(source, Function):
        cxx, options = options.pop("cxx", None), {"float_mode": "exact", "schedule": "none", **options}
        return from_function(source, Options(load_target(target), verify=True, **options), cxx=cxx)
    if isinstance(source, str) and "=>" in source:
        source = onnx.parser.parse_model(source)
    return tw.compile(source, target, **options)


def _guarded(size, junk, shift=0):
    memory = aligned_bytes(size + 2 * GUARD + shift)[shift:]
    memory[:] = GUARD_BYTE
    memory[GUARD : GUARD + size] = junk
    return memory


def _inside(memory, like):
    return memory[GUARD:-GUARD].view(like.dtype).reshape(like.shape)


def run_guarded(model, inputs):
    """The outputs, as `model.run` gives them. Inputs and outputs have only their natural alignment."""
    interface, runs = model.interface, []
    arrays, outputs = model.native().tensors(given := model.arguments(inputs))
    for junk in (0xFF, 0x3C):
        workspace = _guarded(interface.workspace_for(given), junk)
        memories = [_guarded(x.nbytes, junk, x.itemsize) for x in (*arrays, *outputs)]
        tensors = list(map(_inside, memories, (*arrays, *outputs)))
        for tensor, array in zip(tensors, arrays, strict=False):
            tensor[...] = array
        model.native().run_into(tensors[: len(arrays)], tensors[len(arrays) :], workspace.ctypes.data + GUARD)
        for memory in (workspace, *memories):
            assert (memory[:GUARD] == GUARD_BYTE).all() and (memory[-GUARD:] == GUARD_BYTE).all(), "wrote out of bounds"
        assert all(x.tobytes() == y.tobytes() for x, y in zip(tensors, arrays, strict=False)), "changed an input"
        runs.append([tensor.copy() for tensor in tensors[len(arrays) :]])
    for port, first, second in zip(interface.outputs, *runs, strict=True):
        assert first.tobytes() == second.tobytes(), f"{port.name} depends on what was in memory before the run"
    return model.results(runs[0])


def compile_and_run(source, inputs, target="host", **options):
    """`inputs` by name. They also pin the shapes, for sources that `tw.compile` takes."""
    pins = {} if isinstance(source, Graph | Function) else {"inputs": inputs}
    return run_guarded(build(source, target, **pins, **options), inputs)


def source_of(model):
    return model.project.source.text


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of the largest finite expected magnitude, with the same type, shape, NaNs and infinities."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
