"""Kernels: what one function computes, as formulas without an order of loops."""
