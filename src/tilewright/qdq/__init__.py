"""Writes a float ONNX model again as a standard QDQ model, keeping its own nodes, names and dynamic shapes."""
