version: 1
workload:
  dimensions: {m: 96, l: 100, k: 32, n: 24}
  statements:
    - {product: 'C[m, l] += A[m, k] * B[k, l]'}
    - {exp: 'C[m, l] = exp(C[m, l])'}
    - {project: 'E[m, n] += C[m, l] * D[l, n]'}
mapping:
  - {temporal: DRAM}
  - scope: sequential
    holds: {C_1: global_buffer, C: global_buffer}
    children:
      - nest:
          - temporal: DRAM
            loops: {m: 2, l: 4}
          - temporal: global_buffer
            loops: {l: 25}
          - spatial: global_buffer
            x: {k: by 3}
            y: {m: 12}
          - temporal: input_spad
            loops: {k: 3}
          - temporal: weight_spad
            loops: {m: 4}
          - {op: product}
      - nest:
          - temporal: DRAM
            loops: {l: 100, m: 2}
          - spatial: global_buffer
            x: {m: 12}
            y: {m: 4}
          - {op: exp}
      - nest:
          - temporal: DRAM
            loops: {l: 5}
          - temporal: global_buffer
            loops: {l: 2}
          - spatial: global_buffer
            x: {m: by 7}
            y: {l: 10}
          - temporal: weight_spad
            loops: {n: 24, m: 7}
          - {op: project}
