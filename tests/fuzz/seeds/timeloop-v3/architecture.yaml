architecture:
  version: 0.3
  subtree:
    - name: board
      local:
        - {name: Far, class: DRAM, attributes: {width: 64, block-size: 8, word-bits: 8, bandwidth: 4}}
      subtree:
        - name: chip
          local:
            - name: Shared
              class: SRAM
              attributes: {sizeKB: 2, word-bits: 8, read_bandwidth: 16, multiple-buffering: 2}
            - name: Near[0..3]
              class: regfile
              attributes: {depth: 32, width: 8, word-bits: 8, meshX: 2}
            - {name: "Unit[0..3]", class: intmac, attributes: {datawidth: 8, meshX: 2}}
ERT:
  version: 0.3
  tables:
    - name: board.Far
      actions: [{name: read, energy: 90}, {name: write, energy: 95}]
    - name: board.chip.Unit[0..3]
      actions: [{name: mac_random, energy: 0.4}]
