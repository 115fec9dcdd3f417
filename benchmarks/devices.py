"""Runs int8 models on the simulators: whether they give the host's bits, and their counts beside the predictions."""

import argparse
import sys
from typing import Any

import numpy as np
import onnx

import tilewright as tw
from benchmarks.agreement import FLOAT_TOLERANCE, relative_error
from benchmarks.models.catalogue import add_selection, select
from benchmarks.models.storage import Unavailable
from benchmarks.table import print_heading, print_row
from tilewright.hardware.units import parse_size

TARGETS = ("hexagon-v66", "cortex-m4", "cortex-m55", "aarch64", "riscv64")
COLUMNS = ("Agrees", "Packets", "MACs/packet", "Predicted", "Copied bytes", "Predicted", "Weights", "RAM")


def convolution(channels: int = 64, size: int = 56, dtype: type = np.int8) -> onnx.ModelProto:
    """A padded 3x3 convolution with a bias and a scale for each channel, between tensors of bytes in NCHW."""
    random = np.random.default_rng(0)
    constants = {
        "x_scale": np.float32(0.02),
        "x_zero": dtype(3),
        "w": random.integers(-127, 128, (channels, channels, 3, 3)).astype(np.int8),
        "w_scale": random.uniform(0.001, 0.002, channels).astype(np.float32),
        "w_zero": np.zeros(channels, np.int8),
        "y_scale": np.float32(0.1),
        "y_zero": dtype(5),
        "bias": random.integers(-5000, 5000, channels).astype(np.int32),
    }
    tensor = f"{np.dtype(dtype).name}[1, {channels}, {size}, {size}]"
    node = f"y = QLinearConv<pads = [1, 1, 1, 1]>(x, {', '.join(constants)})"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> convolution ({tensor} x) => ({tensor} y) {{ {node} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def measure(
    name: str,
    source: Any,
    inputs: dict[str, np.ndarray],
    target: str,
    quantized: bool,
    consts: Any = None,
    max_ram: int | None = None,
) -> bool:
    """Prints a row, and says whether the results agree with the host's."""
    model = tw.compile(source, target, inputs, consts=consts, max_ram=max_ram)
    host = tw.compile(source, "host", inputs, consts=consts)
    error = relative_error(model.run(inputs).values(), host.run(inputs).values())
    agrees = error <= (0 if quantized else FLOAT_TOLERANCE)
    counted, report = model.profile(inputs), model.report
    cells = ["same bits" if error == 0 else f"{error:.1e}" if agrees else "DIFFERS"]
    if packets := counted.get("packets"):
        ratio = report["predicted"]["compute_cycles"] / packets
        cells += [f"{packets:,}", f"{report['macs'] / packets:.1f}", f"{ratio - 1:+.1%}"]
    else:
        cells += ["-"] * 3
    sizes = (
        counted.get("dma_bytes", 0),
        report["predicted"]["dma_bytes"],
        report["weights_bytes"],
        report["ram_bytes"],
    )
    print_row(name, [*cells, *(f"{size:,}" for size in sizes)])
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.devices", description=__doc__)
    add_selection(parser, "tiny_int8")
    parser.add_argument("--target", action="append", help=f"may be repeated (default: {', '.join(TARGETS)})")
    parser.add_argument("--max-ram", type=parse_size, metavar="SIZE", help="for the device's build, such as 256KiB")
    arguments, agreed = parser.parse_args(), []
    image = {"x": np.random.default_rng(0).integers(-128, 128, (1, 64, 56, 56), np.int8)}
    for target in arguments.target or TARGETS:
        print_heading(f"{target}, on its simulator. A Cortex-M's packet is one instruction.", COLUMNS)
        if not arguments.max_ram:
            agreed.append(measure("3x3, 64 to 64", convolution(), image, target, quantized=True))
        for model in select(arguments.models):
            try:
                path, inputs = model.path(), model.inputs()
            except Unavailable as reason:
                print(f"{model.name} is skipped: {reason}", file=sys.stderr)
                continue
            agreed.append(measure(model.name, path, inputs, target, model.quantized, model.consts, arguments.max_ram))
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
