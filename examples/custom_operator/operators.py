"""The model's two custom operators: one as a loop nest, and one in C++."""

from pathlib import Path

import numpy as np

import tilewright as tw


def block_dc(signal, filtered, pole):
    for t in range(1, signal.shape[0]):
        filtered[t] = signal[t] - signal[t - 1] + pole * filtered[t - 1]


BLOCK_DC = tw.CustomOp(
    "BlockDC", domain="example.dsp", attributes={"pole": 0.95}, outputs=lambda signal: signal, body=block_dc
)


def amplitudes_of(frame, frequencies):
    if frame.dtype != np.float32 or len(frame.shape) != 1:
        raise ValueError("the frame must be a float32 vector")
    return frequencies


def windowed_dft(frame, frequencies, sample_rate):
    t = np.arange(len(frame))
    window = 0.5 - 0.5 * np.cos(2 * np.pi * t / len(frame))
    return 4 * np.abs(np.exp(-2j * np.pi * np.outer(frequencies, t) / sample_rate) @ (frame * window)) / len(frame)


GOERTZEL = tw.CustomOp(
    "Goertzel",
    domain="example.dsp",
    attributes={"sample_rate": None},
    outputs=amplitudes_of,
    source=Path(__file__).with_name("goertzel.cpp"),
    symbol="goertzel",
    scratch=lambda frame, frequencies: frame,
    arguments=lambda frame, frequencies, sample_rate: [frame.shape[0], frequencies.shape[0], float(sample_rate)],
    reference=windowed_dft,
)
