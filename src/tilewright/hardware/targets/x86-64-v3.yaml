# The caches are the smallest that are common on such processors, so tiles chosen for them fit nearly everywhere.
version: 1
name: x86-64-v3
description: Any x86-64 processor with AVX2 and FMA.
frequency: 3 GHz
cores: 4
memories:
  - {name: DRAM, kind: main, read_bandwidth: 4, write_bandwidth: 4, latency: 300, access_size: 64}
  - {name: L3, kind: cache, size: 8 MiB, read_bandwidth: 16, write_bandwidth: 12, latency: 45, access_size: 64}
  - {name: L2, kind: cache, size: 256 KiB, read_bandwidth: 24, write_bandwidth: 16, latency: 14, access_size: 64, per_core: true}
  - {name: L1, kind: cache, size: 32 KiB, read_bandwidth: 64, write_bandwidth: 32, latency: 4, access_size: 64, per_core: true}
vector:
  bytes: 32
  registers: 16
  multiply_adds: 2
  latency: 4
  loads: 2
  instructions: [fma, dot_i16_i16]
toolchain:
  architecture: x86_64
  cpu: x86_64_v3
  flags: [-march=x86-64-v3]
