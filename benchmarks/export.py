"""Real exporters' output as a test of the front end: a vision transformer, a speech model and a detector.

`write` exports each from its trained weights with both of PyTorch's exporters. It needs torch, transformers and
onnxscript, but not Tilewright, so it can have an environment of its own. `check` compiles what `write` left in the
folder and compares the results with ONNX Runtime's. Neither is part of the test suite.
"""

import argparse
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

EXPORTERS = {"torchscript": {"dynamo": False, "opset_version": 17}, "dynamo": {"dynamo": True}}


def _dinov2() -> tuple[Any, dict[str, tuple[int, ...]], list[str]]:
    from transformers import AutoModel

    outputs = ["last_hidden_state", "pooler_output"]
    return AutoModel.from_pretrained("facebook/dinov2-small"), {"pixel_values": (1, 3, 224, 224)}, outputs


def _whisper() -> tuple[Any, dict[str, tuple[int, ...]], list[str]]:
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return encoder, {"input_features": (1, 80, 3000)}, ["last_hidden_state"]


def _detr() -> tuple[Any, dict[str, tuple[int, ...]], list[str]]:
    """With transformers' own ResNet as the backbone: the checkpoint asks for timm's, which needs torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    repository = "facebook/detr-resnet-50"
    config = DetrConfig.from_pretrained(repository)
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    trained = load_file(hf_hub_download(repository, "model.safetensors"))
    renamed = {_from_timm(key): value for key, value in trained.items()}
    detector, loading = DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=renamed, output_loading_info=True
    )
    assert not loading["missing_keys"], loading
    return detector, {"pixel_values": (1, 3, 256, 320)}, ["logits", "pred_boxes"]


def _from_timm(key: str) -> str:
    """The name of a ResNet's tensor in transformers, from its name in timm."""
    parts = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    key = re.sub(r"(?<=model\.)(conv|bn)1", lambda found: f"embedder.embedder.{parts[found[1]]}", key)
    key = re.sub(r"layer(\d)\.", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.", key)
    key = re.sub(r"downsample\.(\d)", lambda found: f"shortcut.{parts[found[1]]}", key)
    return re.sub(r"\b(conv|bn)(\d)", lambda found: f"layer.{int(found[2]) - 1}.{parts[found[1]]}", key)


SOURCES = {"dinov2": _dinov2, "whisper": _whisper, "detr": _detr}


def write(folder: Path, name: str) -> bool:
    import torch

    network, shapes, outputs = SOURCES[name]()

    class Selected(torch.nn.Module):
        """The network with plain tensors for results."""

        def __init__(self) -> None:
            super().__init__()
            self.model = network

        def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
            results = self.model(x)
            return tuple(results[output] for output in outputs)

    random = np.random.default_rng(0)
    inputs = {key: random.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / f"{name}.npz", **inputs)
    examples = tuple(map(torch.from_numpy, inputs.values()))
    for exporter, options in EXPORTERS.items():
        path = folder / f"{name}-{exporter}.onnx"
        with torch.no_grad():
            torch.onnx.export(
                Selected().eval(), examples, path, input_names=list(inputs), output_names=outputs, **options
            )
        print(f"wrote {path}", flush=True)
    return True


def check(folder: Path, name: str) -> bool:
    import tilewright as tw
    from benchmarks.agreement import FLOAT_TOLERANCE, relative_error
    from benchmarks.peers import reference

    inputs = dict(np.load(folder / f"{name}.npz"))
    passed = True
    for exporter in EXPORTERS:
        path = folder / f"{name}-{exporter}.onnx"
        start = time.perf_counter()
        try:
            results = tw.compile(path, inputs=inputs).run(inputs)
        except tw.TilewrightError as refusal:
            print(f"{path.name}: FAILED: {refusal}", flush=True)
            passed = False
            continue
        seconds = time.perf_counter() - start
        error = relative_error(results.values(), reference(path, inputs))
        verdict = "agrees" if error <= FLOAT_TOLERANCE else "FAILED"
        print(
            f"{path.name}: {verdict}; off by {error:.0e} of the largest output; first result in {seconds:.0f} s",
            flush=True,
        )
        passed &= error <= FLOAT_TOLERANCE
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("action", choices=["write", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=SOURCES, nargs="+", default=list(SOURCES))
    options = parser.parse_args()
    action = write if options.action == "write" else check
    passed = [action(options.folder, name) for name in options.only]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
