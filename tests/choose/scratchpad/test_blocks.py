"""The blocked recipe: its layouts, its loops, and the sizes of its caches."""

import json
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.harness import assert_close, build
from tests.scratchpads import run_checked, with_scratchpad
from tests.slicing_models import Conv, convolutions, feeds
from tilewright import pipeline
from tilewright.choose.scratchpad.blocks import activation_layout
from tilewright.choose.scratchpad.options import parse_slicing
from tilewright.tree.nodes import Tile
from tilewright.tree.traversal import local_buffers, walk

ROOMY = 4 << 20
SRAM = with_scratchpad(ROOMY).memories[1]


def scheduled(source, target, slicing):
    """The model, and its convolutions as the recipe leaves them, in which a double buffer has the size of one half."""
    with mock.patch.object(pipeline, "lower", wraps=pipeline.lower) as lower:
        model = build(source, target, schedule=slicing)
    functions = {function.name: function for function in lower.call_args.args[0].functions}
    return model, [functions[layer.function] for layer in model.compilation.layers if layer.macs]


def elements(function, name):
    return max(
        x.stored.size for x in local_buffers(function.body) if x.name.startswith(name) and x.level != "registers"
    )


def test_the_layout_is_the_one_that_its_name_says():
    image = np.arange(2 * 64 * 16 * 24).reshape(2, 64, 16, 24)
    in_blocks = image.reshape(2, 2, 32, 2, 8, 3, 8).transpose(0, 3, 5, 1, 4, 6, 2)
    np.testing.assert_array_equal(activation_layout(image.shape, SRAM).pack(image), in_blocks)


def test_the_target_gives_the_size_of_a_block():
    target = with_scratchpad(ROOMY)
    target = replace(target, memories=(target.memories[0], replace(SRAM, block=(2, 4, 16))))
    model = build(convolutions((1, 32, 7, 9), [Conv(48, 3, pads=1)]), target, schedule=tw.Slicing(h_split=1, k_split=1))
    assert "12 slices of 16 k x 2 h in SRAM, in blocks of 2 x 4 x 16" in model.report["layers"][0]["schedule"]
    inputs = feeds(model)
    assert_close(run_checked(model, inputs)["y"], model.evaluate(inputs)["y"])


@pytest.mark.parametrize("h_split", [1, 2])
def test_a_slice_of_full_width_and_depth(h_split):
    source = convolutions((1, 64, 64, 64), [Conv(64)])
    model, (function,) = scheduled(source, with_scratchpad(ROOMY), tw.Slicing(h_split=h_split, k_split=2))
    assert elements(function, "input_cache") == elements(function, "output_cache") == 32768 * h_split
    slices = function.body.children[-1]
    (loop,), (read, *_, compute, write) = slices.loops, slices.body.children
    assert (loop.name, loop.extent) == ("h_slice", 8 // h_split)
    assert (read.body.target.buffer, write.body.value.buffer) == ("input_cache", "output_cache")
    blocks = [(x.name, x.extent) for node in walk(compute) if isinstance(node, Tile) for x in node.loops]
    wanted = [("h_block", 2)] * (h_split - 1) + [("w_block", 8), ("k_block", 2)]
    assert blocks[: len(wanted)] == wanted
    assert ("co", 2) in blocks[len(wanted) :]
    inputs = feeds(model)
    assert_close(run_checked(model, inputs)["y"], model.evaluate(inputs)["y"])


@pytest.mark.parametrize("number", range(6))
def test_caches_are_no_larger_than_the_reference_sizes(data, number):
    case = json.loads((data / "hexagon-buffers.json").read_text())["cases"][number]
    limits = case["buffer_elements"]
    layers = [Conv(case["out_channels"], case["filter"])] * (1 + ("temp" in limits))
    slicing = tw.Slicing(h_split=case["h_split"], k_split=case["k_split"], fuse=True)
    source = convolutions((1, case["in_channels"], *case["input_hw"]), layers)
    # A scratchpad of just these sizes leaves no room for double buffers, or for anything else.
    model, (function,) = scheduled(source, with_scratchpad(4 * sum(limits.values())), slicing)
    names = {"input": "input_cache", "filter": "kernel", "output": "output_cache", "temp": "features"}
    assert all(elements(function, names[kind]) <= limit for kind, limit in limits.items())
    assert model.report["memories"][0]["used_bytes"] <= function.parameters[-1].bytes
    inputs = feeds(model)
    assert_close(run_checked(model, inputs)["y"], model.evaluate(inputs)["y"])


def test_panels_in_a_scratchpad_are_not_padded():
    target = with_scratchpad(ROOMY)
    target = replace(target, vector=replace(target.vector, bytes=16, registers=32, multiply_adds=4, loads=2))
    _, (function,) = scheduled(convolutions((1, 64, 16, 16), [Conv(128, 3)]), target, tw.Slicing(k_split=2))
    assert elements(function, "kernel") % (32 * 64 * 3 * 3) == 0


def test_integer_weights_are_stored_in_blocks_of_four_inputs():
    source = convolutions((1, 64, 8, 8), [Conv(64, 3)], quantized=True)
    model, _ = scheduled(source, "hexagon-v66", tw.Slicing(k_split=2))
    kernel = np.frombuffer(next(x for x in source.graph.initializer if x.name == "w0").raw_data, np.int8)
    packed = np.ascontiguousarray(kernel.reshape(2, 32, 2, 8, 4, 3, 3).transpose(0, 2, 5, 6, 3, 1, 4))
    # The vector unit takes them unsigned.
    assert (packed.view(np.uint8) ^ 0x80).tobytes() in b"".join(model.project.weights.pieces())


@pytest.mark.parametrize("size", [ROOMY, 180_000])
def test_images_stay_blocked_from_layer_to_layer(size):
    source = convolutions((1, 32, 24, 24), [Conv(64, 3, pads=1), Conv(32), Conv(32, 3, 2)])
    model, (first, second, _) = scheduled(source, with_scratchpad(size), tw.Slicing())
    between = first.parameters[-1]
    assert between.layout == second.parameters[0].layout == activation_layout((1, 64, 24, 24), SRAM)
    assert between.level == ("SRAM" if size == ROOMY else "")
    inputs = feeds(model)
    assert_close(run_checked(model, inputs)["y"], model.evaluate(inputs)["y"])


@pytest.mark.parametrize("text", ["blocks:h_split=8", "blocks:h_split=8,fuse"])
def test_splits_that_do_not_fit_are_refused(text):
    with pytest.raises(tw.TilewrightError, match=re.compile(r"limit of 65536.*Lower h_split", re.DOTALL)):
        build(convolutions((1, 64, 64, 64), [Conv(64)] * 2), with_scratchpad(1 << 16), schedule=text)


def test_slicing_needs_a_scratchpad():
    with pytest.raises(tw.TilewrightError, match="has no scratchpad"):
        build(convolutions((1, 8, 8, 8), [Conv(8)]), "generic", schedule=tw.Slicing())


@pytest.mark.parametrize("text", ["blocks:h_split=0", "blocks:w_split=2", "blocks:k_split=-1", "blocks:k_split"])
def test_bad_settings_are_refused(text):
    with pytest.raises(tw.TilewrightError, match="_split"):
        parse_slicing(text)


def test_settings_as_text():
    assert parse_slicing("blocks: k_split = 3, fuse") == tw.Slicing(k_split=3, fuse=True)
    assert parse_slicing("auto") is None
