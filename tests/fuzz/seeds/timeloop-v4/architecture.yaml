variables: {LANES: 4, BITS: 8}
architecture:
  version: 0.4
  nodes:
    - !Component
      name: Far
      class: DRAM
      attributes: {width: 64, datawidth: BITS}
    - !Component
      name: Shared
      class: SRAM
      attributes: {depth: 64 * LANES, width: 32, datawidth: BITS, shared_bandwidth: 8}
      constraints:
        dataspace: {keep: [Left, Product], bypass: [Right]}
    - !Container
      name: Lane
      spatial: {meshX: LANES}
      constraints:
        spatial: {factors: [N=4, M=1, K=1], permutation: [N], split: 1}
    - !Component
      name: Near
      class: regfile
      attributes: {depth: 32, width: 8, datawidth: BITS}
    - !Component
      name: Unit
      class: intmac
      attributes: {datawidth: BITS}
