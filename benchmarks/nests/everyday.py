"""Small functions of the kinds that people give to Numba, with little or nothing for a loop scheduler to reorder."""

import math

import numpy as np

from benchmarks.nests.cases import Case


def inner_product(x, y):
    s = 0.0
    for a, b in zip(x, y):  # noqa: B905
        s += a * b
    return s


def cubed(x):
    return x * x * x


def offsets(values):
    result = np.empty_like(values)
    for k, value in enumerate(values):
        result[k] = cubed(value) - values[-1]
    return result


def tally(labels, totals):
    for label in labels:
        totals[label] += 1


def sparse_rows(indptr, indices, data, x, y):
    for row in range(y.shape[0]):
        for k in range(indptr[row], indptr[row + 1]):
            y[row] += data[k] * x[indices[k]]


def diffusion(u, v, steps):
    for _ in range(steps):
        v[1:-1] = 0.25 * (u[2:] + u[:-2]) + 0.5 * u[1:-1]
        u, v = v, u


def mandelbrot(plane, times):
    for i, c in enumerate(plane):
        z, k = 0j, 0
        while k < 50 and abs(z) <= 2:
            z, k = z * z + c, k + 1
        times[i] = k


def flat_transpose(source, target, n):
    for row in range(n):
        for column in range(n):
            target[row * n + column] = source[column * n + row]


def distances(points):
    n, axes = points.shape
    out = np.empty((n, n))
    for i in range(n):
        for j in range(n):
            total = 0.0
            for k in range(axes):
                d = points[i, k] - points[j, k]
                total += d * d
            out[i, j] = math.sqrt(total)
    return out


def _sparse(rng, n):
    indptr = np.concatenate([[0], np.cumsum(rng.integers(4, 16, n))])
    return [indptr, rng.integers(0, n, indptr[-1]), rng.random(indptr[-1]), rng.random(n), np.zeros(n)]


EVERYDAY = [
    Case(inner_product, 1_000_000, 1, lambda rng, n: [rng.random(n), rng.random(n)]),
    Case(offsets, 1_000_000, 1, lambda rng, n: [rng.random(n)]),
    Case(tally, 1_000_000, 1, lambda rng, n: [rng.integers(0, 256, n), np.zeros(256, np.int64)]),
    Case(sparse_rows, 100_000, 1, _sparse),
    Case(diffusion, 400_000, 1, lambda rng, n: [rng.random(n), rng.random(n), 41]),
    Case(
        mandelbrot,
        100_000,
        1,
        lambda rng, n: [rng.uniform(-2, 1, n) + 1j * rng.uniform(-1, 1, n), np.zeros(n, np.int64)],
    ),
    Case(flat_transpose, 1000, 2, lambda rng, n: [rng.random(n * n), np.zeros(n * n), n]),
    Case(distances, 700, 1, lambda rng, n: [rng.random((n, 3))]),
]
