"""A product of square matrices in each of its six loop orders, whose times differ a hundredfold."""


def ijk(a, b, c):
    for i in range(len(a)):
        for j in range(len(a)):
            for k in range(len(a)):
                c[i, j] += a[i, k] * b[k, j]


def ikj(a, b, c):
    for i in range(len(a)):
        for k in range(len(a)):
            for j in range(len(a)):
                c[i, j] += a[i, k] * b[k, j]


def jik(a, b, c):
    for j in range(len(a)):
        for i in range(len(a)):
            for k in range(len(a)):
                c[i, j] += a[i, k] * b[k, j]


def jki(a, b, c):
    for j in range(len(a)):
        for k in range(len(a)):
            for i in range(len(a)):
                c[i, j] += a[i, k] * b[k, j]


def kij(a, b, c):
    for k in range(len(a)):
        for i in range(len(a)):
            for j in range(len(a)):
                c[i, j] += a[i, k] * b[k, j]


def kji(a, b, c):
    for k in range(len(a)):
        for j in range(len(a)):
            for i in range(len(a)):
                c[i, j] += a[i, k] * b[k, j]


ORDERS = (ijk, ikj, jik, jki, kij, kji)
