# The figures are typical of a Cortex-A72. They guide the choice of tiles, and have not been measured.
version: 1
name: aarch64-base
description: Any 64-bit Arm processor, with NEON and without the dot product instructions.
frequency: 1800 MHz
cores: 4
memories:
  - {name: DRAM, kind: main, read_bandwidth: 3, write_bandwidth: 3, latency: 280, access_size: 64}
  - {name: L2, kind: cache, size: 1 MiB, read_bandwidth: 12, write_bandwidth: 10, latency: 20, access_size: 64}
  - {name: L1, kind: cache, size: 32 KiB, read_bandwidth: 16, write_bandwidth: 16, latency: 4, access_size: 64, per_core: true}
vector:
  bytes: 16
  registers: 32
  multiply_adds: 1
  latency: 7
  loads: 1
  instructions: [fma, dot_i8_i8_pairs]
toolchain:
  architecture: aarch64
  triple: aarch64-linux-none
  cpu: generic
  flags: [-march=armv8-a]
  simulator: qemu-aarch64 -cpu cortex-a72
