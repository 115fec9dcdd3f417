"""The benchmark's kernels, as a user would write them from their mathematics. `peers.c` has the same loops in C."""

# ruff: noqa: B007
import math


def jacobi_1d(u, v, steps):
    n = u.shape[0]
    for t in range(steps):
        for i in range(1, n - 1):
            v[i] = 0.25 * (u[i - 1] + u[i + 1]) + 0.5 * u[i]
        for i in range(1, n - 1):
            u[i] = 0.25 * (v[i - 1] + v[i + 1]) + 0.5 * v[i]


def jacobi_2d(u, v, steps):
    n, m = u.shape
    for t in range(steps):
        for i in range(1, n - 1):
            for j in range(1, m - 1):
                v[i, j] = 0.2 * (u[i - 1, j] + u[i, j - 1] + u[i, j] + u[i, j + 1] + u[i + 1, j])
        for i in range(1, n - 1):
            for j in range(1, m - 1):
                u[i, j] = 0.2 * (v[i - 1, j] + v[i, j - 1] + v[i, j] + v[i, j + 1] + v[i + 1, j])


def gauss_seidel(u, f, steps):
    """Sweeps of Poisson's equation, in place."""
    n, m = u.shape
    for t in range(steps):
        for i in range(1, n - 1):
            for j in range(1, m - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i, j - 1] + u[i, j + 1] + u[i + 1, j] - f[i, j])


def heat_3d(u, v, steps):
    n, m, p = u.shape
    for t in range(steps):
        for i in range(1, n - 1):
            for j in range(1, m - 1):
                for k in range(1, p - 1):
                    v[i, j, k] = 0.4 * u[i, j, k] + 0.1 * (
                        u[i - 1, j, k]
                        + u[i + 1, j, k]
                        + u[i, j - 1, k]
                        + u[i, j + 1, k]
                        + u[i, j, k - 1]
                        + u[i, j, k + 1]
                    )
        for i in range(1, n - 1):
            for j in range(1, m - 1):
                for k in range(1, p - 1):
                    u[i, j, k] = 0.4 * v[i, j, k] + 0.1 * (
                        v[i - 1, j, k]
                        + v[i + 1, j, k]
                        + v[i, j - 1, k]
                        + v[i, j + 1, k]
                        + v[i, j, k - 1]
                        + v[i, j, k + 1]
                    )


def fdtd_2d(ex, ey, hz, source, steps):
    """Yee's scheme for a transverse electric wave that is driven along one edge."""
    n, m = hz.shape
    for t in range(steps):
        for j in range(m):
            ey[0, j] = source[t]
        for i in range(1, n):
            for j in range(m):
                ey[i, j] -= 0.5 * (hz[i, j] - hz[i - 1, j])
        for i in range(n):
            for j in range(1, m):
                ex[i, j] -= 0.5 * (hz[i, j] - hz[i, j - 1])
        for i in range(n - 1):
            for j in range(m - 1):
                hz[i, j] -= 0.5 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])


def gemm(C, A, B, alpha, beta):
    """In the order that suits a C compiler best."""
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            C[i, j] *= beta
        for k in range(A.shape[1]):
            for j in range(C.shape[1]):
                C[i, j] += alpha * A[i, k] * B[k, j]


def two_products(D, T, A, B, C):
    """D = (A B) C, in the textbook's order."""
    for i in range(T.shape[0]):
        for j in range(T.shape[1]):
            total = 0.0
            for k in range(A.shape[1]):
                total += A[i, k] * B[k, j]
            T[i, j] = total
    for i in range(D.shape[0]):
        for j in range(D.shape[1]):
            total = 0.0
            for k in range(T.shape[1]):
                total += T[i, k] * C[k, j]
            D[i, j] = total


def syrk(C, A, alpha, beta):
    for i in range(C.shape[0]):
        for j in range(i + 1):
            C[i, j] *= beta
            for k in range(A.shape[1]):
                C[i, j] += alpha * A[i, k] * A[j, k]


def lu(A):
    """Gaussian elimination without pivoting."""
    n = A.shape[0]
    for k in range(n):
        for i in range(k + 1, n):
            A[i, k] /= A[k, k]
            for j in range(k + 1, n):
                A[i, j] -= A[i, k] * A[k, j]


def cholesky(A):
    for i in range(A.shape[0]):
        for j in range(i):
            for k in range(j):
                A[i, j] -= A[i, k] * A[j, k]
            A[i, j] /= A[j, j]
        for k in range(i):
            A[i, i] -= A[i, k] * A[i, k]
        A[i, i] = math.sqrt(A[i, i])


def triangular_solve(x, L, b):
    for i in range(x.shape[0]):
        rest = b[i]
        for j in range(i):
            rest -= L[i, j] * x[j]
        x[i] = rest / L[i, i]


def floyd_warshall(distance):
    n = distance.shape[0]
    for k in range(n):
        for i in range(n):
            for j in range(n):
                distance[i, j] = min(distance[i, j], distance[i, k] + distance[k, j])


def alignment(score, a, b):
    """Smith and Waterman's local alignment, with a linear cost for gaps."""
    for i in range(1, score.shape[0]):
        for j in range(1, score.shape[1]):
            diagonal = score[i - 1, j - 1] + (2 if a[i - 1] == b[j - 1] else -1)
            score[i, j] = max(0, diagonal, score[i - 1, j] - 1, score[i, j - 1] - 1)


def unsharp_mask(out, image, across, blurred):
    """A separable blur with clamped edges, and then sharpening where the image differs enough from it."""
    n, m = image.shape
    for y in range(n):
        for x in range(m):
            across[y, x] = 0.25 * (image[y, max(x - 1, 0)] + image[y, min(x + 1, m - 1)]) + 0.5 * image[y, x]
    for y in range(n):
        for x in range(m):
            blurred[y, x] = 0.25 * (across[max(y - 1, 0), x] + across[min(y + 1, n - 1), x]) + 0.5 * across[y, x]
    for y in range(n):
        for x in range(m):
            detail = image[y, x] - blurred[y, x]
            out[y, x] = image[y, x] + 1.5 * detail if abs(detail) > 0.02 else image[y, x]
