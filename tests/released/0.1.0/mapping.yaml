version: 1
target: systolic-npu
mapping:
  - scope: sequential
    children:
      - nest:
          - {temporal: DRAM}
          - scope: sequential
            holds:
              edges_part: scratchpad
              strokes: scratchpad
              curves_part: scratchpad
              shapes: scratchpad
            children:
              - nest:
                  - temporal: scratchpad
                    loops: {s: 3}
                  - temporal: accumulator
                    loops: {k: 4, w: 8}
                  - spatial: accumulator
                    x: {k: 2, h: 2, r: 3}
                    y: {k: 2, h: 4}
                  - {op: conv1}
              - nest:
                  - temporal: scratchpad
                    loops: {l: 4}
                  - temporal: accumulator
                    loops: {k: 4, l: 2}
                  - spatial: accumulator
                    x: {j: 16}
                    y: {k: 2}
                  - {op: conv1_2}
              - nest:
                  - temporal: DRAM
                    loops: {k: 2, r: 3}
                  - temporal: scratchpad
                    loops: {s: 3, w: 8, h: 4}
                  - temporal: accumulator
                    loops: {h: 2}
                  - spatial: accumulator
                    x: {c: 16}
                    y: {k: 16}
                  - {op: conv2}
              - nest:
                  - temporal: scratchpad
                    loops: {l: 4}
                  - temporal: accumulator
                    loops: {j: by 7, k: 2}
                  - spatial: accumulator
                    x: {j: 7}
                    y: {k: 4}
                  - temporal: weight_register
                    loops: {l: 2}
                  - {op: conv2_2}
              - nest:
                  - temporal: scratchpad
                    loops: {c: 2}
                  - temporal: accumulator
                    loops: {w: 2, h: 2, c: 16}
                  - spatial: accumulator
                    x: {w: 2, r: 2}
                    y: {h: 2, s: 2}
                  - {op: pool}
      - nest:
          - temporal: scratchpad
            loops: {k: 32}
          - spatial: accumulator
            x: {n: by 4, k: 4}
            y: {n: 4, k: 4}
          - {op: fc}
      - nest:
          - spatial: accumulator
            x: {j: 10}
          - {op: fc_2}
      - nest:
          - spatial: accumulator
            x: {j: 10}
          - {op: softmax}
      - nest:
          - spatial: accumulator
            x: {j: 10}
          - {op: softmax_2}
      - nest:
          - spatial: accumulator
            x: {j: 10}
          - {op: softmax_3}
      - nest:
          - {op: softmax_4}
      - nest:
          - spatial: accumulator
            x: {j: 10}
          - {op: softmax_5}
