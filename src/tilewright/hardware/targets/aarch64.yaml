# The figures are typical of a Cortex-A76. They guide the choice of tiles, and have not been measured.
version: 1
name: aarch64
description: A 64-bit Arm processor with NEON and the dot product instructions.
frequency: 2400 MHz
cores: 4
memories:
  - {name: DRAM, kind: main, read_bandwidth: 5, write_bandwidth: 5, latency: 280, access_size: 64}
  - {name: L3, kind: cache, size: 2 MiB, read_bandwidth: 12, write_bandwidth: 10, latency: 35, access_size: 64}
  - {name: L2, kind: cache, size: 256 KiB, read_bandwidth: 24, write_bandwidth: 16, latency: 10, access_size: 64, per_core: true}
  - {name: L1, kind: cache, size: 64 KiB, read_bandwidth: 32, write_bandwidth: 16, latency: 4, access_size: 64, per_core: true}
vector:
  bytes: 16
  registers: 32
  multiply_adds: 2
  latency: 4
  loads: 2
  instructions: [fma, dot_i8_i8]
toolchain:
  architecture: aarch64
  triple: aarch64-linux-none
  cpu: generic+dotprod
  flags: [-march=armv8.2-a+dotprod]
  simulator: qemu-aarch64 -cpu max
