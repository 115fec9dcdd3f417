"""Code for NVIDIA GPUs, on the emulator and through nvcc. The long runs are:

python -m tests.gpu graphs --count 500     random graphs
python -m tests.gpu polybench              PolyBench at the MINI size
python -m tests.gpu models                 the float benchmark models

With `--nvcc` each is also built, and `--nvcc --no-run` only builds, at the full sizes.
"""
