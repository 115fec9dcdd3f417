version: 1
name: eyeriss
description: An Eyeriss-like array of 14 x 12 multipliers, 16-bit.
frequency: 200 MHz
cores: 1
memories:
  - name: DRAM
    kind: main
    bandwidth: 8.0
    word_bits: 16
    read_energy: 512.0
    access_size: 8
  - name: global_buffer
    kind: scratchpad
    size: 128 KiB
    read_bandwidth: 32.0
    write_bandwidth: 32.0
    fanout: {x: 14, y: 12}
    keeps: [inputs, outputs]
    word_bits: 16
    read_energy: 74.144
    write_energy: 75.215
    access_size: 8
  - name: input_spad
    kind: scratchpad
    size: 24 B
    read_bandwidth: 4.0
    write_bandwidth: 4.0
    keeps: [inputs]
    word_bits: 16
    read_energy: 0.237
  - name: weight_spad
    kind: scratchpad
    size: 384 B
    read_bandwidth: 4.0
    write_bandwidth: 4.0
    keeps: [weights]
    word_bits: 16
    read_energy: 1.586
  - name: sum_spad
    kind: scratchpad
    size: 32 B
    read_bandwidth: 4.0
    write_bandwidth: 4.0
    keeps: [outputs]
    word_bits: 16
    read_energy: 0.251
arithmetic: {energy: 2.2}
