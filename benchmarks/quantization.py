"""What quantization costs in accuracy, on inputs that calibration did not see.

    python -m benchmarks.quantization [resnet18] [digits] [minilm]

The figures come from the compiled code, and the float results from ONNX Runtime.
"""

import argparse
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw
from benchmarks.models import MODELS, samples
from benchmarks.models.quantized import quantize as quantize_with_onnx_runtime
from benchmarks.models.storage import hub_file
from tilewright.quantize.errors import Noise

Inputs = dict[str, np.ndarray]
DIGITS = Path(__file__).resolve().parents[1] / "examples" / "digits"


def onnx_runtime(model: Path | onnx.ModelProto, inputs: list[Inputs]) -> np.ndarray:
    """The first output for each of `inputs`, without the fused kernels whose sums can saturate."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    source = model if isinstance(model, Path) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, x)[0] for x in inputs])


def quantized(path: Path, precision: str, calibration: list[Inputs], inputs: list[Inputs]) -> tuple[np.ndarray, str]:
    """The compiled code's first output for each of `inputs`, and the table's last two cells."""
    model = tw.compile(path, inputs=inputs[0], quantize=precision, calibration=calibration)
    results = [next(iter(model.run(x).values())) for x in inputs]
    same = all(
        np.array_equal(y, next(iter(model.evaluate(x).values()))) for x, y in zip(inputs[:4], results, strict=False)
    )
    return np.concatenate(results), f"{model.report['float_ops']} | {'yes' if same else 'NO'}"


def snr(exact: np.ndarray, approximate: np.ndarray) -> str:
    noise = Noise()
    noise.add(exact, approximate)
    return f"{noise.snr_db:.1f} dB"


def crops(count: int, seed: int, names: tuple[str, ...]) -> list[Inputs]:
    from skimage import data, transform

    random, found = np.random.default_rng(seed), []
    for number in range(count):
        photograph = getattr(data, names[number % len(names)])()
        photograph = photograph[0] if isinstance(photograph, tuple) else photograph
        side = int(min(photograph.shape[:2]) * random.uniform(0.4, 1.0))
        top, left = (random.integers(extent - side + 1) for extent in photograph.shape[:2])
        crop = transform.resize(photograph[top : top + side, left : left + side], (224, 224))
        normalized = (crop - samples.IMAGENET_MEAN) / samples.IMAGENET_DEVIATION
        found.append({"input": normalized.transpose(2, 0, 1)[None].astype(np.float32)})
    return found


def resnet18(precisions: list[str]) -> Iterator[tuple[str, str, str]]:
    path, photographs = MODELS["resnet18"].path(), ("chelsea", "coffee", "astronaut", "rocket")
    calibration = crops(16, 0, photographs)
    held_out = crops(8, 1, photographs) + crops(8, 2, ("stereo_motorcycle", "immunohistochemistry"))
    exact = onnx_runtime(path, held_out)

    def figures(logits: np.ndarray) -> str:
        return f"{snr(exact[:8], logits[:8])} on other crops, {snr(exact[8:], logits[8:])} on other photographs"

    if "int8" in precisions:
        peer = quantize_with_onnx_runtime(path, calibration)
        yield "int8 by ONNX Runtime", figures(onnx_runtime(peer, held_out)), " | "
    for precision in precisions:
        logits, checks = quantized(path, precision, calibration, held_out)
        yield precision, figures(logits), checks


def digits(precisions: list[str]) -> Iterator[tuple[str, str, str]]:
    from sklearn.datasets import load_digits

    path, labels = DIGITS / "digits.onnx", np.load(DIGITS / "labels.npy")
    held_out = np.load(DIGITS / "samples.npz")["image"]
    unseen = {image.tobytes() for image in held_out}
    images = (load_digits().images[:, None] / 16).astype(np.float32)
    calibration = [{"image": image[None]} for image in images if image.tobytes() not in unseen][:100]
    inputs = [{"image": image[None]} for image in held_out]

    def score(probabilities: np.ndarray) -> str:
        return f"{(probabilities.argmax(1) == labels).mean():.1%} of {len(labels)} digits right"

    yield "float", score(onnx_runtime(path, inputs)), " | "
    for precision in precisions:
        probabilities, checks = quantized(path, precision, calibration, inputs)
        yield precision, score(probabilities), checks


def tokenized(texts: list[str], length: int = 128) -> list[Inputs]:
    """By BERT's rule: lower case, split at punctuation, and then the longest known piece first."""
    words = hub_file("Xenova/all-MiniLM-L6-v2", "vocab.txt").read_text("utf-8").split("\n")
    numbers = {word: number for number, word in enumerate(words)}

    def pieces(word: str, prefix: str = "") -> list[int]:
        end = next((end for end in range(len(word), 0, -1) if prefix + word[:end] in numbers), 0)
        return [numbers[prefix + word[:end]], *pieces(word[end:], "##")] if end else []

    found = []
    for text in texts:
        ids = [piece for word in re.findall(r"[a-z0-9]+|\S", text.lower()) for piece in pieces(word)][: length - 2]
        padded = np.array([[numbers["[CLS]"], *ids, numbers["[SEP]"], *[0] * (length - 2 - len(ids))]], np.int64)
        mask = (padded != 0).astype(np.int64)
        found.append({"input_ids": padded, "attention_mask": mask, "token_type_ids": np.zeros_like(padded)})
    return found


def sentences(text: str, count: int) -> list[str]:
    found = re.findall(r"[A-Z][a-z]+(?:,? [A-Za-z-]+){5,}\.", " ".join(text.split()))
    return found[:: len(found) // count][:count]


def minilm(precisions: list[str]) -> Iterator[tuple[str, str, str]]:
    """Calibrated on sentences from Python's manual, and tried on those of scikit-learn's data set descriptions."""
    from importlib.resources import files
    from pydoc_data.topics import topics

    descriptions = sorted(x for x in files("sklearn.datasets.descr").iterdir() if x.name.endswith(".rst"))
    calibration = tokenized(sentences(" ".join(topics.values()), 16))
    held_out = tokenized(sentences(" ".join(x.read_text("utf-8") for x in descriptions), 12))
    mask = np.concatenate([x["attention_mask"] for x in held_out])[..., None]

    def embeddings(states: np.ndarray) -> np.ndarray:
        pooled = (states * mask).sum(1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    path = MODELS["minilm"].path()
    exact = embeddings(onnx_runtime(path, held_out))
    for precision in precisions:
        states, checks = quantized(path, precision, calibration, held_out)
        cosines = (embeddings(states) * exact).sum(1)
        yield precision, f"cosine {cosines.mean():.5f} on average, {cosines.min():.5f} at worst", checks


def main() -> None:
    studies = {study.__name__: study for study in (resnet18, digits, minilm)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(studies))
    parser.add_argument("--precisions", nargs="+", default=["int8", "fx8", "fx16", "fx32"])
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(studies):
        parser.error(f"no model is called {unknown.pop()!r}")
    logging.disable(logging.WARNING)
    print("| Model | Format | Result | `float_ops` | Equals `evaluate` |\n|---|---|---|---|---|")
    for name in arguments.models or studies:
        for row in studies[name](arguments.precisions):
            print(f"| {name} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
