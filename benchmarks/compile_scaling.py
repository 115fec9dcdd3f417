"""How the time and memory of compiling grow with the number of nodes.

    python -m benchmarks.compile_scaling [--nodes 1000 10000] [--models chain] [--build]

Each figure is from a fresh process: from a model in memory to the saved C++ project, and with `--build` on to a first
run. Time is CPU time. Memory is the growth of that process's peak, without the C++ compiler's.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from tilewright.report.terminal import format_table

WIDTH = 16


class Model:
    def __init__(self):
        self.nodes, self.stored, self.random = [], [], np.random.default_rng(0)

    def add(self, operator, *inputs, **attributes):
        name = f"/block{len(self.nodes) // 10}/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def weights(self, *shape):
        values = self.random.standard_normal(shape, np.float32) / 16
        self.stored.append(numpy_helper.from_array(values, f"weights{len(self.stored)}"))
        return self.stored[-1].name


def chain(m, x):
    """A residual block of convolutions, again and again."""
    y = m.add("Relu", m.add("Conv", x, m.weights(WIDTH, WIDTH, 3, 3), m.weights(WIDTH), pads=[1] * 4))
    return m.add("Tanh", m.add("Add", x, m.add("Conv", y, m.weights(WIDTH, WIDTH, 1, 1))))


def attention(m, x):
    queries, keys, values = (m.add("MatMul", x, m.weights(WIDTH, WIDTH)) for _ in range(3))
    scores = m.add("MatMul", queries, m.add("Transpose", keys, perm=[0, 1, 3, 2]))
    mixed = m.add("Add", x, m.add("MatMul", m.add("Softmax", scores), values))
    return m.add("LayerNormalization", mixed, m.weights(WIDTH), m.weights(WIDTH))


def skips(m, x):
    """Each block also reads one from half as deep, so that half of all results are alive at once."""
    earlier = m.nodes[len(m.nodes) // 6 * 3 + 2].output[0] if m.nodes else x
    return m.add("Tanh", m.add("Add", m.add("MatMul", x, m.weights(WIDTH, WIDTH)), earlier))


def unrolled(m, x):
    """A step of a recurrent network that reads its own row of the input. One Concat joins the results of all steps."""
    step = len(m.nodes) // 4
    m.stored.append(numpy_helper.from_array(np.array([step % 8]), f"row{step}"))
    row = m.add("Gather", "input", f"row{step}", axis=2)
    return m.add("Tanh", m.add("Add", row, m.add("MatMul", x if step else row, m.weights(WIDTH, WIDTH))))


BLOCKS = {block.__name__: block for block in (chain, attention, skips, unrolled)}


def make_model(name, nodes):
    m, x = Model(), "input"
    while len(m.nodes) < nodes:
        x = BLOCKS[name](m, x)
    rows = 8
    if name == "unrolled":
        steps = [node.output[0] for node in m.nodes if node.op_type == "Tanh"]
        x, rows = m.add("Concat", *steps, axis=2), len(steps)
    shapes = {"input": (1, WIDTH, 8, WIDTH), x: (1, WIDTH, rows, WIDTH)}
    ends = [[helper.make_tensor_value_info(end, TensorProto.FLOAT, shape)] for end, shape in shapes.items()]
    graph = helper.make_graph(m.nodes, name, *ends, m.stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def _usage():
    own, compiler = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([own.ru_utime + own.ru_stime + compiler.ru_utime + compiler.ru_stime, own.ru_maxrss / 1024])


def measure(name, nodes, build):
    """Seconds and MiB."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE"] = f"{folder}/cache"
        tw.compile(make_model(name, 1)).save(f"{folder}/first")  # so that importing is not counted
        model = make_model(name, nodes)
        before = _usage()
        compiled = tw.compile(model)
        compiled.save(f"{folder}/model")
        if build:
            compiled.run({"input": np.zeros((1, WIDTH, 8, WIDTH), np.float32)})
        return _usage() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--models", choices=BLOCKS, nargs="+", default=list(BLOCKS))
    parser.add_argument("--build", action="store_true", help="also compile the C++ and run it")
    arguments = parser.parse_args()
    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in arguments.models:
            for nodes in arguments.nodes:
                figures = pool.submit(measure, name, nodes, arguments.build).result()
                rows.append((name, f"{nodes:,}", *(f"{x:.2f}" for x in (*figures, *(1000 * figures / nodes)))))
    print(format_table(("model", "nodes", "seconds", "MiB", "s per 1,000", "MiB per 1,000"), rows, range(1, 6)))


if __name__ == "__main__":
    main()
