"""Bad files and bad models are refused with every problem, its place and a remedy, and never with a traceback."""

import re
import sys
from pathlib import Path

import pytest

from tests.frontend.onnx.models import calls, floats, nested_branches, one_node, parse, problems_of
from tilewright.frontend import limits
from tilewright.frontend.onnx import importer
from tilewright.frontend.onnx.importer import import_model
from tilewright.graph.verifier import verify_graph

GOOD = parse(
    """(float[1,2,6,6] x, bool flag) => (float[] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        b = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a)
        c = Reshape (b, shape)
        y = If (flag) <then_branch = p () => (float[] d) { d = Softmax (c) },
                       else_branch = q () => (float[] e) { e = Relu (c) }>
    }""",
    w=floats(1, 2, 3, 3),
    shape=[1, -1],
).SerializeToString()


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "is empty"),
        (GOOD[:200], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(50), "zip archive"),
        (b"\xef\xbb\xbf<!DOCTYPE html><html>", "web page"),
        (b"\x1c\0\0\0TFL3" + bytes(20), "TensorFlow Lite"),
        (b"unsigned char model_tflite[] = {", "an array from xxd"),
        (b"just some text\n", "not an ONNX model"),
        (GOOD.replace(b"shape", b"sh\xffpe"), "not UTF-8"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, contents, words):
    (tmp_path / "net.onnx").write_bytes(contents)
    (problem,) = problems_of(tmp_path / "net.onnx")
    assert "net.onnx" in problem and words in problem


def test_a_path_that_is_no_file(tmp_path):
    assert "no such file" in problems_of(tmp_path / "absent.onnx")[0]
    assert "is a folder" in problems_of(tmp_path)[0]
    assert "not int" in problems_of(3)[0]


@pytest.mark.parametrize(
    ("statements", "words"),
    [
        ("y = Add (x, w)", "2x3 and 4 do not broadcast"),
        ("y = MatMul (x, w)", "3 is not 4"),
        ("y = Reshape (x, five)", "2x3 cannot be reshaped to 5"),
        ("y = Add (x, five)", "'x' is float and 'five' is int64"),
        ("y = Reshape (x, w)", "cannot be a tensor of float"),
        ("y = Add (x)", "takes 2 inputs, not 1"),
        ('y = Add ("", x)', "input 'A' is missing"),
        ("y = Add (x, nowhere)", "'nowhere' is not defined"),
        ("y = Softmax <axis = 2> (x)", "no axis 2"),
        ("y = Softmax <axis = 1.0> (x)", "must be of type int, not float"),
        ("y = Softmax <axes = 1> (x)", "Did you mean 'axis'?"),
        ("y = Concat (x, x)", "'axis' is missing"),
        ("y = Gather (x, five)", "outside the range"),
        ("y = Cast <to = 16> (x)", "bfloat16 is not supported"),
        ("y = ImageDecoder (x)", "'ImageDecoder' is not supported"),
        ("y = Swish (x)", "not in opset 21"),
        ("y = Add (x, a)  a = Relu (y)", "cycle: 'y' -> 'a' -> 'y'"),
        ("y = Relu (x)  y = Neg (x)", "defined twice"),
    ],
)
def test_a_bad_node(statements, words):
    (problem,) = problems_of(parse(f"(float[2,3] x) => (float[] y) {{ {statements} }}", w=floats(4), five=[5]))
    assert problem.startswith("node 'y' (") and words in problem and "See `tilewright docs models#" in problem


def test_every_problem_is_listed_at_once():
    model = parse(
        """(float[N,M] open, float[2,3] x, string[1] text)
        => (float[] a, float[] c, float[] d, float[] absent, float[] g)
        <float[5,5] f> {
            a = MatMul (x, x)
            b = my.First (open)
            hidden = Relu (b)
            c = my.Second (hidden)
            d = If (c) <then_branch = p () => (float[] e) { e = my.Third (x) }, else_branch = q () => (float[] x) {}>
            f = my.Fourth (x)
            g = Add (f, x)
        }"""
    )
    places = [problem.split(":")[0] for problem in problems_of(model)]
    nodes = ["'a' (MatMul)", "'b' (First)", "'c' (Second)", "'e' (Third)", "'f' (Fourth)", "'g' (Add)"]
    assert places == ["input 'open'", "input 'text'", *(f"node {node}" for node in nodes), "output 'absent'"]


def test_opsets():
    relu = "(float[2] x) => (float[] y) { y = Relu (x) }"
    assert "opset 99 is not supported" in problems_of(parse(relu, 99))[0]
    assert "opset 6 is not supported" in problems_of(parse(relu.replace("Relu (x)", "Add (x, x)"), 6))[0]
    assert len(import_model(parse(relu, 6)).nodes) == 1  # Relu is the same in opset 7.
    called = calls(1, 1)
    called.functions[0].opset_import[0].version = -(1 << 62)
    assert "'Relu' is not in opset" in problems_of(called)[0]


def test_a_weight_whose_data_does_not_fit_its_shape():
    model = parse("(float[2] x) => (float[] y) { y = Add (x, w) }", w=floats(2))
    model.graph.initializer[0].dims[0] = 10**9
    assert problems_of(model)[0].startswith("tensor 'w': the stored data does not fit")


def test_limits(tmp_path):
    (tmp_path / "deep.onnx").write_bytes(nested_branches(200).SerializeToString())
    x, huge = floats(1, 1, 2, 2), 10**12
    for source in (
        calls(25, 10),
        calls(40, 1),
        nested_branches(40),
        tmp_path / "deep.onnx",
        parse("(float[100000,100000] x) => (float[] y) { y = Relu (x) }"),
        one_node("ConstantOfShape", [[huge]], [0])[0],
        one_node("Range", [0, huge, 1], [0, 1, 2])[0],
        one_node("Tile", [x, [1, 1, 1, huge]], [1])[0],
        one_node("Pad", [x, [0, 0, 0, huge, 0, 0, 0, 0]], [1], mode="edge")[0],
        one_node("Resize", [x, None, None, [1, 1, huge, 2]], [3])[0],
        one_node("Reshape", [x, [1] * 20 + [4]], [1])[0],
        one_node("ConvTranspose", [x, x], [1], strides=[huge, 1])[0],
    ):
        assert re.search(r"over the limit of [\d,]+", problems_of(source)[0])
    assert "calls itself" in problems_of(calls(3, 1, "my.F0"))[0]
    verify_graph(import_model(nested_branches(limits.MAX_NESTING)))


def test_the_work_of_an_import_is_linear_in_the_nodes():
    def calls_made(count):
        body = " ".join(f"v{p + 1} = Add (v{p}, v{p // 2})" for p in reversed(range(count)))
        model, made = parse(f"(int64[4] v0) => (int64[] v{count}) {{ {body} }}"), 0

        def tally(*_):
            nonlocal made
            made += 1

        sys.setprofile(tally)
        try:
            import_model(model)
        finally:
            sys.setprofile(None)
        return made

    assert calls_made(800) < 5 * calls_made(200)


def test_every_section_that_a_problem_points_to_exists():
    page = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    sections = {heading.lower().replace(" ", "-") for heading in re.findall(r"^#+ (.*)", page, re.MULTILINE)}
    sources = "".join(path.read_text() for path in Path(importer.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"docs/models\.md#([a-z-]+)", sources)) <= sections
