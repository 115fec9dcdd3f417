"""`validate` fails what is wrong, whatever lies beside it, and passes honest rounding."""

import json

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.quantize.models import normal, parse
from tilewright.api.comparison import Rounding, compare
from tilewright.api.integer_ranges import integer_ranges
from tilewright.api.model import CompiledModel
from tilewright.api.trial_inputs import trial_inputs


@pytest.fixture
def validate(cli, tmp_path, monkeypatch):
    """Validates a model whose results come from NumPy, changed by `fault`. That needs no C++ compiler."""

    def run(model, *options, fault=lambda y: y):
        onnx.save(model, tmp_path / "model.onnx")
        with monkeypatch.context() as patch:
            patch.setattr(CompiledModel, "run", lambda self, x: {k: fault(y) for k, y in self.evaluate(x).items()})
            status, output, errors = cli("validate", tmp_path / "model.onnx", *options)
        assert status in (0, 1), errors
        return status, output

    return run


def detector(rows, size):
    return parse(
        f"""(float[{rows},8] x) => (float[{rows},6] y) {{
            a = MatMul(x, w)
            unit = Sigmoid(a)
            y = Mul(unit, sizes)
        }}""",
        w=normal(0, 8, 6, scale=0.5),
        sizes=np.float32([size] * 4 + [1] * 2),
    )


def with_scores(change):
    return lambda y: np.concatenate([y[:, :4], change(y[:, 4:])], 1)


@pytest.mark.parametrize(("rows", "size"), [(50, 640), (1, 640), (1, 1e7)])
def test_scores_are_judged_on_their_own_scale(validate, rows, size):
    model = detector(rows, size)
    assert validate(model)[0] == 0
    for change in (lambda scores: scores * 0 + 0.5, lambda scores: scores * 1.02):
        status, output = validate(model, fault=with_scores(change))
        assert status == 1 and ("4]" in output or "5]" in output) and "Differs from" in output


@pytest.mark.parametrize("rows", [1, 50])
def test_quantized_scores_are_judged_on_their_own_scale(validate, tmp_path, rows):
    np.savez(tmp_path / "samples.npz", x=normal(1, 16 * rows, 8))
    options = "--quantize", "int8", "--calibration", tmp_path / "samples.npz"
    assert validate(detector(rows, 640), *options)[0] == 0
    assert validate(detector(rows, 640), *options, fault=with_scores(np.zeros_like))[0] == 1


def test_values_that_cancel_raise_no_alarm(validate, tmp_path):
    """The spectrum of a pure tone is rounding noise in every bin but one."""
    angles = np.outer(np.arange(256), np.arange(64)) * (2 * np.pi / 256)
    model = parse("(float[4,256] x) => (float[4,64] y) { y = MatMul(x, w) }", w=np.float32(np.cos(angles)))
    np.savez(tmp_path / "tone.npz", x=np.float32(np.cos(angles[:, 5]) * [[100], [200], [300], [400]]))
    assert validate(model, "--input", tmp_path / "tone.npz", fault=lambda y: y + np.spacing(y.max()))[0] == 0


@pytest.mark.parametrize("options", [(), ("--tolerance", "0.5")])
def test_integers_are_exact(validate, options):
    model = parse("(int64[4] x) => (int64[4] y) { y = Max(x, least) }", least=np.int64(30_000))
    assert validate(model, *options)[0] == 0
    assert validate(model, *options, fault=lambda y: y ^ 1)[0] == 1


def test_integers_past_the_digits_of_a_double_and_text_are_exact():
    for got, wanted in (([2**62 + 1], [2**62]), (["cat"], np.array(["dog"], object)), ([True], [False])):
        assert not compare("y", [(np.array(got), np.array(wanted))], Rounding.NONE, None).passed
        assert compare("y", [(np.array(list(wanted)), np.array(wanted))], Rounding.NONE, None).passed


def test_only_quantized_values_have_a_tolerance(validate):
    model = parse(
        """(float[40] x, int32[40] n) => (int8[40] steps, int32[40] count, float[40] plain) {
            q = QuantizeLinear(x, scale, zero)
            steps = Identity(q)
            count = Neg(n)
            plain = Abs(x)
        }""",
        scale=np.float32(0.05),
        zero=np.int8(0),
    )
    _, output = validate(model, "--json", fault=lambda y: y * 1.01 if y.dtype.kind == "f" else y ^ 1)
    assert {x["name"]: x["passed"] for x in json.loads(output)["outputs"]} == {
        "steps": True,
        "count": False,
        "plain": False,
    }


@pytest.mark.parametrize("function", ["Log", "Acosh", "Asin"])
def test_it_draws_inputs_that_give_numbers(validate, function):
    text = f"(float[2,16] x) => (float[2,4] y) {{ a = {function}(x)\n y = MatMul(a, w) }}"
    status, output = validate(model := parse(text, w=normal(0, 16, 4)), "--json")
    assert status == 0 and json.loads(output)["outputs"][0]["compared"] == 24
    assert validate(model, fault=lambda y: y * 2)[0] == 1


def test_it_fails_if_nothing_was_compared(validate, tmp_path):
    model = parse("(float[8] x) => (float[8] y, float[8] z) { z = Abs(x)\n n = Neg(z)\n y = Log(n) }")
    np.savez(tmp_path / "in.npz", x=normal(0, 8))
    for options in ((), ("--input", tmp_path / "in.npz")):
        status, output = validate(model, *options)
        assert status == 1 and "Nothing was compared in 'y'" in output and "Agrees" not in output


@pytest.mark.parametrize(
    ("signature", "body", "expected"),
    [
        ("(int64[9] n) => (float[9] y)", "y = Gather(table, n)", (-300, 299)),
        ("(int64[9] n) => (float[9] y)", "m = Add(n, two)\n y = Gather(table, m)", (-302, 297)),
        ("(int32[9] n) => (int32[9] y)", "y = Mul(n, n)", (-(2**31), 2**31 - 1)),
        ("(int64[9] n) => (int64[9] y)", "y = Div(two, n)", (1, 2**63 - 1)),
        ("(int32[4] n) => (int32[1] y)", "y = ReduceSum(n)", (1 - 2**29, 1 + 2**28)),
        ("(int64[9] attention_mask) => (int64[9] y)", "y = Neg(attention_mask)", (0, 1)),
    ],
)
def test_integers_span_the_range_that_the_model_allows(validate, signature, body, expected):
    model = parse(f"{signature} {{ {body} }}", table=normal(0, 300), two=np.int64(2))
    compiled = tw.compile(model)
    assert list(integer_ranges(compiled).values()) == [expected]
    drawn = np.concatenate([x for sample in trial_inputs(compiled, 3) for x in sample.values()])
    assert (drawn.min(), drawn.max()) == expected
    assert validate(model)[0] == 0


def test_a_nest_gets_inputs_that_python_accepts(cli, tmp_path):
    (path := tmp_path / "nest.py").write_text(
        "import math\ndef f(a, n, out, gain, steps):\n  for t in range(steps):\n    for i in range(8):\n"
        "      out[i] += math.log(a[i]) * gain + a[i] * gain + 1000 // int(n[i])\n"
    )
    shapes = [x for name in ("a", "n", "out") for x in ("--shape", f"{name}=8")]
    status, output, errors = cli("validate", path, *shapes, "--dtype", "n=int32", "--tolerance", "0")
    assert status == 0 and "Agrees with Python" in output, errors
    assert cli("validate", path, *shapes, "--layers")[0] == 2


@pytest.mark.parametrize("name", ["kws_dscnn_int8", "ad_autoencoder_int8", "mnist"])
def test_real_models_raise_no_alarm(validate, data, name):
    model = onnx.load(data / "models" / f"{name}.onnx")
    assert validate(model)[0] == 0
    assert validate(model, fault=lambda y: np.roll(y, 1))[0] == 1
