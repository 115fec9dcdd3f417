"""Whether a file that ONNX Runtime optimized or quantized runs as fast as the plain one, on one thread."""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw
from benchmarks.agreement import relative_error, tolerance
from benchmarks.models import saved, sequence
from benchmarks.table import milliseconds, print_heading, print_row
from benchmarks.timing import interleaved_medians

MODELS = {"transformer": sequence.text_encoder, "cnn": saved.classifier, "lstm": sequence.tagger}
FORMS = saved.FLOAT_FORMS + saved.QUANTIZED_FORMS


def samples_for(model: onnx.ModelProto, count: int = 4) -> list[dict[str, np.ndarray]]:
    random, tensor = np.random.default_rng(1), model.graph.input[0].type.tensor_type
    shape = [axis.dim_value or 1 for axis in tensor.shape.dim]
    if tensor.elem_type == onnx.TensorProto.INT64:
        return [{"input": sequence.token_ids(random, shape[1])} for _ in range(count)]
    return [{"input": random.standard_normal(shape, np.float32)} for _ in range(count)]


def compare(name: str, forms: list[str], folder: Path, seconds: float) -> bool:
    """Prints a row for each form, and says whether all agree with ONNX Runtime."""
    model, source = MODELS[name](), folder / f"{name}.onnx"
    onnx.save(model, source)
    samples, agrees = samples_for(model), True
    inputs = samples[0]
    plain = tw.compile(source, inputs=inputs, threads=1)
    for form in forms:
        if form.startswith("transformers") and name != "transformer":
            continue
        path = saved.saved_as(form, source, samples)
        compiled, peer = tw.compile(path, inputs=inputs, threads=1), saved.session(path, "ENABLE_ALL")
        error = relative_error(compiled.run(inputs).values(), saved.session(path).run(None, inputs))
        agrees &= error <= tolerance(form in saved.QUANTIZED_FORMS)
        sides = {"saved": functools.partial(compiled.run, inputs), "plain": functools.partial(plain.run, inputs)}
        times = interleaved_medians(sides | {"peer": functools.partial(peer.run, None, inputs)}, seconds)
        ratio = f"{times['saved'] / times['plain']:.2f}"
        print_row(name, [form, f"{error:.1e}", *map(milliseconds, times.values()), ratio])
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--form", action="append", choices=FORMS, help="only this form; may be repeated")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each side is timed")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}")
    print_heading("Milliseconds", ["Form", "Error", "Saved file", "Plain file", "ONNX Runtime", "Saved / plain"])
    with tempfile.TemporaryDirectory() as folder:
        forms = arguments.form or list(FORMS)
        results = [compare(name, forms, Path(folder), arguments.seconds) for name in arguments.models or MODELS]
    if not all(results):
        raise SystemExit("A result differs from ONNX Runtime's by more than the tolerance.")


if __name__ == "__main__":
    main()
