# The same three as a pipeline: half of the array makes the next tile of C while the other half uses this one.
version: 1
target: eyeriss
workload:
  dimensions: {m: 96, l: 100, k: 32, n: 24}
  statements:
    - product: C[m, l] += A[m, k] * B[k, l]
    - exp: C[m, l] = exp(C[m, l])
    - project: E[m, n] += C[m, l] * D[l, n]
mapping:
  - {temporal: DRAM, loops: {m: by 48, l: by 28}}
  - scope: pipelined
    children:
      - nest:
          - {temporal: global_buffer, loops: {l: 4, k: 4, m: 4}}
          - {spatial: global_buffer, x: {l: 7}, y: {m: 12}}
          - {temporal: weight_spad, loops: {k: 8}}
          - op: product
      - nest:
          - scope: sequential
            children:
              - nest:
                  - {temporal: global_buffer, loops: {l: 4, m: 4}}
                  - {spatial: global_buffer, x: {l: 7}, y: {m: 12}}
                  - op: exp
              - nest:
                  - {temporal: global_buffer, loops: {n: 4, l: 4, m: 4}}
                  - {spatial: global_buffer, x: {n: 6}, y: {m: 12}}
                  - {temporal: weight_spad, loops: {l: 7}}
                  - op: project
