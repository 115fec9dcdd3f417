"""Seeded random ONNX graphs, compiled and compared with ONNX Runtime and `onnx.reference`.

python -m tests.random_graphs --count 5000          a long run
python -m tests.random_graphs --seed 1234 --count 1 one graph again
"""
