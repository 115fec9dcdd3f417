# The array, the element types and the two memories' sizes are those of a Gemmini configuration
# (ucb-bar/onnxruntime-riscv, systolic_params.h). Unlike Gemmini's, this scratchpad also takes results.
# The rest are assumptions: the clock, the latency, and ports that move a row of the array in a cycle. The energies
# are the eyeriss target's for each byte, and a quarter of its 16-bit multiplier's.
version: 1
name: systolic-npu
description: A weight-stationary array of 16 x 16 multipliers, 8-bit.
frequency: 1 GHz
word_bits: 8
memories:
  - name: DRAM
    bandwidth: 16
    latency: 100
    access_size: 16
    read_energy: 1024 pJ
  - name: scratchpad
    size: 256 KiB
    double_buffered: true
    read_bandwidth: 32
    write_bandwidth: 32
    access_size: 16
    read_energy: 150 pJ
    keeps: [inputs, weights, outputs]
  - name: accumulator
    size: 64 KiB
    word_bits: 32
    double_buffered: true
    read_bandwidth: 128
    write_bandwidth: 128
    access_size: 64
    read_energy: 600 pJ
    keeps: [outputs]
    fanout: {x: 16, y: 16}
  - {name: weight_register, kind: registers, size: 2, double_buffered: true, read_energy: 0.12 pJ, keeps: [weights]}
arithmetic:
  energy: 0.55 pJ
