# The figures are typical of the processors without AVX2 that are still in use. They have not been measured.
version: 1
name: x86-64
description: Any x86-64 processor, with SSE2 alone.
frequency: 2500 MHz
cores: 4
memories:
  - {name: DRAM, kind: main, read_bandwidth: 4, write_bandwidth: 4, latency: 300, access_size: 64}
  - {name: L3, kind: cache, size: 4 MiB, read_bandwidth: 12, write_bandwidth: 8, latency: 45, access_size: 64}
  - {name: L2, kind: cache, size: 256 KiB, read_bandwidth: 16, write_bandwidth: 16, latency: 14, access_size: 64, per_core: true}
  - {name: L1, kind: cache, size: 32 KiB, read_bandwidth: 32, write_bandwidth: 16, latency: 4, access_size: 64, per_core: true}
vector:
  bytes: 16
  registers: 16
  multiply_adds: 2
  latency: 4
  loads: 2
  instructions: [dot_i16_i16, transpose_32]
toolchain:
  architecture: x86_64
  cpu: x86_64
  flags: [-march=x86-64]
