"""The table of models, and their groups."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.models import attention, convolutional, samples
from benchmarks.models.quantized import quantize
from benchmarks.models.storage import cached, data_file, hub_file

Inputs = dict[str, np.ndarray]
Sampler = Callable[[int, np.random.Generator], Inputs]


@dataclass(frozen=True)
class Model:
    name: str
    description: str
    path: Callable[[], Path]
    """Gives the ONNX file, after building or downloading it if need be. Raises `Unavailable`."""
    sampler: Sampler
    consts: Mapping[str, int] = field(default_factory=dict)
    """Inputs that Tilewright freezes at compile time. `inputs` leaves them out."""
    takes_batches: bool = True
    quantized: bool = False

    def inputs(self, batch: int = 1, seed: int = 0) -> Inputs:
        return self.sampler(batch, np.random.default_rng(seed))

    def with_consts(self, inputs: Inputs) -> Inputs:
        """The inputs as a runtime that freezes nothing takes them."""
        return inputs | {name: np.array(value, np.int64) for name, value in self.consts.items()}


def _one(name: str, sample: Callable[..., np.ndarray], *arguments: object) -> Sampler:
    return lambda batch, random: {name: sample(batch, random, *arguments)}


def _built(
    name: str, description: str, build: Callable[[], onnx.ModelProto], sampler: Sampler, **options: bool
) -> Model:
    return Model(name, description, partial(cached, name, build), sampler, **options)


def _stored(name: str, description: str, sampler: Sampler, **options: object) -> Model:
    path = partial(data_file, f"{name}.onnx")
    return Model(name, description, path, sampler, quantized=name.endswith("_int8"), **options)


def _int8(model: Model) -> Model:
    def build() -> onnx.ModelProto:
        return quantize(model.path(), (model.inputs(4, seed) for seed in range(100, 104)))

    description = f"{model.description}; quantized by ONNX Runtime"
    return _built(f"{model.name}_int8", description, build, model.sampler, quantized=True)


def _cifar(batch: int, random: np.random.Generator) -> np.ndarray:
    return samples.photographs(batch, random, 32) * 255


_IMAGENET = _one("input", samples.imagenet)
_RESNET18 = _built("resnet18", "ResNet-18, timm's trained weights", partial(convolutional.resnet, 18), _IMAGENET)
_MOBILENET = _built("mobilenetv2", "MobileNetV2, seeded random weights", convolutional.mobilenet_v2, _IMAGENET)
_MINILM_FILE = partial(hub_file, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

_ALL = [
    _RESNET18,
    _built("resnet50", "ResNet-50, timm's trained weights", partial(convolutional.resnet, 50), _IMAGENET),
    _MOBILENET,
    _built("minilm", "all-MiniLM-L6-v2 at 128 tokens", lambda: onnx.load(_MINILM_FILE()), samples.tokens),
    _stored("resnet8", "MLPerf Tiny image classification", _one("input_1", _cifar)),
    _stored("vww_mobilenet", "MLPerf Tiny visual wake words", _one("input_1", samples.photographs, 96)),
    _stored("kws_dscnn", "MLPerf Tiny keyword spotting", _one("input_1", samples.features, (49, 10, 1))),
    _stored("ad_autoencoder", "MLPerf Tiny anomaly detection", _one("input_1", samples.features, (640,))),
    _stored("mnist", "the ONNX model zoo's MNIST", _one("Input3", samples.strokes), takes_batches=False),
    _built("vit", "vision transformer, seeded random weights", attention.vision_transformer, _IMAGENET),
    _built(
        "speech",
        "speech encoder, seeded random weights",
        attention.speech_encoder,
        _one("input", samples.features, (80, 1200)),
    ),
    _stored("silero_vad", "Silero voice activity detector, one window", samples.voice, consts={"sr": 16000}),
    _built(
        "segmenter",
        "segmentation network, seeded random weights",
        convolutional.segmenter,
        _one("input", samples.imagenet, 256),
    ),
    _int8(_RESNET18),
    _int8(_MOBILENET),
    _stored("resnet8_int8", "MLPerf Tiny image classification", _one("input_1_int8", samples.pixels, 32)),
    _stored("vww_mobilenet_int8", "MLPerf Tiny visual wake words", _one("input_1_int8", samples.pixels, 96)),
    _stored("kws_dscnn_int8", "MLPerf Tiny keyword spotting", _one("input_1", samples.features, (49, 10, 1), np.int8)),
    _stored("ad_autoencoder_int8", "MLPerf Tiny anomaly detection", _one("input_1", samples.features, (640,), np.int8)),
]
_TINY = ("resnet8", "vww_mobilenet", "kws_dscnn", "ad_autoencoder")

MODELS = {model.name: model for model in _ALL}
GROUPS = {
    "suite": ("resnet18", "resnet50", "mobilenetv2", "minilm", *_TINY),
    "added": ("vit", "speech", "silero_vad", "segmenter"),
    "int8": ("resnet18_int8", "mobilenetv2_int8"),
    "tiny": _TINY,
    "tiny_int8": tuple(f"{name}_int8" for name in _TINY),
    "all": tuple(MODELS),
}


def select(names: Iterable[str]) -> list[Model]:
    """The models that these names of models and groups stand for, each once."""
    return [MODELS[member] for member in dict.fromkeys(m for name in names for m in GROUPS.get(name, (name,)))]


def add_selection(parser: argparse.ArgumentParser, default: str, others: Iterable[str] = ()) -> None:
    """Give a command the argument `models`, for `select`. It also accepts the names in `others`."""
    names = [*GROUPS, *others, *MODELS]
    known = ", ".join(names)

    def checked(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"no model or group is called {name!r}; choose from {known}")
        return name

    parser.add_argument("models", nargs="*", type=checked, default=[default], help=f"{known} (default: {default})")
