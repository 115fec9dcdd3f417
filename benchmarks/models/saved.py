"""The files that ONNX Runtime's optimizers and quantizers make of a model."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.models.network import Network

FLOAT_FORMS = ("extended", "transformers")
QUANTIZED_FORMS = ("dynamic", "dynamic_extended", "transformers_dynamic", "qdq", "qdq_extended", "qoperator")
"""A name lists the tools in the order in which they are applied."""


def classifier(size: int = 112, width: int = 32) -> onnx.ModelProto:
    """A CNN with each thing that ONNX Runtime fuses or has a QLinear form for: residuals, gates, pools and a Concat."""
    net = Network("cnn", np.random.default_rng(0).standard_normal((1, 3, size, size), np.float32))
    x = net.node("stem", "Relu", net.batch_norm("stem.bn", net.convolution("stem", net.input, width, 3, stride=2)))
    for index in range(3):
        path, channels = f"stage.{index}", x.shape[1]
        y = net.node(path, "LeakyRelu", net.convolution(f"{path}.conv1", x, channels, 3, bias=True), alpha=0.1)
        x = net.node(
            path, "Relu", net.node(path, "Add", net.convolution(f"{path}.conv2", y, channels, 3, bias=True), x)
        )
        gate = net.convolution(f"{path}.gate", net.node(path, "GlobalAveragePool", x), channels, 1, bias=True)
        x = net.node(path, "Mul", x, net.node(path, "Sigmoid", gate))
        y = net.convolution(f"{path}.depthwise", x, channels, 3, stride=2, groups=channels, bias=True)
        pooled = net.node(path, "AveragePool" if index else "MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        x = net.node(path, "Concat", net.node(path, "Clip", y, 0.0, 6.0), pooled, axis=1)
        x = net.node(path, "Relu", net.convolution(f"{path}.mix", x, 2 * channels, 1, bias=True))
    x = net.node("", "Flatten", net.node("", "GlobalAveragePool", x))
    return net.finish(net.linear("head", net.node("", "Relu", net.linear("hidden", x, 4 * width)), 10))


def session(source: Path, level: str = "DISABLE_ALL", save_as: Path | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(save_as or "")
    return onnxruntime.InferenceSession(source, options)


def saved_as(form: str, source: Path, samples: Sequence[dict[str, np.ndarray]]) -> Path:
    """The file in that form, which is written beside `source` unless it is there."""
    for tool in form.split("_"):
        result = source.with_stem(f"{source.stem}_{tool}")
        if not result.exists():
            logging.disable(logging.WARNING)  # The tools advise on every call.
            try:
                _apply(tool, source, result, samples)
            finally:
                logging.disable(logging.NOTSET)
        source = result
    return source


def _apply(tool: str, source: Path, result: Path, samples: Sequence[dict[str, np.ndarray]]) -> None:
    """Weights get 7 bits, because ONNX Runtime's own sums of 8-bit ones saturate on x86 processors without VNNI."""
    from onnxruntime import quantization

    if tool == "extended":
        session(source, "ENABLE_EXTENDED", result)
    elif tool == "transformers":
        from onnxruntime.transformers import fusion_options, optimizer

        options = fusion_options.FusionOptions("bert")
        options.enable_shape_inference = False  # It needs sympy.
        fused = optimizer.optimize_model(str(source), "bert", optimization_options=options, opt_level=0)
        fused.save_model_to_file(str(result))
    elif tool == "dynamic":
        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(source, result, reduce_range=True, extra_options=extra)
    else:
        batches = iter(samples)

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> dict[str, np.ndarray] | None:
                return next(batches, None)

        quantization.quant_pre_process(source, result, skip_symbolic_shape=True)
        quantization.quantize_static(
            result,
            result,
            Reader(),
            quant_format={"qdq": quantization.QuantFormat.QDQ, "qoperator": quantization.QuantFormat.QOperator}[tool],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
