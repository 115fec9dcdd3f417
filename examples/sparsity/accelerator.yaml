# Weights stay compressed all the way to the multipliers, which never see their zeros. Zero inputs are gated.
version: 1
name: sparse-array
frequency: 500 MHz
word_bits: 16
memories:
  - name: DRAM
    bandwidth: 8
    access_size: 8
    read_energy: 512 pJ
    sparsity: {formats: {weights: bitmask}}
  - name: buffer
    size: 128 KiB
    read_bandwidth: 128
    write_bandwidth: 128
    access_size: 8
    read_energy: 30 pJ
    fanout: {x: 8, y: 8}
    sparsity: {formats: {weights: bitmask}}
  - name: registers
    kind: registers
    size: 256
    read_energy: 1 pJ
    sparsity:
      formats: {weights: bitmask}
      skip: {inputs: weights, outputs: weights}
arithmetic: {energy: 2 pJ, gates: true, gated_energy: 0.1 pJ}
