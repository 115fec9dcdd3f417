"""Reads ONNX models into graphs. `importer.import_model` is the way in, and `operators` has a file for each family."""
