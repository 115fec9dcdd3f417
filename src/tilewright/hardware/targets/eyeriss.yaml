# The sizes, on-chip bandwidths, energies and areas are those of the Eyeriss-like design in Timeloop's exercises, at
# 45 nm (Accelergy-Project/timeloop-accelergy-exercises, commit 6b11919, 06-mapper-convlayer-eyeriss).
# That design has no clock and no limit on DRAM: the 200 MHz and one 64-bit DRAM word a cycle are assumptions.
version: 1
name: eyeriss
description: An Eyeriss-like array of 14 x 12 multipliers, 16-bit.
frequency: 200 MHz
word_bits: 16
memories:
  - name: DRAM
    bandwidth: 8
    access_size: 8
    read_energy: 512 pJ
  - name: global_buffer
    size: 128 KiB
    read_bandwidth: 32
    write_bandwidth: 32
    access_size: 8
    read_energy: 74.144 pJ
    write_energy: 75.215 pJ
    area: 1.162549 mm2
    keeps: [inputs, outputs]
    fanout: {x: 14, y: 12}
  - {name: input_spad, size: 24, read_bandwidth: 4, write_bandwidth: 4, read_energy: 0.237 pJ, keeps: [inputs],
     area: 379.68 um2}
  - {name: weight_spad, size: 384, read_bandwidth: 4, write_bandwidth: 4, read_energy: 1.586 pJ, keeps: [weights],
     area: 3634.68 um2}
  - {name: sum_spad, size: 32, read_bandwidth: 4, write_bandwidth: 4, read_energy: 0.251 pJ, keeps: [outputs],
     area: 414.68 um2}
arithmetic:
  energy: 2.2 pJ
  area: 1239.5 um2
