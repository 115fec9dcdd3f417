"""Mappings as steps: what they compile to, and the schedules that they leave."""

import json
import random
import re

import numpy as np
import onnx
import onnx.parser
import pytest

import tilewright as tw
from tilewright.tree.interpreter import run_program

BOARD = """\
version: 1
name: board
cores: 2
memories:
  - {name: DRAM, kind: main, read_bandwidth: 8, write_bandwidth: 8, latency: 100}
  - {name: SRAM, kind: scratchpad, size: 64 KiB, read_bandwidth: 64, write_bandwidth: 64, double_buffered: true}
vector: {bytes: 16, registers: 32}
toolchain: {}
"""
PRODUCT = {"C": "C[m, n] += A[m, k] * B[k, n]"}
CHAIN = PRODUCT | {"X": "X[m, n] = tanh(C[m, n])", "E": "E[m, j] += X[m, n] * D[n, j]"}
WORKLOADS = {
    "product": (PRODUCT, ["C"], lambda A, B: {"C": A @ B}),
    "chain": (CHAIN, ["E"], lambda A, B, D: {"E": np.tanh(A @ B) @ D}),
    "two results": (CHAIN, ["C", "E"], lambda A, B, D: {"C": A @ B, "E": np.tanh(A @ B) @ D}),
    "halos": (
        {"T": "T[q, n] += A[q, k] * B[k, n]", "O": "O[m, n] += T[m + r, n] * W[r]"},
        ["O"],
        lambda A, B, W: {"O": sum(W[r] * (A @ B)[r : len(A) - 2 + r] for r in range(3))},
    ),
    "overlapping sums": (
        {"O": "O[m + r] += A[m] * W[r]"},
        ["O"],
        lambda A, W: {"O": np.convolve(A, W)},
    ),
}


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    path = tmp_path_factory.mktemp("targets") / "board.yaml"
    path.write_text(BOARD)
    return path


def write(folder, statements, sizes, mapping, outputs=()):
    lines = [{name: text} for name, text in statements.items()]
    workload = {"dimensions": sizes, "statements": lines, "outputs": list(outputs)}
    (folder / "work.yaml").write_text(json.dumps({"version": 1, "workload": workload, "mapping": mapping}, indent=1))
    return folder / "work.yaml"


def tile(level, **sizes):
    return {"temporal": level, "loops": {name: f"by {size}" for name, size in sizes.items()}}


def random_inputs(model):
    rng = np.random.default_rng(0)
    return {x.name: rng.normal(size=x.shape).astype(np.float32) / 2 for x in model.interface.inputs}


def random_nest(rng, statements, levels, outputs, lanes=True):
    """Tiles at the first few `levels`, and then a scope, or the rest of one statement's tiles."""
    names = list(statements)
    own = [list(dict.fromkeys(re.findall(r"\b[a-z]\b", statements[name]))) for name in names]
    if len(names) == 1:
        nodes = [tile(x, **{y: rng.randint(2, 7) for y in rng.sample(own[0], len(own[0]))}) for x in levels[:-1]]
        inner = re.findall(r"\b[a-z]\b", statements[names[0]].split("]")[0])[-1]
        last = tile(
            levels[-1], **{y: rng.randint(1, 3) * (1 + 3 * (y == inner)) for y in rng.sample(own[0], len(own[0]))}
        )
        rest = tile("registers", **{y: 4 if y == inner and lanes else 1 for y in own[0]})
        return [*nodes, last, rest, {"spatial": "registers", "lanes": {inner: "by 1"}}, {"op": names[0]}]
    depth = rng.randint(0, len(levels))
    shared = [x for x in own[-1] if all(x in y for name, y in zip(names, own, strict=True) if name in outputs)]
    nodes = [tile(x, **{y: rng.randint(1, 7) for y in shared if rng.random() < 0.6}) for x in levels[:depth]]
    cut, inside = rng.randint(1, len(names) - 1), levels[max(0, depth - 1) :]
    parts = [{name: statements[name] for name in part} for part in (names[:cut], names[cut:])]
    kind = rng.choice(["sequential", "shared", "pipelined"])
    lanes = lanes and kind != "pipelined"
    children = [{"nest": random_nest(rng, part, inside, [*outputs, list(part)[-1]], lanes)} for part in parts]
    return [*nodes, {"scope": kind, "children": children}]


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.tools
def test_a_random_mapping_gives_numpys_result_and_its_schedule_the_same_program(seed, board, tmp_path):
    rng = random.Random(seed)
    statements, outputs, reference = list(WORKLOADS.values())[seed % len(WORKLOADS)]
    sizes = {name: rng.randint(3, 11) for name in "mnkj"}
    mapping = random_nest(rng, statements, ["DRAM", "SRAM"], outputs, lanes="O[m + r]" not in str(statements))
    board.with_name("wide.yaml").write_text(BOARD.replace("cores: 2", "cores: 4").replace("32}", "256}"))
    path = write(tmp_path, statements, sizes | {"r": 3, "q": sizes["m"] + 2}, mapping, outputs)
    options = {"target": board.with_name("wide.yaml"), "threads": rng.randint(1, 2)}
    model = tw.compile(path, **options)
    inputs, program = random_inputs(model), model.compilation.program
    for port, result in zip(model.interface.outputs, run_program(program, list(inputs.values())), strict=True):
        np.testing.assert_allclose(result, reference(**inputs)[port.name], atol=1e-4)
    again = tw.compile(path, schedule=model.schedule, **options)
    assert (again.compilation.program, again.schedule) == (program, model.schedule)


@pytest.mark.parametrize("order", ["mnk", "kmn", "nkm"])
def test_a_scratchpad_level_copies_the_bytes_that_are_predicted(order, board, tmp_path, cli):
    sizes = {"m": 20, "n": 24, "k": 32}
    mapping = [tile("DRAM", **{x: sizes[x] for x in order}), tile("SRAM", m=4, n=8, k=1), tile("registers", m=1, n=4)]
    mapping += [{"spatial": "registers", "lanes": {"n": "by 1"}}, {"op": "C"}]
    path = write(tmp_path, PRODUCT, {"m": 70, "n": 50, "k": 90}, mapping)
    simulated = json.loads(cli("simulate", path, "--target", board, "--json")[1])
    main = simulated["levels"]["DRAM"]["tensors"].values()
    model = tw.compile(path, board)
    inputs, predicted = random_inputs(model), model.report["layers"][0]["predicted"]
    np.testing.assert_allclose(model.run(inputs)["C"], inputs["A"] @ inputs["B"], atol=1e-4)
    assert model.profile(inputs, 0)["dma_bytes"] == predicted["dma_bytes"]
    assert predicted["dma_bytes"] == 4 * sum(tensor["reads"] + tensor["updates"] for tensor in main)
    assert predicted["cycles"] == simulated["cycles"]
    assert re.search(r"Scratch<float, 2, (20, 32|32, 24)> [AB]_staged", source(model))


def source(model):
    text = model.project.files[f"{model.interface.name}.cpp"]
    return text if isinstance(text, str) else text.decode()


def test_a_pipeline_runs_its_stages_an_iteration_apart_on_two_threads(board, tmp_path):
    nests = [[tile("SRAM", m=1, n=1, k=1), {"op": "C"}], [tile("SRAM", m=1, n=1), {"op": "X"}]]
    mapping = [tile("DRAM", m=5), {"scope": "pipelined", "children": [{"nest": nest} for nest in nests]}]
    path = write(tmp_path, {x: CHAIN[x] for x in "CX"}, {"m": 33, "n": 12, "k": 7}, mapping)
    model = tw.compile(path, board, threads=2)
    inputs = random_inputs(model)
    np.testing.assert_allclose(model.run(inputs)["X"], np.tanh(inputs["A"] @ inputs["B"]), atol=1e-5)
    assert "Scratch<float, 2, 5, 12> C" in source(model)
    assert "m1 < 8" in source(model) and "tw::parallel" in source(model)


def test_a_loop_that_cuts_a_result_before_its_reader_has_all_of_it_is_refused(tmp_path):
    statements = {"S": "S[m, n] = exp(A[m, n])", "T": "T[m, n] = S[n, m]"}
    children = [{"nest": [tile("L1", m=1, n=1), {"op": name}]} for name in statements]
    mapping = [tile("DRAM", m=2), {"scope": "sequential", "children": children}]
    with pytest.raises(tw.TilewrightError, match=r"work.yaml:\d+: the loops over m break the dependence of T on S"):
        tw.compile(write(tmp_path, statements, {"m": 6, "n": 6}, mapping, "ST"))


@pytest.mark.parametrize(("level", "meant"), [("DRAN", "DRAM"), ("SRAMM", "SRAM")])
def test_a_mistyped_level_is_refused(level, meant, board, tmp_path):
    mapping = [tile(level if x == meant else x, m=size, n=size, k=size) for x, size in (("DRAM", 2), ("SRAM", 1))]
    with pytest.raises(tw.TilewrightError, match=f"Did you mean '{meant}'"):
        tw.compile(write(tmp_path, PRODUCT, dict.fromkeys("mnk", 4), [*mapping, {"op": "C"}]), board)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        dense (float[50, 40] x) => (float[50, 70] y) { p = Gemm<transB = 1>(x, w)  y = Relu(p) }
    """)
    weights = np.random.default_rng(0).normal(size=(70, 40)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    path = tmp_path_factory.mktemp("dense") / "dense.onnx"
    onnx.save(model, path)
    return path, weights


def test_a_mapped_model_has_a_register_tile_and_a_schedule_that_can_be_edited(dense, tmp_path, cli):
    (path, weights), saved = dense, tmp_path / "mapping.yaml"
    found = json.loads(cli("map", path, "--target", "host", "--effort", 0.1, "-o", saved, "--json")[1])
    model = tw.compile(path, schedule=saved)
    inputs = random_inputs(model)
    np.testing.assert_allclose(model.run(inputs)["y"], np.maximum(inputs["x"] @ weights.T, 0), atol=1e-4)
    assert sum(layer["predicted"]["cycles"] for layer in model.report["layers"]) == found["cycles"]
    assert re.search(r"Vec<float, \d+> sum\[\d+\]", source(model)) and "relayout('w" in model.schedule
    assert tw.compile(path, schedule=model.schedule).project.files == model.project.files
    rolled = re.sub(r"  unroll\(.*\n", "", model.schedule)
    assert "TW_UNROLL" in source(model) and "TW_UNROLL" not in source(tw.compile(path, schedule=rolled))
    with pytest.raises(tw.TilewrightError, match=r"line 4: .* has the dimensions .*=50 .* here, not .*=51"):
        tw.compile(path, schedule=model.schedule.replace("=50", "=51"))


def accumulate(A, B, C):
    for m in range(C.shape[0]):
        for n in range(C.shape[1]):
            for k in range(A.shape[1]):
                C[m, n] += A[m, k] * B[k, n]


def test_a_mapped_nest_adds_to_its_array_and_its_schedule_gives_the_same_code(tmp_path):
    children = [
        {"nest": [tile("DRAM", k=2, n=3), tile("L1", m=1, n=1, k=1), {"op": "C_add"}]},
        {"nest": [tile("L1", m=1, n=1), {"op": "C"}]},
    ]
    saved = tmp_path / "mapping.yaml"
    saved.write_text(json.dumps({"version": 1, "mapping": [{"scope": "sequential", "children": children}]}))
    a, b, c = (np.random.default_rng(0).normal(size=shape) for shape in ((4, 5), (5, 7), (4, 7)))
    inputs = {"A": a, "B": b, "C": c}
    model = tw.compile(accumulate, inputs=inputs, schedule=saved)
    np.testing.assert_allclose(model.run(inputs | {"C": c.copy()})["C"], c + a @ b)
    assert tw.compile(accumulate, inputs=inputs, schedule=model.schedule).project.files == model.project.files
