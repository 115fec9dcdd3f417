"""Names and paths may hold anything, and stay text. Arrays may be saved in any way that keeps their values."""

import itertools
import json
import pickle
import shlex

import numpy as np
import onnx
import pytest
from onnx import helper

from benchmarks.application import WARNINGS, execute
from tests.frontend.onnx.models import parse
from tests.project.support import DIGITS, contents, require

NAMES = [
    'a "quoted" \\',
    "one\n#error two\r#error three",
    "*/ #error /* ??/",
    "</script><script>alert(1)</script>",
    "=cmd|' /C calc'!A0",
    "--help",
    "$(touch made); `touch made` ${X}",
    "\x1b[2J \u202e caf\u00e9 \U0001f600 %s%n {0}",
    "main",
    "int",
]
X = np.float32([[1, -2, 3], [4, 5, -6]])


def chain(names):
    """Every node and tensor has one of the names. A Gather puts its own into a run-time check."""
    nodes = [helper.make_node("Gather", [names[0], "index" + names[1]], [names[1]], names[2])]
    nodes += [helper.make_node("MatMul", [a, f"w{a}"], [b], b) for a, b in itertools.pairwise(names[1:])]
    weights = [onnx.numpy_helper.from_array(np.eye(3, dtype="f4")[[1, 2, 0]], f"w{name}") for name in names[1:-1]]
    inputs = [
        helper.make_tensor_value_info(names[0], 1, [2, 3]),
        helper.make_tensor_value_info("index" + names[1], 7, [2]),
    ]
    outputs = [helper.make_tensor_value_info(name, 1, None) for name in names[1:]]
    graph = helper.make_graph(nodes, names[3], inputs, outputs, weights, doc_string=names[2])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def test_names_stay_text_in_the_project_and_on_the_terminal(cli, tmp_path, monkeypatch):
    require("cmake", "g++")
    monkeypatch.chdir(tmp_path)
    model, out = tmp_path / '-my "mod\u00e8le" <b>\n.onnx', tmp_path / "r\u00e9sultat (copy 2) & more"
    onnx.save(chain(NAMES), model)
    status, printed, errors = cli("compile", model, "-o", out)
    assert status == 0 and "\x1b" not in printed + errors, errors
    assert [x["name"] for x in json.loads((out / "report.json").read_text())["outputs"]] == NAMES[1:]
    assert (out / "report.html").read_text(encoding="utf-8").count("<script") == 1
    sources = [data for name, data in contents(out).items() if name.endswith((".h", ".cpp", ".txt"))]
    assert all(data.isascii() for data in sources)

    flags = f"-DCMAKE_CXX_FLAGS={' '.join(WARNINGS)}"
    execute("cmake", "-S", out, "-B", out / "b \u00e9", "-DCMAKE_CXX_COMPILER=g++", flags)
    execute("cmake", "--build", out / "b \u00e9")
    (tmp_path / "x").write_bytes(X.tobytes())
    assert "output 1: 3 1 -2 3 1 -2" in execute(out / "b \u00e9" / "my_modele_b_example", tmp_path / "x")

    np.savez("in.npz", **{NAMES[0]: X, "index" + NAMES[1]: [1, 0]})
    for command in ("check", "run", "validate --layers", "bench --layers --seconds 0"):
        arguments = ["--input", "in.npz"] * (command != "check")
        status, printed, errors = cli(*command.split(), model, "--cxx", "g++", *arguments)
        assert status == 0 and all(c.isprintable() or c == "\n" for c in printed + errors), (command, errors)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", [NAMES[0], NAMES[4], NAMES[5], NAMES[6]])
def test_a_suggested_option_can_be_pasted_into_a_shell(name, cli, tmp_path):
    model = chain([name, *"abc"])
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width"
    onnx.save(model, tmp_path / "net.onnx")
    (problem,) = json.loads(cli("check", tmp_path / "net.onnx", "--json")[1])["problems"]
    flag, value = shlex.split(problem["remedy"].removeprefix("Pass ").partition(" or --dim")[0])
    assert cli("check", tmp_path / "net.onnx", flag, value.removesuffix("N") + "3")[0] == 0


def test_inputs_as_people_save_them(cli, tmp_path):
    require("g++")
    image, model = np.abs(X), tmp_path / "net.onnx"
    onnx.save(parse("(float[2,3] image) => (float[2,3] y) { y = Neg (image) }"), model)
    np.savez(tmp_path / "plain.npz", image=image)
    np.savez_compressed(tmp_path / "unnamed.npz", image)
    np.savez(tmp_path / "with labels.npz", image=image, label=[3])
    np.save(tmp_path / "fortran.npy", np.asfortranarray(image))
    for dtype in (">f4", "f8", "f2", "u1", "i8"):
        np.save(tmp_path / f"donn\u00e9es {dtype}.npy", image.astype(dtype))
    onnx.save_tensor(onnx.numpy_helper.from_array(image, "other"), tmp_path / "raw.pb")
    onnx.save_tensor(helper.make_tensor("image", 1, image.shape, image.ravel()), tmp_path / "listed.pb")
    for path in set(tmp_path.iterdir()) - {model}:
        status, printed, errors = cli("run", model, "--cxx", "g++", "--input", path, "--json")
        assert status == 0 and json.loads(printed)["outputs"]["y"]["values"] == (-image).tolist(), (path, errors)


class Trap:
    def __reduce__(self):
        return open, ("made", "w")


def test_reading_runs_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("objects.npy", np.array([Trap()]))
    np.savez("objects.npz", image=np.array([Trap()]))
    (tmp_path / "pickle").write_bytes(pickle.dumps(Trap()))
    (tmp_path / "tags.yaml").write_text("version: 1\nname: !!python/object/apply:builtins.open [made, w]\nmemories: []")
    (tmp_path / "sum.yaml").write_text(
        "version: 1\nworkload: {dimensions: {i: 2}, statements: [\"A[i] = open('made', 'w')\"]}"
    )
    commands = [["check", "pickle"], ["targets", "tags.yaml"], ["simulate", "sum.yaml"]]
    for file in ("objects.npy", "objects.npz", "pickle"):
        commands += [["run", DIGITS, "--input", file], ["quantize", DIGITS, "--calibration", file, "-o", "out"]]
    assert {cli(*command)[0] for command in commands} == {2}
    (tmp_path / "board.yaml").write_text(
        "version: 1\nname: b\nmemories: [{name: RAM}]\ntoolchain: {compiler: touch made, simulator: touch made}"
    )
    onnx.save(chain("abcd"), "net.onnx")
    for command in (["check"], ["compile", "-o", "out"]):
        assert cli(*command, "net.onnx", "--target", "board.yaml")[0] == 0
    assert not (tmp_path / "made").exists()
