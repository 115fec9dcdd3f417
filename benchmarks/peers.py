"""The runtimes that Tilewright is compared with, each loaded as a function of no arguments that runs one inference."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.models import Model, Unavailable
from benchmarks.models.catalogue import Inputs
from benchmarks.models.storage import cache_folder

Inference = Callable[[], list[np.ndarray]]


def onnx_runtime(model: Model, inputs: Inputs, threads: int) -> Inference:
    return onnx_runtime_of(model.path(), model.with_consts(inputs), threads)


def reference(path: Path, inputs: Inputs) -> list[np.ndarray]:
    """ONNX Runtime's results for the model as written: its fused int8 kernels saturate on some processors."""
    return onnx_runtime_of(path, inputs, optimize=False)()


def onnx_runtime_of(path: Path | bytes, inputs: Inputs, threads: int = 1, optimize: bool = True) -> Inference:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def openvino(model: Model, inputs: Inputs, threads: int) -> Inference:
    """With static shapes, like Tilewright, and held to f32 where it would drop to 16 bits."""
    try:
        import openvino
    except ImportError as error:
        raise Unavailable("OpenVINO is not installed") from error

    inputs = model.with_consts(inputs)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        # Otherwise it counts two hardware threads of a core as one, and pins the thread that all sides share.
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    core = openvino.Core()
    try:
        network = core.read_model(model.path())
        network.reshape({name: list(value.shape) for name, value in inputs.items()})
        request = core.compile_model(network, "CPU", settings).create_infer_request()
    except Exception as error:  # Its front end's errors share no base class.
        raise Unavailable("OpenVINO does not load it") from error
    return lambda: list(request.infer(inputs, share_inputs=True, share_outputs=True).values())


def ncnn(model: Model, inputs: Inputs, threads: int) -> Inference:
    """Converted by pnnx, and held to f32."""
    try:
        import ncnn
    except ImportError as error:
        raise Unavailable("ncnn is not installed: pip install ncnn, and pip install --no-deps pnnx") from error

    image, *others = inputs.values()
    if others or model.quantized or image.shape[0] != 1:
        raise Unavailable("ncnn is run only on float models with one input, at batch 1")
    folder = _convert_for_ncnn(model, image.shape)
    network = ncnn.Net()
    network.opt.num_threads = threads
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute"):
        setattr(network.opt, f"use_{option}", False)
    if network.load_param(str(folder / "model.ncnn.param")) or network.load_model(str(folder / "model.ncnn.bin")):
        raise Unavailable("ncnn does not load it")

    def infer() -> list[np.ndarray]:
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image[0]).clone())
            return [np.array(extractor.extract("out0")[1])[np.newaxis]]

    return infer


def _convert_for_ncnn(model: Model, shape: tuple[int, ...]) -> Path:
    from importlib.util import find_spec

    folder = cache_folder() / f"{model.name}-ncnn"
    if folder.exists():
        return folder
    # The package's program is run directly, since importing the package would need PyTorch.
    package = find_spec("pnnx")
    if package is None or package.origin is None:
        raise Unavailable("pnnx is not installed: pip install --no-deps pnnx")
    program = Path(package.origin).with_name("pnnx.exe" if sys.platform == "win32" else "pnnx")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        shutil.copy(model.path(), Path(scratch) / "model.onnx")
        command = [program, "model.onnx", f"inputshape=[{','.join(map(str, shape))}]", "fp16=0"]
        subprocess.run(command, cwd=scratch, capture_output=True, check=False)
        results = sorted(Path(scratch).glob("model.ncnn.*"))
        if len(results) != 2:
            raise Unavailable("pnnx does not convert it")
        folder.mkdir()
        for result in results:
            result.replace(folder / result.name)
    return folder


PEERS = {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino, "ncnn": ncnn}
