version: 1
workload:
  dimensions: {m: 96, l: 100, k: 32, n: 24}
  statements:
    - {product: 'C[m, l] += A[m, k] * B[k, l]'}
    - {exp: 'C[m, l] = exp(C[m, l])'}
    - {project: 'E[m, n] += C[m, l] * D[l, n]'}
mapping:
  - temporal: DRAM
    loops: {m: 2}
  - scope: sequential
    holds: {C_1: global_buffer, C: global_buffer}
    children:
      - nest:
          - temporal: DRAM
            loops: {k: 8, m: 2}
          - temporal: global_buffer
            loops: {l: 25}
          - spatial: global_buffer
            x: {k: 4}
            y: {m: 12}
          - temporal: weight_spad
            loops: {l: 2}
          - temporal: sum_spad
            loops: {m: 2, l: 2}
          - {op: product}
      - nest:
          - temporal: DRAM
            loops: {m: 48, l: 2}
          - spatial: global_buffer
            x: {l: by 13}
            y: {l: by 2}
          - temporal: weight_spad
            loops: {l: 2}
          - {op: exp}
      - nest:
          - temporal: DRAM
            loops: {m: 4, n: 6, l: 25}
          - spatial: global_buffer
            x: {n: 4}
            y: {m: 12}
          - temporal: sum_spad
            loops: {l: 4}
          - {op: project}
