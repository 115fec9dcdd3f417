"""Writes a model that tells which telephone key sounds in a frame: `python make_model.py keypad.onnx`."""

import sys

import numpy as np
import onnx

TEXT = """
<ir_version: 10, opset_import: ["": 21, "example.dsp": 1]>
keypad (float[256] frame) => (float[17] probabilities)
<float[8] frequencies = {697, 770, 852, 941, 1209, 1336, 1477, 1633}>
{
    centered = example.dsp.BlockDC(frame)
    amplitudes = example.dsp.Goertzel<sample_rate = 8000>(centered, frequencies)
    evidence = MatMul(amplitudes, weights)
    scores = Add(evidence, bias)
    probabilities = Softmax(scores)
}
"""

# A key is one of four low tones with one of four high ones. The last class is silence.
weights, bias = np.zeros((8, 17), np.float32), np.zeros(17, np.float32)
for key in range(16):
    weights[[key // 4, 4 + key % 4], key] = 20
bias[16] = 6

model = onnx.parser.parse_model(TEXT)
model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
model.graph.initializer.append(onnx.numpy_helper.from_array(bias, "bias"))
onnx.save(model, sys.argv[1])
