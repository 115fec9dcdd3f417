# A cycle here is one packet of up to four instructions, which is what the simulator counts. It models no stalls, so
# the bandwidths and latencies are typical figures that have not been measured.
version: 1
name: hexagon-v66
description: One thread of a Hexagon V66 DSP, with 128-byte HVX vectors and a scratchpad.
frequency: 1 GHz
memories:
  - {name: DDR, kind: main, read_bandwidth: 16, write_bandwidth: 16, latency: 200, access_size: 128}
  - {name: VTCM, kind: scratchpad, size: 256 KiB, read_bandwidth: 128, write_bandwidth: 128, latency: 1,
     access_size: 128, block: [8, 8, 32]}
vector:
  bytes: 128
  registers: 32
  multiply_adds: 2
  latency: 1
  loads: 2
  widest_lane: 4
  floats: false
  instructions: [fma, dot_i8_u8, dot_i8_i8, widening_i16, transpose_i8, quantize_f32]
issue: {slots: 4, vector: 1.2, scalar: 2, loop: 4, iteration: 1, branch: 2, call: 12}
arithmetic:
  function_cycles: {div: 9, round: 4, requantize: 5, mul_high: 2}
toolchain:
  architecture: hexagon
  triple: hexagon-linux-none
  cpu: hexagonv66+hvx+hvxv66+hvx_length128b
  flags: [-mv66, -mhvx=v66, -mhvx-length=128B]
  extra_flags:
    # QEMU 7.2 lets a load see old memory when a store in the same packet has changed it.
    - -mllvm=-slot1-store-slot0-load=false
    # Vectors of 16 bytes or more go in HVX registers.
    - -mllvm=-hexagon-hvx-widen=16
    # Clang takes a product that wraps, and is then shifted right, for one that does not wrap.
    - -mllvm=-hexagon-vector-combine=false
    # Vectors that Clang makes of unrolled scalar tiles have given wrong results under QEMU.
    - -fno-slp-vectorize
    # Hardware loops cost nothing, so unrolling beyond the register tiles only makes the code larger.
    - -fno-unroll-loops
  simulator: qemu-hexagon -cpu v67
