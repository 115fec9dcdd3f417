"""Each kernel's size and seeded arguments. At the default sizes the arrays take from 2 to 32 MB."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.nests import kernels


@dataclass(frozen=True)
class Case:
    kernel: Callable[..., None]
    size: int
    """The length of an axis."""
    axes: int
    build: Callable[[np.random.Generator, int], list]

    @property
    def name(self):
        return self.kernel.__name__

    def scaled(self, scale):
        """The size at which the arrays take `scale` times the memory."""
        return round(self.size * scale ** (1 / self.axes))

    def arguments(self, size):
        names = self.kernel.__code__.co_varnames[: self.kernel.__code__.co_argcount]
        return dict(zip(names, self.build(np.random.default_rng(0), size), strict=True))


def squares(rng, n, count, dtype=np.float64):
    return [rng.random((n, n), dtype) for _ in range(count)]


def dominant(rng, n):
    """Symmetric with a heavy diagonal, so that it factors without pivoting."""
    matrix = rng.random((n, n))
    return matrix + matrix.T + 2 * n * np.eye(n)


def steps(n, most):
    return min(most, max(2, n // 4))


CASES = [
    Case(kernels.jacobi_1d, 400_000, 1, lambda rng, n: [rng.random(n), rng.random(n), steps(n, 100)]),
    Case(kernels.jacobi_2d, 1000, 2, lambda rng, n: [*squares(rng, n, 2), steps(n, 40)]),
    Case(kernels.gauss_seidel, 1000, 2, lambda rng, n: [*squares(rng, n, 2), steps(n, 20)]),
    Case(kernels.heat_3d, 100, 3, lambda rng, n: [rng.random((n, n, n)), rng.random((n, n, n)), steps(n, 20)]),
    Case(kernels.fdtd_2d, 900, 2, lambda rng, n: [*squares(rng, n, 3), rng.random(steps(n, 40)), steps(n, 40)]),
    Case(kernels.gemm, 700, 2, lambda rng, n: [*squares(rng, n, 3), 1.5, 1.25]),
    Case(kernels.two_products, 500, 2, lambda rng, n: squares(rng, n, 5)),
    Case(kernels.syrk, 700, 2, lambda rng, n: [*squares(rng, n, 2), 1.5, 1.25]),
    Case(kernels.lu, 1000, 2, lambda rng, n: [dominant(rng, n)]),
    Case(kernels.cholesky, 1000, 2, lambda rng, n: [dominant(rng, n)]),
    Case(kernels.triangular_solve, 2000, 2, lambda rng, n: [np.zeros(n), dominant(rng, n), rng.random(n)]),
    Case(kernels.floyd_warshall, 700, 2, lambda rng, n: [rng.integers(1, 1000, (n, n), np.int32)]),
    Case(
        kernels.alignment,
        2000,
        2,
        lambda rng, n: [np.zeros((n, n), np.int32), *rng.integers(0, 4, (2, n - 1), np.uint8)],
    ),
    Case(kernels.unsharp_mask, 1200, 2, lambda rng, n: squares(rng, n, 4, np.float32)),
]
