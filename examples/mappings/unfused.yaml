# A product, its exponential and another product, one after the other. C goes to DRAM and back twice.
version: 1
target: eyeriss
workload:
  dimensions: {m: 96, l: 100, k: 32, n: 24}
  statements:
    - product: C[m, l] += A[m, k] * B[k, l]
    - exp: C[m, l] = exp(C[m, l])
    - project: E[m, n] += C[m, l] * D[l, n]
mapping:
  - scope: sequential
    children:
      - nest:
          - {temporal: DRAM, loops: {m: by 48}}
          - {temporal: global_buffer, loops: {l: by 14, k: 4, m: 4}}
          - {spatial: global_buffer, x: {l: 14}, y: {m: 12}}
          - {temporal: weight_spad, loops: {k: 8}}
          - op: product
      - nest:
          - {temporal: DRAM, loops: {m: by 48}}
          - {temporal: global_buffer, loops: {l: by 14, m: 4}}
          - {spatial: global_buffer, x: {l: 14}, y: {m: 12}}
          - op: exp
      - nest:
          - {temporal: DRAM, loops: {m: by 48}}
          - {temporal: global_buffer, loops: {n: 2, l: by 10, m: 4}}
          - {spatial: global_buffer, x: {n: 12}, y: {m: 12}}
          - {temporal: weight_spad, loops: {l: 10}}
          - op: project
