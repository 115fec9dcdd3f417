"""NumPy's functions that need loops, written in the Python that a nest may hold. They are translated like any helper.

Their subscripts and integers are not checked: the callers in `array_calls` and `reductions` settle the shapes first.
"""

from __future__ import annotations

from typing import Any

import numpy as np


def running_sum(a: Any, total: Any) -> Any:
    for x in a:
        total += x
    return total


def interleaved_sum(a: Any, total: Any) -> Any:
    """Sixteen running sums, for a product of vectors, whose order NumPy leaves to its BLAS."""
    blocks = len(a) // 16
    if blocks:
        sums = np.zeros(16, a.dtype)
        for i in range(blocks):
            for j in range(16):
                sums[j] += a[16 * i + j]
        for j in range(16):
            total += sums[j]
    for i in range(16 * blocks, len(a)):
        total += a[i]
    return total


def pairwise_sum(a: Any, zero: Any) -> Any:
    """NumPy's order: halves down to blocks of at most 128 elements, each of which is added as eight running sums."""
    firsts, seconds, s = np.empty(32, a.dtype), np.empty(32, np.int64), np.empty(8, a.dtype)
    start, count, depth = np.int64(0), np.int64(len(a)), np.int64(0)
    while True:
        while count > 128:
            half = count >> 4 << 3
            seconds[depth], count = count - half, half
            depth += 1
        total, stop = zero, start + count
        if count >= 8:
            s[:] = 0
            while start + 8 <= stop:
                for j in range(8):
                    s[j] += a[start + j]
                start += 8
            total = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]))
        while start < stop:
            total += a[start]
            start += 1
        while depth > 0 and seconds[depth - 1] == 0:
            depth -= 1
            total = firsts[depth] + total
        if depth == 0:
            return total
        firsts[depth - 1], count, seconds[depth - 1] = total, seconds[depth - 1], 0


def running_product(a: Any, total: Any) -> Any:
    for x in a:
        total *= x
    return total


def extreme(a: Any, pick: Any) -> Any:
    best = a[0]
    for i in range(1, len(a)):
        best = pick(best, a[i])
    return best


def position_of_extreme(a: Any, is_better: Any) -> Any:
    """The first NaN, if there is one."""
    best, where = a[0], 0
    for i in range(1, len(a)):
        x = a[i]
        if is_better(x, best) or (x != x and best == best):
            best, where = x, i
    return np.int64(where)


def has_truth(a: Any, wanted: Any) -> Any:
    for x in a:
        if bool(x) == wanted:
            return np.True_
    return np.False_


def partial_results(a: Any, combine: Any) -> Any:
    out = np.empty(len(a), a.dtype)
    for i in range(len(a)):
        out[i] = combine(out[i - 1], a[i]) if i else a[i]
    return out


def matrix_product(a: Any, b: Any, dtype: Any) -> Any:
    out = np.zeros((a.shape[0], b.shape[1]), dtype)
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            for j in range(b.shape[1]):
                out[i, j] += a[i, k] * b[k, j]
    return out


def matrix_times_vector(a: Any, x: Any, dtype: Any) -> Any:
    out = np.zeros(a.shape[0], dtype)
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            out[i] += a[i, k] * x[k]
    return out


def chosen_elements(a: Any, mask: Any) -> Any:
    """`a[mask]` is the start of the first result, and the second is its length."""
    out, count = np.empty_like(a), 0
    for i in range(len(mask)):
        if mask[i]:
            out[count] = a[i]
            count += 1
    return out, count


def scatter_chosen(a: Any, mask: Any, values: Any) -> Any:
    count = 0
    for i in range(len(mask)):
        if mask[i]:
            a[i] = values[count]
            count += 1


def _precedes(x: Any, y: Any) -> Any:
    return x < y or (y != y and x == x)


def sorted_order(a: Any) -> Any:
    """A merge sort, so equal elements keep their order. NaN comes last."""
    n = len(a)
    order, merged = np.arange(n), np.empty(n, np.int64)
    width = 1
    while width < n:
        k = 0
        while k < n:
            left, middle, stop = k, min(k + width, n), min(k + 2 * width, n)
            right = middle
            while k < stop:
                takes_right = left == middle
                if not takes_right and right < stop:
                    takes_right = bool(_precedes(a[order[right]], a[order[left]]))
                merged[k] = order[right if takes_right else left]
                left, right, k = left + (not takes_right), right + takes_right, k + 1
        order[:] = merged
        width *= 2
    return order


def insertion_point(a: Any, x: Any, is_right: Any) -> Any:
    low, high = 0, len(a)
    while low < high:
        middle = (low + high) >> 1
        if not _precedes(x, a[middle]) if is_right else _precedes(a[middle], x):
            low = middle + 1
        else:
            high = middle
    return np.int64(low)


def common_divisor(a: Any, b: Any) -> Any:
    a, b = abs(int(a)), abs(int(b))
    while b:
        a, b = b, a % b
    return a


def bin_count(bins: Any, least: Any) -> Any:
    count = int(least)
    for x in bins:
        count = max(count, min(int(x), 1 << 62) + 1, 1)
    return count


def bin_totals(bins: Any, weights: Any, out: Any) -> Any:
    for i in range(len(bins)):
        if bins[i] < 0:
            raise ValueError("np.bincount is given a negative number")
        out[max(int(bins[i]), 0)] += weights[i]
    return out


def interpolated(x: Any, xs: Any, ys: Any) -> Any:
    right = insertion_point(xs, x, True)
    if right == 0 or right == len(xs):
        return x if x != x else ys[max(right - 1, 0)]
    x0, x1, y0, y1 = xs[right - 1], xs[right], ys[right - 1], ys[right]
    if x == x0 or y0 == y1:
        return y0
    slope = (y1 - y0) / (x1 - x0)
    # From an infinite end the line gives NaN, so it is then followed from the other end.
    y = slope * (x - x0) + y0
    return y if y == y else slope * (x - x1) + y1


def evenly_spaced(start: Any, stop: Any, count: Any, endpoint: Any, dtype: Any) -> Any:
    out = np.arange(count, dtype=dtype) * ((stop - start) / max(count - 1 if endpoint else count, 1)) + start
    out = out.copy()
    if endpoint and count > 1:
        out[count - 1] = stop
    return out
