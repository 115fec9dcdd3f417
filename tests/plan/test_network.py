"""Whole networks on an accelerator: what stays on chip, what it costs, and that it runs."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from benchmarks.models.attention import bert_block
from benchmarks.search import NPU
from tilewright.tree.interpreter import run_program

PRODUCT = "C[m, n] += A[m, k] * B[k, n]"
ARRAY = """\
version: 1
name: array
memories:
  - {name: DRAM}
  - {name: buffer, size: 1 MiB, fanout: {x: 8}}
  - {name: local, size: 64}
"""
BOARD = """\
version: 1
name: board
memories:
  - {name: DRAM, kind: main, read_bandwidth: 2, write_bandwidth: 2, latency: 100}
  - {name: SRAM, kind: scratchpad, size: 24 KiB, read_bandwidth: 64, write_bandwidth: 64, double_buffered: true}
vector: {bytes: 16, registers: 32}
toolchain: {}
"""


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Runs a command on files, of which those that are given as text or as a table are written first."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, target=NPU, status=0, **parts):
        (tmp_path / "target.yaml").write_text(target)
        (tmp_path / "work.yaml").write_text(json.dumps({"version": 1, **parts}, indent=1))
        ended, output, errors = cli(*arguments, *(["work.yaml"] if parts else []), "--target=target.yaml", "--json")
        assert ended == status, errors
        return errors if status else json.loads(output)

    return run


def main_bytes(report):
    return report["levels"]["DRAM"]["moved_bytes"]


def spatial_loops(nodes):
    """Gives the dimensions on each axis of L1's array, for each statement of a mapping."""
    axes = {axis: set(x[axis]) for x in nodes if x.get("spatial") == "L1" for axis in "xy" if axis in x}
    if "op" in nodes[-1]:
        return {nodes[-1]["op"]: axes}
    return {name: axes | own for x in nodes[-1]["children"] for name, own in spatial_loops(x["nest"]).items()}


@pytest.mark.parametrize(
    ("types", "key", "sum_bytes"),
    [
        ({"type": "int8", "types": {"C": "int32"}}, "", 4),
        ({"type": "float16", "types": {"C": "float32"}}, "", 4),
        ({"type": "float32"}, "", 1),
        ({"type": "int8", "types": {"C": "int32"}}, "sum_bits: 24", 3),
        ({"type": "float32"}, "sum_bits: 16", 2),
    ],
)
def test_sums_have_their_own_width(types, key, sum_bytes, run):
    workload = {"dimensions": {"m": 512, "n": 768, "k": 768}, "statements": [PRODUCT], **types}
    report = run("map", "--objective=edp", "--effort=0.5", workload=workload, target=NPU + key)
    assert main_bytes(report) == 512 * 768 + 768 * 768 + sum_bytes * 512 * 768


def test_a_wide_bias_bypasses_registers_that_are_too_narrow_for_it(run, cli):
    types = {"type": "int32", "types": {"A": "int8", "B": "int8"}}
    workload = {"dimensions": dict.fromkeys("mnk", 16), "statements": [PRODUCT, "D[m, n] = C[m, n] + E[n]"], **types}
    report = run("map", "--effort=0.1", workload=workload, target=cli("targets", "systolic-npu")[1])
    assert set(report["levels"]["weight_register"]["tensors"]) == {"B"}
    assert main_bytes(report) == 2 * 16 * 16 + 4 * (16 * 16 + 16)


def test_a_chain_of_products_stays_on_chip_and_its_energy_adds_up(run):
    names, letters = ["X", "T1", "T2", "T3", "T4", "T5", "Y"], "abcdefg"
    statements = [
        f"{names[p + 1]}[p, {letters[p + 1]}] += {names[p]}[p, {letters[p]}] * W{p}[{letters[p]}, {letters[p + 1]}]"
        for p in range(6)
    ]
    workload = {"dimensions": {"p": 1024, **dict.fromkeys(letters, 32)}, "statements": statements}
    report = run("map", "--effort=0.2", "-o", "found.yaml", workload=workload | {"name": "chain"})
    assert report["cycles"] <= 3842 and main_bytes(report) == 2 * 1024 * 32 + 6 * 32 * 32
    assert len(report["groups"]) > 1 and set(report["mapping"][0]["holds"].values()) == {"L2"}
    again = run("simulate", "found.yaml")
    assert [key for key in again if again[key] != report[key]] == []
    assert sum(group["energy_pj"] for group in report["groups"]) == pytest.approx(report["energy_pj"])
    assert report["power_w"] == pytest.approx(report["energy_pj"] / report["cycles"] * 1e-3)
    assert report["area_mm2"] == pytest.approx(3.44 + 4 * 0.24 + 4096 * (30 + 200) * 1e-6)
    assert main_bytes(run("map", "--effort=0.1", "--no-fusion", workload=workload)) >= 12 * 1024 * 32


def test_a_tensor_that_waits_takes_room_from_the_groups_in_between(run):
    lines = {"A": "A[i] = X[i] + 1", "B": "B[i] = X[i] * 2", "C": "C[i] = B[i] + 3", "Y": "Y[i] = A[i] * C[i]"}
    workload = {"dimensions": {"i": 100}, "statements": list(lines.values())}
    tiles = [{"temporal": "DRAM", "loops": {"i": 100}}]
    scope = {"scope": "sequential", "children": [{"nest": [*tiles, {"op": name}]} for name in lines]}
    mapping = [scope | {"holds": dict.fromkeys("ABC", "buffer")}]
    report = run("simulate", workload=workload, mapping=mapping, target=ARRAY)
    assert report["levels"]["buffer"]["occupied_bytes"] == 3 * 400 and main_bytes(report) == 3 * 400
    tight = ARRAY.replace("1 MiB", "1199")
    assert "exceeded by 1 bytes" in run("simulate", workload=workload, mapping=mapping, target=tight, status=2)


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("parallel", ["P[i] += A[i, j] * U[j]", "Q[i] += B[i, j] * V[j]"]),
        ("pipelined", ["P[t, i] = exp(A[t, i])", "Q[t, i] = tanh(P[t, i])"]),
    ],
)
def test_statements_that_cannot_fill_the_array_run_at_once(kind, lines, run):
    workload = {"dimensions": {"i": 4, "j": 512, "t": 512}, "statements": lines}
    constraints = [{"level": "buffer", "x": ["i"]}]
    report = run("map", "--effort=0.3", "-o", "found.yaml", workload=workload, constraints=constraints, target=ARRAY)
    assert report["mapping"][-1]["scope"] == kind and report["cycles"] < 1.1 * 512
    compiled, rng = tw.compile("found.yaml"), np.random.default_rng(0)
    inputs = {x.name: rng.normal(size=x.shape).astype("f") for x in compiled.interface.inputs}
    expected = inputs["B"] @ inputs["V"] if kind == "parallel" else np.tanh(np.exp(inputs["A"]))
    np.testing.assert_allclose(
        run_program(compiled.compilation.program, list(inputs.values()))[-1], expected, atol=1e-3
    )


ATTENTION = {
    "dimensions": {"t": 96, "s": 64, "e": 32, "c": 16, "f": 32, "r": 3},
    "statements": [
        "Q[t, e] += X[t + r, c] * W[e, c, r]",
        "S[t, s] += Q[t, e] * K[s, e]",
        "P[t, s] = exp(S[t, s])",
        "O[t, f] += P[t, s] * V[s, f]",
    ],
}


@pytest.mark.parametrize("constraint", [{"x": ["summed"], "y": ["features"]}, {"stationary": "weights"}])
def test_one_constraint_by_role_fits_every_product(constraint, run):
    report = run("map", "--effort=0.2", workload=ATTENTION, constraints=[{"level": "L1", **constraint}])
    loops = spatial_loops(report["mapping"])
    for name, summed, features in (("Q", {"c", "r"}, {"e"}), ("S", {"e"}, {"s"}), ("O", {"s"}, {"f"})):
        x, y = (summed, features) if "x" in constraint else (summed | features,) * 2
        assert loops[name]["x"] <= x and loops[name]["y"] <= y
    assert set().union(*loops["P"].values()), "a statement that is no product stays free to use the array"
    if "stationary" in constraint:
        for weights in (report["levels"]["regs"]["tensors"][name] for name in "WKV"):
            assert weights["reads"] >= 8 * weights["fills"] > 0


@pytest.mark.parametrize(
    ("constraint", "rule", "nearest"),
    [
        ({"level": "buffer", "spatial": {"m": 16}}, "m has a spatial factor of 16 at buffer", 8),
        (
            {"level": "local", "temporal": {"summed": "all"}, "keep": ["A"]},
            "summed has a temporal factor of 64 at local",
            16,
        ),
        ({"level": "buffer", "spatial": {"m": 2}, "x": ["n"]}, "m has a spatial factor of 2 at buffer", 1),
    ],
)
def test_an_impossible_constraint_names_itself_and_the_nearest_mapping(constraint, rule, nearest, run):
    workload = {"dimensions": dict.fromkeys("mnk", 64), "statements": [PRODUCT]}
    constraints = [{"level": "DRAM", "innermost": ["n"]}, constraint]
    errors = run("map", constraints=constraints, workload=workload, target=ARRAY, status=2)
    assert "work.yaml:10: the constraint that" in errors
    assert f"{rule} cannot be met for C. The nearest mapping has {nearest}\n" in errors
    assert "The nearest mapping is:" in errors and "op: C" in errors


def test_a_tensor_that_cannot_be_kept_is_named(run):
    workload = {"dimensions": dict.fromkeys("mnk", 8), "statements": [PRODUCT]}
    keeping = {"workload": workload, "constraints": [{"level": "local", "keep": ["weights", "C"]}], "status": 2}
    errors = run("map", target=ARRAY.replace("size: 64", "size: 4"), **keeping)
    assert "local keeps weights cannot be met for C. The nearest mapping lets it bypass" in errors
    errors = run("map", target=ARRAY.replace("size: 64", "size: 64, keeps: [weights]"), **keeping)
    assert "local keeps C cannot be met: the target keeps only weights there" in errors


@pytest.mark.tools
def test_a_networks_mapping_runs_and_copies_what_was_predicted(run, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[24, 40] x) => (float[24, 16] y) {
            a = MatMul(x, u)  b = Relu(a)  c = MatMul(b, v)  d = Add(c, b)  y = MatMul(d, w)
        }
    """)
    rng = np.random.default_rng(0)
    for name, shape in {"u": (40, 48), "v": (48, 48), "w": (48, 16)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=shape).astype("f") / 6, name))
    onnx.save(model, "net.onnx")
    found = run("map", "net.onnx", "--effort=0.1", "-o", "found.yaml", target=BOARD)
    compiled = tw.compile("net.onnx", "target.yaml", schedule="found.yaml")
    inputs = {"x": rng.normal(size=(24, 40)).astype("f")}
    np.testing.assert_allclose(compiled.run(inputs)["y"], ReferenceEvaluator(model).run(None, inputs)[0], atol=1e-4)
    assert compiled.profile(inputs, 0)["dma_bytes"] == found["dma_bytes"] == main_bytes(found) > 0
    assert all(x["updates"] == 0 for name, x in found["levels"]["DRAM"]["tensors"].items() if name != "y_2")
    assert "keep('d_2', 'SRAM')" in compiled.schedule
    assert tw.compile("net.onnx", "target.yaml", schedule=compiled.schedule).project.files == compiled.project.files
    with pytest.raises(tw.TilewrightError, match="names no tensor between statements"):
        tw.compile("net.onnx", "target.yaml", schedule=compiled.schedule.replace("keep('d_2'", "keep('x_2'"))


@pytest.mark.tools
def test_resnet8s_activations_never_leave_the_chip(run, data):
    report = run("map", data / "models/resnet8.onnx")
    written = {name: x["updates"] for name, x in report["levels"]["DRAM"]["tensors"].items() if x["updates"]}
    assert list(written.values()) == [10]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    onnx.save(bert_block(), path := tmp_path_factory.mktemp("bert") / "bert.onnx")
    return path


@pytest.mark.tools
@pytest.mark.parametrize("constraint", [{}, {"x": ["summed"], "y": ["features"]}])
def test_a_bert_block_is_near_its_bound(constraint, bert, run):
    report = run("map", bert, constraints=[{"level": "L1", **constraint}])
    assert report["cycles"] < min(1_200_000, 1.2 * report["lower_bound_cycles"])


@pytest.mark.tools
def test_a_larger_l2_saves_traffic_and_costs_energy(bert, run):
    compulsory = 12 * 768 * 768 + 2 * 512 * 768
    small, large = run("explore", bert, "--vary=L2.size=2,8MiB", "--jobs=1")["points"]
    assert large["main_memory_bytes"] <= 1.2 * compulsory and large["cycles"] <= small["cycles"]
    small, large = run("explore", bert, "--vary=L2.size=2,32MiB", "--objective=edp", "--jobs=1")["points"]
    assert large["edp"] >= 1.1 * small["edp"]
