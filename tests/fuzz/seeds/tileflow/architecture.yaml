architecture:
  version: 0.2
  subtree:
    - name: board
      local:
        - {name: Far, class: DRAM, attributes: {block-size: 32, word-bits: 16, read_bandwidth: 4}}
      subtree:
        - name: chip
          local:
            - {name: Shared, class: SRAM, attributes: {block-size: 4, depth: 256, word-bits: 16}}
          subtree:
            - name: array
              local:
                - {name: "Near[0..15]", class: regfile, attributes: {meshX: 4, meshY: 4, depth: 8, word-bits: 16}}
                - {name: "Unit[0..15]", class: intmac, attributes: {word-bits: 16, meshX: 4, meshY: 4}}
