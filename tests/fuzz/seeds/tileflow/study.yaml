macro: {ROWS: 8}
check: {mem: true}
problem:
  io: {ins: A B, outs: E}
  dimensions: [M, N, K]
  instance: {M: ROWS, N: 4, K: 6}
  ops:
    - name: Product
      dimensions: [M, N, K]
      data-spaces:
        - {name: C, projection: [[[M]], [[N]]], read-write: true}
        - {name: A, projection: [[[M]], [[K]]]}
        - {name: B, projection: [[[K]], [[N]]]}
      ins: A, B
      out: C
    - name: Raise
      type: exp
      dimensions: [M, N]
      data-spaces:
        - {name: E, projection: [[[M]], [[N]]], read-write: true}
        - {name: C, projection: [[[M]], [[N]]]}
      ins: C
      out: E
mapping:
  node-type: Tile
  type: temporal
  target: Far
  factors: M=2
  subtree:
    - node-type: Scope
      type: Sharing
      subtree:
        - node-type: Tile
          type: temporal
          target: Shared
          factors: K=6
          subtree:
            - node-type: Tile
              type: spatial
              target: Shared
              factors: M=4 N=4
              permutation: MN
              split: 1
              subtree: [{node-type: Op, name: Product}]
        - node-type: Tile
          type: temporal
          target: Shared
          factors: M=4 N=4
          subtree: [{node-type: Op, name: Raise}]
