"""Loop nests against C compilers: `python -m benchmarks.nests`."""
