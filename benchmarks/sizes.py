"""One build for a range of sizes, against ONNX Runtime and against builds for one size: `python -m benchmarks.sizes`.

Each row checks the results against ONNX Runtime's first. Compile times run to the first result, with an empty cache.
"""

import argparse
import itertools
import logging
import os
import tempfile
import time

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tilewright as tw
from benchmarks.models import samples
from benchmarks.models.catalogue import MODELS
from benchmarks.models.storage import hub_file
from benchmarks.table import milliseconds, print_heading, print_row
from benchmarks.timing import interleaved_medians

RANDOM = np.random.default_rng(0)
SENTENCES = (9, 12, 14, 17, 19, 22, 24, 27, 31, 36, 47, 111)
"""Lengths in tokens, with a mean of 31."""


def peer(source) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(
        source.SerializeToString() if isinstance(source, onnx.ModelProto) else source, options
    )


def built(source, feed, **options) -> tuple[tw.CompiledModel, float]:
    start = time.perf_counter()
    model = tw.compile(source, **options)
    model.run(feed)
    return model, time.perf_counter() - start


def check(model, session, feed, tolerance=1e-3) -> None:
    for ours, theirs in zip(model.run(feed).values(), session.run(None, feed), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def compare(name, source, ranged, feeds, seconds, fixed=True, tolerance=1e-3, **options) -> None:
    """A row for a pass over `feeds`."""
    (model, compile_seconds), session = ranged, peer(source)
    for feed in feeds:
        check(model, session, feed, tolerance)
    sides = {"ours": lambda: [model.run(x) for x in feeds], "peer": lambda: [session.run(None, x) for x in feeds]}
    if fixed:
        single, fixed_seconds = built(source, feeds[0], inputs=feeds[0], **options)
        sides["fixed"] = lambda: single.run(feeds[0])
    times = interleaved_medians(sides, seconds)
    cells = [milliseconds(times["ours"]), f"{times['peer'] / times['ours']:.2f}"]
    if fixed:
        weights = model.report["weights_bytes"] / single.report["weights_bytes"]
        cells += [f"{x:.2f}" for x in (times["ours"] / times["fixed"], weights, compile_seconds / fixed_seconds)]
    print_row(name, [*cells, "-", "-", "-"][:5])


def sentence(length: int) -> dict[str, np.ndarray]:
    ids = RANDOM.integers(2000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def minilm(seconds: float) -> None:
    dims = {"batch_size": 1, "sequence_length": (1, 256)}
    path = hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ranged, session = built(path, sentence(8), dims=dims), peer(path)
    for length in range(1, 257):
        check(ranged[0], session, sentence(length))
    compare("minilm, mixed", path, ranged, list(map(sentence, SENTENCES)), seconds, fixed=False)
    for length in (8, 32, 128, 256):
        compare(f"minilm, {length}", path, ranged, [sentence(length)], seconds)
    path = hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    # A difference of one ulp changes how an activation rounds, and ONNX Runtime differs from itself by as much.
    ranged = built(path, sentence(8), dims=dims)
    compare("minilm int8, mixed", path, ranged, list(map(sentence, SENTENCES)), seconds, fixed=False, tolerance=0.1)


def opened(name: str, axes: dict[int, str]) -> onnx.ModelProto:
    """The model with names for these axes of its input."""
    model = onnx.load(MODELS[name].path())
    for axis, label in axes.items():
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = label
    model.graph.output[0].type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    return model


def images(seconds: float) -> None:
    dims = {"batch": (1, 4), "height": (32, 640), "width": (32, 640)}
    for name in ("resnet18", "segmenter"):
        source = opened(name, {0: "batch", 2: "height", 3: "width"})
        feeds = {x: {"input": samples.imagenet(x[0], RANDOM, x[1])} for x in ((4, 96), (1, 224), (1, 640), (1, 32))}
        ranged = built(source, feeds[1, 32], dims=dims)
        for (batch, side), feed in feeds.items():
            compare(f"{name}, {batch}x{side}", source, ranged, [feed], seconds)


def speech_of_any_length() -> onnx.ModelProto:
    """The encoder as an exporter writes it for an open length: its reshapes keep that, and it cuts its table to it."""
    model = opened("speech", {2: "frames"})
    graph, stored = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    for node in (node for node in graph.node if node.op_type == "Reshape"):
        shape = numpy_helper.to_array(stored[node.input[1]])
        stored[node.input[1]].CopyFrom(numpy_helper.from_array(np.array([0, 0, *shape[2:]]), node.input[1]))
    adding = next(node for node in graph.node if "pos_embed" in node.input)
    graph.initializer.extend(numpy_helper.from_array(np.array([n]), name) for n, name in enumerate(("zero", "one")))
    graph.node.append(helper.make_node("Shape", adding.input[:1], ["steps"], start=1, end=2))
    graph.node.append(helper.make_node("Slice", ["pos_embed", "zero", "steps", "one"], ["places"]))
    adding.input[1] = "places"
    return model


def audio(seconds: float) -> None:
    source = speech_of_any_length()
    feeds = {n: {"input": RANDOM.standard_normal((1, 80, n), np.float32)} for n in (37, 301, 1200)}
    ranged = built(source, feeds[37], dims={"batch": 1, "frames": (1, 1200)})
    for frames, feed in feeds.items():
        compare(f"speech, {frames}", source, ranged, [feed], seconds)
    path, rate = MODELS["silero_vad"].path(), {"sr": np.array(16000)}
    feeds = {n: samples.voice(1, RANDOM, n) | rate for n in (512, 576)}
    ranged = built(path, feeds[576], shapes={"input": (1, (512, 576)), "state": (2, 1, 128)}, consts=rate)
    for window, feed in feeds.items():
        compare(f"silero_vad, {window}", path, ranged, [feed], seconds, consts=rate)


def piper(seconds: float) -> None:
    path = hub_file("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")

    def phonemes(count: int) -> dict[str, np.ndarray]:
        """Between a start and an end, each followed by a pad. Both noise scales are 0."""
        ids = [1, 0, *itertools.chain(*((x, 0) for x in RANDOM.integers(14, 39, count))), 2]
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}

    feeds = {count: phonemes(count) for count in (12, 120)}
    ranged = built(path, feeds[12], dims={"batch_size": 1, "phonemes": (1, 512), "/ReduceMax_output_0": (1, 4000)})
    for count, feed in feeds.items():
        compare(f"piper, {count}", path, ranged, [feed], seconds, fixed=False)


def main() -> None:
    groups = {run.__name__: run for run in (minilm, images, audio, piper)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(groups), metavar="|".join(groups))
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each side is timed")
    arguments = parser.parse_args()
    logging.getLogger("tilewright").setLevel(logging.ERROR)
    columns = ["ms", "ONNX Runtime's time over ours", "Time over a fixed build's", "Weights", "Compile time"]
    print_heading("One thread. The last three columns are ratios to a build for that one size.", columns)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE"] = cache
        for name in arguments.groups:
            groups[name](arguments.seconds)


if __name__ == "__main__":
    main()
