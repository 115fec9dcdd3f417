"""Writes shrink.onnx, which turns a 32x32 drawing of bytes into the 8x8 image that the digits model reads."""

from pathlib import Path

import onnx

MODEL = """<ir_version: 10, opset_import: ["": 21]>
shrink (uint8[1, 1, 32, 32] drawing) => (float[1, 1, 8, 8] image) <float white = {255}> {
    ink = Cast<to = 1>(drawing)
    blocks = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(ink)
    image = Div(blocks, white)
}"""

onnx.save(onnx.parser.parse_model(MODEL), Path(__file__).with_name("shrink.onnx"))
