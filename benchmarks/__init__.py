"""Benchmarks of Tilewright against its peers. Run them from the checkout, as `python -m benchmarks.NAME`."""

import os

# ONNX Runtime and OpenVINO report usage to their makers unless these are set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("CI", "true")
