"""The core operations. Each has its type rule, its NumPy evaluation and its statements in one class."""
