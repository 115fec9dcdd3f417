# A layer after ReLU, whose weights were pruned to two in every eight.
version: 1
workload:
  dimensions: {m: 256, n: 256, k: 512}
  statements:
    - product: C[m, n] += A[m, k] * B[k, n]
  densities:
    A: 0.4
    B: {density: 0.25, distribution: structured}
