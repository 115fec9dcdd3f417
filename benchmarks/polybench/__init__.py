"""PolyBench/C through `tilewright optimize`."""
