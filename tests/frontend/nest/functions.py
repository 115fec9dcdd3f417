"""Functions as scientists write them for Numba, each with arguments for a size `n`. Python itself is their oracle."""

# ruff: noqa: B007, B905
import cmath
import copy
import math
from collections import namedtuple

import numpy as np

CASES = {}
GRAVITY = 9.81
WEIGHTS = np.array([0.25, 0.5, 0.25])
STEPS = ((0, 1), (1, 0), (0, -1), (-1, 0))
Spring = namedtuple("Spring", "stiffness damping")


def case(build, tolerance=0, only_jit=False):
    """A `tolerance` is for library functions and for sums whose order NumPy does not fix."""

    def register(function):
        CASES[function.__name__] = function, build, tolerance, only_jit
        return function

    return register


def arguments(name, n):
    return CASES[name][1](np.random.default_rng(n), n)


def assert_same(actual, expected, tolerance=0):
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair, tolerance)
    elif expected is None or isinstance(expected, str) or callable(expected):
        assert actual == expected
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if tolerance and expected.dtype.kind in "fc":
            np.testing.assert_allclose(actual, expected, tolerance, tolerance * np.abs(expected).max(initial=0))
        else:
            np.testing.assert_array_equal(actual, expected)


def assert_agree(compiled, function, given, tolerance=0):
    ours, theirs = copy.deepcopy(given), copy.deepcopy(given)
    with np.errstate(all="ignore"):
        expected = function(*theirs)
    assert_same(compiled(*ours), expected, tolerance)
    assert_same(ours, theirs, tolerance)


def sparse(rng, n):
    starts = np.concatenate([[0], np.cumsum(rng.integers(0, 4, n))]).astype(np.int32)
    return [starts, rng.integers(0, n, starts[-1]).astype(np.int32), rng.random(starts[-1])]


def phases(rng, *shape):
    return rng.uniform(-2, 1, shape) + 1j * rng.uniform(-1, 1, shape)


@case(lambda rng, n: [rng.random(n, np.float32), rng.random(n, np.float32)])
def inner(x, y):
    s = 0.0
    for a, b in zip(x, y):
        s += a * b
    return s


def cube(x):
    return x * x * x


@case(lambda rng, n: [rng.random(n)])
def relative_cubes(v):
    result = np.zeros_like(v)
    for k, x in enumerate(v):
        result[k] = cube(x) - v[-2] + v[-k - 1]
    return result


@case(lambda rng, n: [rng.normal(size=n), -3.0, 3.0, np.zeros(7, np.int64)])
def binned(samples, low, high, counts):
    width = (high - low) / len(counts)
    for x in samples:
        if x < low or x >= high:
            continue
        counts[int((x - low) / width)] += 1


@case(lambda rng, n: [*sparse(rng, n), rng.random((n, 5))])
def sparse_times_dense(indptr, indices, data, B):
    out = np.zeros((len(indptr) - 1, B.shape[1]))
    for row in range(out.shape[0]):
        for k in range(indptr[row], indptr[row + 1]):
            for j in range(B.shape[1]):
                out[row, j] += data[k] * B[indices[k], j]
    return out


@case(lambda rng, n: [*sparse(rng, n), rng.random(n)], 1e-14)
def sparse_rows(indptr, indices, data, x):
    y = np.empty(len(x))
    for i in range(len(y)):
        lo, hi = indptr[i], indptr[i + 1]
        y[i] = np.dot(data[lo:hi], x[indices[lo:hi]])
    return y


@case(lambda rng, n: [rng.random((n, n + 1)), rng.random((n, n + 1)), n // 2])
def diffuse(u, v, steps):
    for _ in range(steps):
        v[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        u, v = v, u
    return u


@case(lambda rng, n: [rng.random(n), n])
def wave(initial, steps):
    previous, now, following = initial.copy(), initial.copy(), np.zeros_like(initial)
    for t in range(steps):
        for i in range(1, len(now) - 1):
            following[i] = 2 * now[i] - previous[i] + 0.25 * (now[i - 1] - 2 * now[i] + now[i + 1])
        spare = previous
        previous = now
        now = following
        following = spare
    return now


@case(lambda rng, n: [rng.random((n, n)) + n * np.eye(n), rng.random(n)])
def jacobi_until(A, b, tol=1e-6):
    x = np.zeros(len(b))
    for iteration in range(100):
        new = np.empty_like(x)
        for i in range(len(b)):
            s = b[i]
            for j in range(len(b)):
                if j != i:
                    s -= A[i, j] * x[j]
            new[i] = s / A[i, i]
        if np.max(np.abs(new - x)) < tol:
            break
        x = new
    return x, iteration


@case(lambda rng, n: [rng.random((n, n))])
def relax(grid):
    other, change, sweeps = grid.copy(), 1.0, 0
    while change > 0.02 and sweeps < 20:
        change = 0.0
        for i in range(1, grid.shape[0] - 1):
            for j in range(1, grid.shape[1] - 1):
                other[i, j] = (grid[i - 1, j] + grid[i + 1, j] + grid[i, j - 1] + grid[i, j + 1]) / 4
                change = max(change, abs(other[i, j] - grid[i, j]))
        grid, other = other, grid
        sweeps += 1
    return sweeps


def escape(c, limit):
    z = 0.0j
    for k in range(limit):
        z = z**2 + c
        if z.real * z.real + z.imag * z.imag >= 4:
            return k
    return limit


@case(lambda rng, n: [np.zeros((n, n + 2), np.uint8), -2.0, -1.0, 20])
def mandelbrot(image, left, bottom, limit):
    height, width = image.shape
    for x in range(width):
        for y in range(height):
            image[y, x] = escape(complex(left + 3 * x / width, bottom + 2 * y / height), limit)


@case(lambda rng, n: [phases(rng, n), -0.4 + 0.6j])
def julia(points, c):
    out = np.zeros(points.size, dtype=np.int32)
    for i, z in enumerate(points):
        while abs(z) <= 2 and out[i] < 30:
            z = z * z + c
            out[i] += 1
    return out


@case(lambda rng, n: [phases(rng, n)], 1e-13)
def fourier(x):
    n = len(x)
    out = np.zeros(n, np.complex128)
    for k in range(n):
        total = 0
        for t in range(n):
            total += x[t] * cmath.exp(-2j * math.pi * k * t / n)
        out[k] = total / n
    return out, np.abs(out * out.conj()), np.sqrt(out[0]) / x[1]


@case(lambda rng, n: [phases(rng, 1 << (n // 3))], 1e-13)
def fast_fourier(a):
    n, j = len(a), 0
    for i in range(1, n):
        bit = n >> 1
        while j & bit:
            j ^= bit
            bit >>= 1
        j ^= bit
        if i < j:
            a[i], a[j] = a[j], a[i]
    size = 2
    while size <= n:
        root = np.exp(-2j * np.pi / size)
        for start in range(0, n, size):
            w = 1 + 0j
            for k in range(size // 2):
                even, odd = a[start + k], a[start + k + size // 2] * w
                a[start + k], a[start + k + size // 2] = even + odd, even - odd
                w *= root
        size *= 2


@case(lambda rng, n: [rng.integers(0, 99, n)])
def insertion_sort(a):
    for i in range(1, len(a)):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = key


@case(lambda rng, n: [np.arange(n) * 3, n])
def bisect(a, wanted):
    low, high = 0, len(a) - 1
    while low <= high:
        middle = (low + high) // 2
        if a[middle] == wanted:
            return middle
        elif a[middle] < wanted:
            low = middle + 1
        else:
            high = middle - 1
    return -1


@case(lambda rng, n: [5 * n], only_jit=True)
def primes(limit):
    is_prime = np.ones(limit + 1, dtype=np.bool_)
    is_prime[:2] = False
    for p in range(2, int(math.sqrt(limit)) + 1):
        if is_prime[p]:
            is_prime[p * p :: p] = False
    return np.nonzero(is_prime)[0]


@case(lambda rng, n: [3 * n])
def longest_collatz(limit):
    best = (0, 0)
    for start in range(1, limit):
        n, steps = start, 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        if steps > best[1]:
            best = (start, steps)
    return best


@case(lambda rng, n: [rng.integers(0, 2, (n, n + 1)).astype(np.uint8)])
def life(board):
    rows, columns = board.shape
    new = np.zeros_like(board)
    for i in range(rows):
        for j in range(columns):
            alive = 0
            for di in (-1, 0, 1):
                for dj in range(-1, 2):
                    if di or dj:
                        alive += board[(i + di) % rows, (j + dj) % columns]
            new[i, j] = alive == 3 or (alive == 2 and board[i, j] == 1)
    return new


@case(lambda rng, n: [rng.random(n), 0.3, 3], only_jit=True)
def advect(u, c, steps):
    for _ in range(steps):
        old = u.copy()
        for i in range(len(u)):
            right = (i + 1) % len(u)
            u[i] = 0.5 * (old[right] + old[i - 1]) - c * (old[right] - old[i - 1])


@case(lambda rng, n: [rng.random((n, 3)), rng.random(n)])
def accelerations(positions, masses):
    n = positions.shape[0]
    a = np.zeros((n, 3))
    for i in range(n):
        for j in range(i + 1, n):
            d = positions[j] - positions[i]
            r3 = (np.sum(d**2) + 1e-3) ** 1.5
            a[i] += GRAVITY * masses[j] * d / r3
            a[j, :] -= GRAVITY * masses[i] * d / r3
    return a


@case(lambda rng, n: [rng.random((n, 4))])
def pairwise(X):
    m, features = X.shape
    D = np.empty((m, m), dtype=X.dtype)
    for i in range(m):
        for j in range(m):
            d = 0.0
            for k in range(features):
                d += (X[i, k] - X[j, k]) ** 2
            D[i, j] = math.sqrt(d)
    return D


@case(lambda rng, n: [rng.random((3 * n, 2)), rng.random((3, 2))])
def k_means(points, centres):
    labels = np.empty(len(points), np.int64)
    for _ in range(2):
        for i, point in enumerate(points):
            labels[i] = np.argmin(((centres - point) ** 2).sum(axis=1))
        for k in range(len(centres)):
            members = points[labels == k]
            if len(members) > 0:
                centres[k] = members.mean(axis=0)
    return labels


@case(lambda rng, n: [rng.random((n, n)), rng.random(n)], 1e-9)
def gauss(A, b):
    n = len(b)
    for k in range(n - 1):
        pivot = k + np.argmax(np.abs(A[k:, k]))
        if pivot != k:
            for j in range(n):
                A[k, j], A[pivot, j] = A[pivot, j], A[k, j]
            b[k], b[pivot] = b[pivot], b[k]
        for i in range(k + 1, n):
            factor = A[i, k] / A[k, k]
            A[i, k:] -= factor * A[k, k:]
            b[i] -= factor * b[k]
    x = np.zeros(n)
    for i in range(n - 1, -1, -1):
        x[i] = (b[i] - A[i, i + 1 :] @ x[i + 1 :]) / A[i, i]
    return x


@case(lambda rng, n: [rng.random((n, n)), rng.random(n)], 1e-6)
def conjugate_gradient(M, b):
    A = M.T @ M + np.eye(len(b))
    x = np.zeros_like(b)
    r = b - A.dot(x)
    p, rs = r.copy(), r @ r
    for _ in range(4):
        Ap = A @ p
        alpha = rs / np.dot(p, Ap)
        x += alpha * p
        r -= alpha * Ap
        rs, old = r @ r, rs
        if np.linalg.norm(r) < 1e-12:
            break
        p = r + rs / old * p
    return x


def lorenz(state, sigma=10.0, rho=28.0):
    x, y, z = state
    return np.array([sigma * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])


@case(lambda rng, n: [lorenz, rng.random(3), 0.01 * n, 0.01], only_jit=True)
def runge_kutta(f, y0, end, h):
    steps = int(end / h)
    path = np.empty((steps + 1, len(y0)))
    path[0] = y = y0
    for i in range(steps):
        k1 = f(y)
        k2 = f(y + h / 2 * k1, rho=28.0)
        y = y + h * k2
        path[i + 1] = y
    return path


@case(lambda rng, n: [Spring(2.0, 0.1), (1.0, 0.0), n], only_jit=True)
def oscillate(spring, start, steps, out=None):
    def force(x, v):
        return -spring.stiffness * x - spring.damping * v

    x, v = start
    if out is None:
        out = np.empty(steps)
    for t in range(steps):
        v += 0.1 * force(x, v)
        x += 0.1 * v
        out[t] = x
    return out, (x, v)


@case(lambda rng, n: [rng.integers(0, 4, n).astype(np.uint8), rng.integers(0, 4, n + 2).astype(np.uint8)])
def edit_distance(s, t):
    previous, current = np.arange(len(t) + 1), np.zeros(len(t) + 1, dtype=np.int64)
    for i, a in enumerate(s, 1):
        current[0] = i
        for j, b in enumerate(t, start=1):
            current[j] = min(previous[j] + 1, current[j - 1] + 1, previous[j - 1] + (a != b))
        previous, current = current, previous
    return previous[-1]


@case(lambda rng, n: [rng.integers(1, 9, n), rng.random(n), 20], only_jit=True)
def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for weight, value in zip(weights, values):
        for room in reversed(range(weight, capacity + 1)):
            best[room] = max(best[room], best[room - weight] + value)
    return best[capacity]


@case(lambda rng, n: [rng.random((n, n)) < 0.6])
def components(mask):
    h, w = mask.shape
    labels, stack, count = np.zeros(mask.shape, np.int32), np.empty((h * w, 2), np.int64), 0
    for i, j in np.ndindex(h, w):
        if not mask[i, j] or labels[i, j]:
            continue
        count += 1
        labels[i, j], stack[0], top = count, (i, j), 1
        while top:
            top -= 1
            y, x = stack[top]
            for k in range(4):
                v, u = y + STEPS[k][0], x + STEPS[k][1]
                if 0 <= v < h and 0 <= u < w and mask[v, u] and labels[v, u] == 0:
                    labels[v, u] = count
                    stack[top, 0], stack[top, 1] = v, u
                    top += 1
    return labels, count


def find(parents, i):
    while parents[i] != i:
        parents[i] = parents[parents[i]]
        i = parents[i]
    return i


@case(lambda rng, n: [rng.integers(0, n, (n, 2)), np.arange(n)])
def union_find(edges, parents):
    for a, b in edges:
        parents[find(parents, a)] = find(parents, b)
    return (parents == np.arange(len(parents))).sum()


def uniform(state):
    state[0] = (int(state[0]) * 1103515245 + 12345) & 0x7FFFFFFF
    return state[0] / 2**31


@case(lambda rng, n: [rng.choice([-1, 1], (n, n)).astype(np.int8), np.array([n]), 0.4])
def ising(spins, state, beta):
    n = len(spins)
    for _ in range(3 * n):
        i, j = int(uniform(state) * n), int(n * uniform(state))
        field = spins[i - 1, j] + spins[(i + 1) % n, j] + spins[i, j - 1] + spins[i, (j + 1) % n]
        cost = 2 * spins[i, j] * field
        if cost <= 0 or uniform(state) < math.exp(-beta * cost):
            spins[i, j] *= -1
    return state[0] + uniform(state), spins.sum() / spins.size


@case(lambda rng, n: [rng.normal(size=30 * n).astype(np.float32)])
def statistics(x):
    return x.sum(), np.mean(x), x.var(), np.std(x, ddof=1), x.min(), max(x), x.argmax(), np.median(x), np.any(x > 2)


@case(lambda rng, n: [rng.normal(size=(n, n + 1))], 1e-14)
def softmax_and_scores(Z):
    E = np.exp(Z - Z.max(axis=1).reshape(-1, 1))
    Z[Z < 0] = 0
    return E / E.sum(axis=1)[:, None], (Z - Z.mean(axis=0)) / (1 + Z.std(axis=0)), np.trace(Z), Z.sum()


@case(lambda rng, n: [rng.random(n), 3], only_jit=True)
def moving_average(x, window):
    if window > len(x):
        return np.empty(0)
    out = np.empty(len(x) - window + 1)
    for i in range(len(out)):
        out[i] = x[i : i + window].mean()
    return out


@case(lambda rng, n: [rng.random(n)], only_jit=True)
def peaks(signal):
    found, count = np.empty(len(signal), np.int64), 0
    for i in range(1, len(signal) - 1):
        if signal[i - 1] < signal[i] > signal[i + 1]:
            found[count] = i
            count += 1
    return found[:count], signal[found[:count]]


@case(lambda rng, n: [rng.integers(0, 5, n), rng.random(n)], only_jit=True)
def group_means(keys, values):
    totals = np.zeros(keys.max() + 1)
    counts = np.zeros_like(totals)
    for i in range(keys.size):
        totals[keys[i]] += values[i]
        counts[keys[i]] += 1
    return np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)


@case(lambda rng, n: [rng.integers(0, 255, (n, n + 3)).astype(np.uint8)])
def blur(image):
    out = np.zeros(image.shape)
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            for k, weight in enumerate(WEIGHTS):
                out[y, x] += weight * image[y, min(max(x + k - 1, 0), image.shape[1] - 1)]
    return np.clip(out[::-1, ::2] * 1.2, 0, 255).astype(np.uint8)


@case(lambda rng, n: [rng.random(n * n), rng.random(n * n), np.zeros(n * n), n])
def flat_product(a, b, c, n):
    for i in range(n):
        for j in range(n):
            for k in range(n):
                c[i * n + j] += a[i * n + k] * b[k * n + j]


@case(lambda rng, n: [np.sort(rng.random(n)), rng.random(n), rng.random(5)])
def interpolate(xs, ys, queries):
    out = np.full(len(queries), np.nan)
    for q in range(len(queries)):
        for i in range(len(xs) - 1):
            if xs[i] <= queries[q] < xs[i + 1]:
                break
        else:
            continue
        out[q] = ys[i] + (ys[i + 1] - ys[i]) * (queries[q] - xs[i]) / (xs[i + 1] - xs[i])
    return out, np.searchsorted(xs, queries)


@case(lambda rng, n: [rng.random(n), rng.permutation(n)])
def in_place(a, order):
    a[1:] += a[:-1]
    a[:] = a[::-1]
    a[order[:3]] += 1
    a[a > 1] *= 0.5
    a[order] = np.roll(a, 2) + np.cumsum(np.linspace(0, 1, len(a)))
    return np.diff(a), np.concatenate((a[-2:], np.sort(a))), np.outer(a, a[:2]).T


@case(lambda rng, n: [rng.random((n + 3, n + 2), np.float32), rng.integers(0, 99, n + 2)])
def borders(u, k):
    gy, gx = np.gradient(u, 0.1, 0.3)
    x, y = np.meshgrid(k, np.flip(u[:, 0]))
    ring = np.pad(k, (2, 1), "wrap") + np.pad(k, (1, 2), mode="reflect") + np.pad(k, (0, 3), constant_values=7)
    return (
        np.stack([gx + x, gy * y], axis=-1),
        np.hstack((ring, 1)),
        np.vstack((np.pad(u, ((1, 0), (0, 0)), "edge"), k)),
    )


@case(lambda rng, n: [float(n)])
def newton(a):
    if a < 0:
        raise ValueError("a must not be negative")
    x = a
    while True:
        better = (x + a / x) / 2
        if abs(better - x) < 1e-12:
            return better
        x = better


@case(lambda rng, n: [rng.random((n, n))], only_jit=True)
def nearest(distances):
    shortest = np.inf
    for (i, j), d in np.ndenumerate(distances):
        if i != j and d < shortest:
            shortest, pair = d, (i, j)
    return pair, shortest
