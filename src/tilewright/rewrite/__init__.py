"""Rewrites of a kernel, which come first in a schedule: Winograd, dot products, partial sums and operand copies."""
