# The same three, fused over tiles of 48 x 56 of C, which never leaves the global buffer. The last tile of l is short.
version: 1
target: eyeriss
workload:
  dimensions: {m: 96, l: 100, k: 32, n: 24}
  statements:
    - product: C[m, l] += A[m, k] * B[k, l]
    - exp: C[m, l] = exp(C[m, l])
    - project: E[m, n] += C[m, l] * D[l, n]
mapping:
  - {temporal: DRAM, loops: {m: by 48, l: by 56}}
  - scope: sequential
    children:
      - nest:
          - {temporal: global_buffer, loops: {l: 4, k: 4, m: 4}}
          - {spatial: global_buffer, x: {l: 14}, y: {m: 12}}
          - {temporal: weight_spad, loops: {k: 8}}
          - op: product
      - nest:
          - {temporal: global_buffer, loops: {l: 4, m: 4}}
          - {spatial: global_buffer, x: {l: 14}, y: {m: 12}}
          - op: exp
      - nest:
          - {temporal: global_buffer, loops: {n: 2, l: 7, m: 4}}
          - {spatial: global_buffer, x: {n: 12}, y: {m: 12}}
          - {temporal: weight_spad, loops: {l: 8}}
          - op: project
