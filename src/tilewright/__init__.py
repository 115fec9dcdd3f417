"""Tilewright compiles ONNX models and loop nests to readable, dependency-free C++."""
