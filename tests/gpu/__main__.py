"""Runs many programs on the emulator, and compares their results and their traffic with what they should be."""

import argparse
import itertools
import os
import sys
from functools import partial
from pathlib import Path

import onnx
import onnxruntime

import tilewright as tw
from benchmarks.gpu.cases import polybench
from benchmarks.models import attention, select
from benchmarks.polybench.suite import kernels
from tests.gpu.checks import TARGETS, build, traffic
from tests.harness import assert_close
from tests.random_graphs.case import model_of
from tests.random_graphs.check import mismatch
from tests.random_graphs.generator import BATCH, generate

SMALLER = {"resnet18": 64, "resnet50": 32, "mobilenetv2": 64, "segmenter": 32, "minilm": 16, "vit": 32, "speech": 64}
REBUILT = {"vit": attention.vision_transformer, "speech": attention.speech_encoder}


def batches(seeds, size):
    """Graphs share a model, which saves runs of the compilers, unless one's traffic would hide errors in another's."""

    def kind(case):
        steering = [node for node in case.nodes if node.op_type in ("If", "Loop", "Compress", "NonZero")]
        counts = (case.tensors.get(node.input[0]) for node in steering if node.op_type == "Loop")
        is_unbounded = any(not (x and x.is_constant) for x in counts)
        return case.opset, "unbounded" if is_unbounded else "steered" if steering else "plain"

    for (opset, control), group in itertools.groupby(sorted(map(generate, seeds), key=kind), kind):
        while part := list(itertools.islice(group, size)):
            yield f"{len(part)} {control} graphs of opset {opset} from seed {part[0].seed}", partial(graphs, part)


def graphs(cases, compile):
    """Each kind gives the compiled model, its inputs, and a function that asserts that its results are right."""

    def check(results):
        for case in cases:
            assert not (fault := mismatch(case, results)), f"seed {case.seed}: {fault}"

    return compile(model_of(*cases)), {name: x for case in cases for name, x in case.feeds().items()}, check


def kernel_of_polybench(kernel, is_whole, compile):
    case = polybench(kernel, compile, small=not is_whole)
    return (
        case.compiled,
        case.inputs,
        lambda results: _compare(results, case.compiled.nest.reference()(case.inputs), case.tolerance),
    )


def benchmark_model(model, is_whole, compile):
    source, inputs = model.path(), model.inputs()
    if model.name in SMALLER and not is_whole:
        length, longest = SMALLER[model.name], max(max(x.shape) for x in inputs.values())
        inputs = {name: x[tuple(slice(length if n == longest else n) for n in x.shape)] for name, x in inputs.items()}
        source = REBUILT[model.name](length) if model.name in REBUILT else _for_any_shape(source)
    options = {"inputs": inputs, "consts": model.consts}
    return (
        compile(source, **options),
        inputs,
        lambda x: _compare(x, _reference(source, model.with_consts(inputs)), 1e-3),
    )


def _for_any_shape(path):
    model = onnx.load(path)
    del model.graph.value_info[:]
    for port in (*model.graph.input, *model.graph.output):
        for axis in port.type.tensor_type.shape.dim:
            axis.Clear()
    return model


def _reference(source, inputs):
    session = onnxruntime.InferenceSession(
        source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    )
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, inputs), strict=True))


def _compare(results, wanted, tolerance):
    for name, array in results.items():
        assert_close(array, wanted[name].reshape(array.shape), tolerance)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("kind", choices=("graphs", "polybench", "models"))
    parser.add_argument("names", nargs="*", help="of kernels or models (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--batch", type=int, default=BATCH, help="the graphs in one model")
    parser.add_argument("--target", choices=TARGETS, action="append", help="default: each")
    parser.add_argument("--nvcc", action="store_true", help="also build each, without a warning or a spill")
    parser.add_argument(
        "--no-run", action="store_true", help="emulate nothing, and keep models and kernels at their full sizes"
    )
    options = parser.parse_args()
    os.environ.update({} if options.no_run else {"TILEWRIGHT_VERIFY": "1", "TILEWRIGHT_EMULATE": "1"})
    if options.kind == "graphs":
        programs = dict(batches(range(options.seed, options.seed + options.count), options.batch))
    elif options.kind == "polybench":
        found = kernels(Path(os.environ["TILEWRIGHT_DATA"], "polybench"))
        programs = {
            x.name: partial(kernel_of_polybench, x, options.no_run)
            for x in found
            if x.name in options.names or not options.names
        }
    else:
        programs = {
            x.name: partial(benchmark_model, x, options.no_run) for x in select(options.names or ["suite", "added"])
        }
    failures = 0
    for (title, prepare), target in itertools.product(programs.items(), options.target or TARGETS):
        name = f"{title}, {target}"
        try:
            model, inputs, check = prepare(partial(tw.compile, target=target))
            facts = [f"{model.project.source.text.count('__global__')} kernels"]
            if not options.no_run:
                check(model.run(inputs))
                accuracy, counted = traffic(model), model.device().global_bytes
                predicted = model.report["predicted"].get("global_bytes", 0)
                facts += ["agrees", f"{counted:,} bytes of {predicted:,} ({accuracy})"]
            if options.nvcc and build(model):
                facts.append("builds")
            print(f"{name}: {', '.join(facts)}", flush=True)
        except (AssertionError, tw.TilewrightError) as error:
            print(f"{name}: FAILED: {error}", flush=True)
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
