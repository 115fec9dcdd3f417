# No real machine: the figures describe a modest scalar core, and only guide the choice of tiles.
version: 1
name: generic
description: Plain C++ for any processor, without vector code.
frequency: 1 GHz
memories:
  - {name: DRAM, kind: main, read_bandwidth: 4, write_bandwidth: 4, latency: 100, access_size: 64}
  - {name: L2, kind: cache, size: 256 KiB, read_bandwidth: 8, write_bandwidth: 8, latency: 12, access_size: 64}
  - {name: L1, kind: cache, size: 32 KiB, read_bandwidth: 16, write_bandwidth: 8, latency: 4, access_size: 64, per_core: true}
vector: {bytes: 0, registers: 16, multiply_adds: 1, latency: 4, loads: 2}
toolchain: {}
