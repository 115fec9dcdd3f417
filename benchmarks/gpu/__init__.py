"""The CUDA targets against PyTorch: `python -m benchmarks.gpu`."""
