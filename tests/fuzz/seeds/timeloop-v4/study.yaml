problem:
  version: 0.4
  shape:
    name: product
    dimensions: [M, N, K]
    data_spaces:
      - {name: Left, projection: [[[M]], [[K]]]}
      - {name: Right, projection: [[[K]], [[N]]]}
      - {name: Product, projection: [[[M]], [[N]]], read_write: true}
  instance: {M: 10, N: 8, K: 6}
mapping:
  - {target: Far, type: temporal, factors: [M=3, N=2, K=1], permutation: [M, N, K]}
  - {target: Shared, type: temporal, factors: "M=4,2 N=1 K=1"}
  - {target: Near, type: temporal, factors: M=1 N=1 K=0}
  - {target: Lane, type: spatial, factors: N=4}
