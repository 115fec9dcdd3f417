"""int8 models in QDQ form, made by ONNX Runtime's static quantizer rather than by ours."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx


def quantize(source: Path, calibration: Iterable[dict[str, np.ndarray]]) -> onnx.ModelProto:
    """Unsigned activations and signed weights with a scale for each channel: the form that the peers run fastest."""
    from onnxruntime import quantization

    batches = iter(calibration)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(batches, None)

    with tempfile.TemporaryDirectory() as scratch:
        folded, result = Path(scratch) / "folded.onnx", Path(scratch) / "int8.onnx"
        quantization.quant_pre_process(source, folded, skip_symbolic_shape=True)
        quantization.quantize_static(
            folded,
            result,
            Reader(),
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        return onnx.load(result)
