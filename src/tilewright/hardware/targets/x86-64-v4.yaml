# The caches are the smallest that are common on such processors, so tiles chosen for them fit nearly everywhere.
version: 1
name: x86-64-v4
description: Any x86-64 processor with AVX-512.
frequency: 3 GHz
cores: 4
memories:
  - {name: DRAM, kind: main, read_bandwidth: 4, write_bandwidth: 4, latency: 300, access_size: 64}
  - {name: L3, kind: cache, size: 16 MiB, read_bandwidth: 16, write_bandwidth: 12, latency: 60, access_size: 64}
  - {name: L2, kind: cache, size: 1 MiB, read_bandwidth: 48, write_bandwidth: 16, latency: 14, access_size: 64, per_core: true}
  - {name: L1, kind: cache, size: 32 KiB, read_bandwidth: 80, write_bandwidth: 64, latency: 4, access_size: 64, per_core: true}
vector:
  bytes: 64
  registers: 32
  multiply_adds: 2
  latency: 4
  loads: 1.25
  instructions: [fma, dot_i16_i16]
issue: {slots: 5, vector: 2, scalar: 4, flexible_accesses: true, iteration: 1, branch: 0.5, call: 30, window: 128,
        mispredict: 16, misses: 10, page_walk: 12}
toolchain:
  architecture: x86_64
  # Without the change of preference, Clang splits each 64-byte vector in two.
  cpu: x86_64_v4-prefer_256_bit
  flags: [-march=x86-64-v4, -mprefer-vector-width=512]
