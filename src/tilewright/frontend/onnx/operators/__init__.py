"""ONNX operators as core operations. The registry loads every module here."""
