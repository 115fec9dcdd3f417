"""Operators over more attributes and sizes than ONNX's node tests have, against ONNX Runtime and other oracles."""

import itertools
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests.frontend.onnx.models import assert_agrees, assert_all_agree, evaluated, floats, kinds, one_node, parse
from tests.harness import assert_close, build
from tilewright.frontend.onnx.importer import import_model
from tilewright.frontend.onnx.registry import built_in_operators
from tilewright.frontend.onnx.schemas import NEWEST_OPSET, OLDEST_OPSET, signature_of


def draws(count):
    """For each of `count` trials, a function that draws integers from `low` to `high` inclusive, and one that picks."""
    for seed in range(count):
        generator = np.random.default_rng(seed)
        yield (
            lambda low, high, size=None, g=generator: (
                g.integers(low, high + 1, size).tolist() if size else int(g.integers(low, high + 1))
            ),
            lambda *choices, g=generator: choices[g.integers(len(choices))],
        )


def test_the_page_of_operators_is_current():
    page = (Path(__file__).parents[3] / "docs" / "operators.md").read_text()
    sections = dict(part.split("\n", 1) for part in page.split("\n## "))

    def listed(title):
        return set(re.findall(r"\w+", sections[title].strip().split("\n\n")[-1]))

    schemas = onnx.defs.get_all_schemas_with_history()
    standard = {x.name for x in schemas if not x.domain and x.since_version <= NEWEST_OPSET}
    table = built_in_operators()
    others = standard - table.keys()
    expanded = {name for name in others if signature_of("", name, NEWEST_OPSET).has_body}
    restricted = re.findall(r"^\| ([\w, ]+) \|", sections["Supported with a restriction"], re.MULTILINE)[1:]
    assert f"opsets {OLDEST_OPSET} to {NEWEST_OPSET}" in page
    assert listed("Supported") | set(", ".join(restricted).split(", ")) == standard & table.keys()
    assert listed("Supported through their definition") == expanded
    assert listed("Not supported") == others - expanded
    for domain, _, name in (key.rpartition("::") for key in table.keys() - standard):
        title = "The domain `ai.onnx.ml`" if domain == "ai.onnx.ml" else "ONNX Runtime's operators"
        assert re.search(rf"\b{name}\b", sections[title]), name


def test_conv_transpose():
    trials = []
    for draw, pick in draws(120):
        rank, groups = draw(1, 3), draw(1, 3)
        strides, dilations, taps = draw(1, 3, rank), draw(1, 2, rank), draw(1, 4, rank)
        x, kernel = floats(draw(1, 2), 2 * groups, *draw(5, 7, rank)), floats(2 * groups, draw(1, 3), *taps)
        padding = pick({"pads": draw(0, 2, 2 * rank), "output_padding": [draw(0, s - 1) for s in strides]}, {})
        if not padding and all(k >= s for k, s in zip(taps, strides, strict=True)):
            padding = {"auto_pad": pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        attributes = {"strides": strides, "dilations": dilations, "group": groups, **padding}
        trials.append(
            one_node("ConvTranspose", [x, kernel, floats(kernel.shape[1] * groups)], pick((), (1, 2)), **attributes)
        )
    assert_all_agree(trials)


def test_conv_transpose_is_convolutions_of_stride_one_that_share_out_its_taps():
    model, _ = one_node("ConvTranspose", [floats(1, 128, 8, 8), floats(128, 128, 3, 3)], [1], strides=[2, 2])
    convs = [node for node in import_model(model).nodes if type(node.op).__name__ == "Conv"]
    assert {conv.op.window.strides for conv in convs} == {(1, 1)}
    assert [conv.inputs[1].constant.shape[2:] for conv in convs] == [(2, 2), (2, 1), (1, 2), (1, 1)]


def test_pooling():
    trials = []
    for draw, pick in draws(200):
        rank, op_type = draw(1, 3), pick("MaxPool", "AveragePool", "LpPool")
        taps = draw(2, 3, rank)
        attributes = {
            "kernel_shape": taps,
            "strides": draw(1, 3, rank),
            "ceil_mode": draw(0, 1),
            "pads": draw(0, 1, 2 * rank),
        }
        attributes |= {
            "MaxPool": {"dilations": draw(1, 2, rank), "storage_order": draw(0, 1)},
            "AveragePool": {"count_include_pad": draw(0, 1)},
            "LpPool": {"p": draw(1, 3)},
        }[op_type]
        x = np.round(floats(2, 3, *draw(5, 8, rank)) * 2)  # with ties
        trials.append(one_node(op_type, [x], outputs=1 + (op_type == "MaxPool"), opset=22, **attributes))
    assert_all_agree(trials)


def test_resize():
    trials = []
    transforms = "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"
    for draw, pick in draws(300):
        x, mode = floats(1, 2, *draw(3, 9, 2)), pick("nearest", "linear", "cubic")
        attributes = {"mode": mode, "coordinate_transformation_mode": pick(*transforms)}
        attributes["nearest_mode"] = pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        attributes["exclude_outside"] = draw(0, 1) if mode == "cubic" else 0
        scales = np.float32([1, 1, *(pick(0.5, 0.75, 1.5, 2, 3, 4) for _ in range(2))])
        operands = pick([None, scales], [None, None, [1, 2, *(pick(1, 2, 4, 8, 16) for _ in range(2))]])
        trials.append(one_node("Resize", [x, *operands], range(1, len(operands) + 1), **attributes))
    assert_all_agree(trials)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_with_antialiasing(mode):
    model = one_node("Resize", [floats(1, 2, 20, 17), None, None, [1, 2, 3, 25]], [3], mode=mode, antialias=1)
    assert_agrees(*model, oracle=ReferenceEvaluator)


@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_early_opsets(op_type, opset, mode):
    scales = np.float32([1, 1, 2.5, 0.6 if op_type == "Resize" else 3])
    assert_agrees(*one_node(op_type, [floats(1, 2, 4, 7), scales], [1], opset=opset, mode=mode))


def test_nearest_resize_by_a_whole_factor_needs_no_gather():
    model, _ = one_node("Resize", [floats(1, 2, 4, 4), None, np.float32([1, 1, 2, 3])], [2])
    assert set(kinds(import_model(model))) == {"Reshape", "Broadcast"}


def test_recurrent_layers():
    trials = []
    for draw, pick in draws(90):
        op_type, gates = pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        direction, steps, batch, size = pick("forward", "reverse", "bidirectional"), draw(1, 4), draw(1, 3), draw(1, 4)
        sides, attributes = 1 + (direction == "bidirectional"), {"direction": direction, "hidden_size": size}
        operands = [floats(steps, batch, 5), floats(sides, gates * size, 5), floats(sides, gates * size, size, seed=1)]
        operands += [pick(None, floats(sides, 2 * gates * size)), pick(None, np.int32(draw(1, steps, batch)))]
        operands.append(pick(None, floats(sides, batch, size)))
        attributes |= pick({}, {"clip": 0.7})
        if op_type == "GRU":
            attributes["linear_before_reset"] = draw(0, 1)
        if op_type == "LSTM":
            operands += [pick(None, floats(sides, batch, size, seed=1)), pick(None, floats(sides, 3 * size))]
            attributes["input_forget"] = draw(0, 1)
            attributes |= pick(
                {},
                {
                    "activations": ["HardSigmoid", "Softsign", "Relu"] * sides,
                    "activation_alpha": [0.3] * sides,
                    "activation_beta": [0.4] * sides,
                },
            )
        trials.append(one_node(op_type, operands, (1, 2, 3), 2 + (op_type == "LSTM"), **attributes))
    assert_all_agree(trials, tolerance=1e-4)


def test_a_recurrence_loops_only_over_its_state_and_not_at_all_for_one_step():
    def lstm(steps):
        return import_model(one_node("LSTM", [floats(steps, 1, 5), floats(1, 12, 5), floats(1, 12, 3)], [1, 2])[0])

    assert "Repeat" not in kinds(lstm(1))
    assert kinds(lstm(7)) == kinds(lstm(700))
    (loop,) = [node.op for node in lstm(7).nodes if type(node.op).__name__ == "Repeat"]
    assert kinds(loop.body).count("Contract") == 1


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(mode, padding):
    for aligned, rank in itertools.product((0, 1), (2,) if mode == "cubic" else (2, 3)):
        operands = [floats(2, 3, *(4, 5, 3)[:rank]), floats(2, *(3, 4, 2)[:rank], rank) * 1.5]
        model = one_node("GridSample", operands, mode=mode, padding_mode=padding, align_corners=aligned)
        assert_agrees(*model, tolerance=1e-4)


@pytest.mark.parametrize("length", [1, 2, 7, 64, 257, 400, 512, 1031 * 2, 70_000])
def test_dft(length):
    real, both = floats(2, length, 1), floats(2, length, 2)
    for x, attributes, expected in (
        (real, {"onesided": 1}, np.fft.rfft(real[..., 0])),
        (both, {}, np.fft.fft(both[..., 0] + 1j * both[..., 1])),
        (both, {"inverse": 1}, np.fft.ifft(both[..., 0] + 1j * both[..., 1])),
    ):
        assert_close(
            evaluated(*one_node("DFT", [x], **attributes))[0], np.stack([expected.real, expected.imag], -1), 1e-5
        )
    half = both[:, : length // 2 + 1]
    (signal,) = evaluated(*one_node("DFT", [half, length], [1], inverse=1, onesided=1))
    assert_close(signal[..., 0], np.fft.irfft(half[..., 0] + 1j * half[..., 1], length), 1e-5)


@pytest.mark.parametrize(("length", "step"), [(400, 160), (16, 16), (8, 20), (512, 128)])
def test_stft(length, step):
    assert_agrees(*one_node("STFT", [floats(2, 1500, 1), step, floats(length)], [1, 2]), tolerance=1e-4)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji->j", [(3, 2, 3)]),
        ("i,j", [(3,), (4,)]),
        ("Ba, Ac -> cB", [(2, 3), (4, 5)]),
        ("ij,ij->", [(2, 3), (2, 3)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_close(evaluated(*one_node("Einsum", operands, equation=equation))[0], np.einsum(equation, *operands))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(mode):
    x = floats(4, 5)
    for pads in ([1, 2, 3, 0], [0, 7, 9, 11], [0, 4, 0, 4]):
        (result,) = evaluated(*one_node("Pad", [x, pads], [1], mode=mode))
        assert_close(result, np.pad(x, list(zip(pads[:2], pads[2:], strict=True)), mode))
    assert_agrees(*one_node("Pad", [x, [-1, 2, 1, -1]], [1], mode=mode))


def test_slice():
    trials = []
    for draw, pick in draws(200):
        bounds = [[pick(draw(-7, 7), draw(-7, 7), -(2**63), 2**31)] for _ in range(2)]
        trials.append(one_node("Slice", [floats(2, 5), *bounds, [-1], [pick(1, 2, -1, -3)]], [1, 2, 3, 4]))
    assert_all_agree(trials)


def test_early_opsets_give_as_attributes_what_later_ones_take_as_inputs():
    model = parse(
        """(float[2,1,6] x) => (float[] y, float[] top, int64[] at) {
            a = Squeeze <axes = [1]> (x)
            b = Pad <pads = [0, 1, 0, 1], value = 0.5> (a)
            c = Slice <starts = [1], ends = [100], axes = [1]> (b)
            d, e = Split <axis = 1, split = [3, 4]> (c)
            f = Clip <min = -0.3> (e)
            g = ReduceSum <axes = [1]> (d)
            h = Mul (f, g)
            y = Unsqueeze <axes = [0, 3]> (h)
            top, at = TopK <k = 2> (c)
        }""",
        opset=7,
    )
    assert_agrees(model, {"x": floats(2, 1, 6)})


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_top_k_keeps_ties_in_order(dtype):
    x = np.round(floats(3, 200, 2) * 3).astype(dtype)
    assert_agrees(
        *one_node("TopK", [x, [37]], [1], 2, axis=1, largest=int(dtype in (np.float32, np.int64))), compiled=True
    )


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    boxes = np.abs(floats(2, 300, 4)) * np.float32([3, 3, 1, 1] if centred else 1)
    operands = [boxes, floats(2, 3, 300), [25], np.float32([0.2]), np.float32([0.1])]
    for compiled in (False, True):
        assert_agrees(*one_node("NonMaxSuppression", operands, [2], center_point_box=centred), compiled=compiled)


@pytest.mark.parametrize(("mode", "samples", "opset"), [("avg", 0, 16), ("avg", 2, 10), ("max", 0, 16)])
def test_roi_align(mode, samples, opset):
    regions = np.float32([[1, 2, 15.5, 9], [-6, -3, 30, 40], [3, 3, 3.2, 3.1], [10, 0, 19, 21]])
    operands = [floats(2, 3, 11, 10), regions, [1, 0, 1, 0]]
    attributes = {"mode": mode, "sampling_ratio": samples, "spatial_scale": 0.5, "output_height": 3, "output_width": 2}
    for compiled in (False, True):
        assert_agrees(*one_node("RoiAlign", operands, opset=opset, **attributes), compiled=compiled)


@pytest.mark.parametrize("attributes", [{}, {"sorted": 0}, {"axis": 1}, {"axis": 0, "sorted": 0}])
def test_unique(attributes):
    assert_agrees(*one_node("Unique", [np.round(floats(30, 2) / 1.5)], outputs=4, **attributes))


def test_determinant_needs_pivoting():
    x = floats(3, 6, 6)
    x[0, 0, 0], x[1, 2] = 0, 0
    assert_agrees(*one_node("Det", [x]), compiled=True)


def test_a_lookup_out_of_range_names_its_indices():
    text = "(int64[2] ids) => (float[2] y) <float[3] table = {1, 2, 3}> { y = Gather (table, ids) }"
    with pytest.raises(tw.TilewrightError, match="an index in 'ids' is outside the range -3 to 2"):
        build(parse(text)).evaluate({"ids": [0, 3]})


def test_an_index_out_of_range_ends_the_run():
    model = build(parse("(float[4,2] table, int64[2] i) => (float[2,2] y) { y = Gather (table, i) }"))
    table = floats(4, 2)
    assert_close(model.run({"table": table, "i": [-4, 3]})["y"], table[[0, 3]])
    for index in (4, -5, 2**40):
        with pytest.raises(tw.TilewrightError, match="outside the range -4 to 3"):
            model.run({"table": table, "i": [0, index]})


def test_a_shared_comparison_is_one_where_it_is_cast_to_a_number():
    text = """(float[16] x) => (float[] y) {
        positive = Greater (x, zero)
        flags = Cast <to = 7> (positive)
        rest = Mod (flags, five)
        number = Cast <to = 1> (rest)
        y = Where (positive, number, x)
    }"""
    assert_agrees(parse(text, zero=np.float32(0), five=5), {"x": floats(16)}, compiled=True)
