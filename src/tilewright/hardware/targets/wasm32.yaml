# No real machine: the figures describe a modest x86-64 core under a compiling runtime, and only guide the choice of tiles.
version: 1
name: wasm32
description: WebAssembly with 128-bit SIMD.
frequency: 3 GHz
memories:
  - {name: DRAM, kind: main, read_bandwidth: 4, write_bandwidth: 4, latency: 300, access_size: 64}
  - {name: L3, kind: cache, size: 4 MiB, read_bandwidth: 16, write_bandwidth: 12, latency: 45, access_size: 64}
  - {name: L2, kind: cache, size: 256 KiB, read_bandwidth: 24, write_bandwidth: 16, latency: 14, access_size: 64, per_core: true}
  - {name: L1, kind: cache, size: 32 KiB, read_bandwidth: 32, write_bandwidth: 16, latency: 4, access_size: 64, per_core: true}
vector:
  bytes: 16
  # Runtimes on x86-64 have 16, and keep some for themselves.
  registers: 14
  multiply_adds: 2
  latency: 4
  loads: 2
  instructions: [dot_i16_i16, transpose_32]
toolchain:
  architecture: wasm32
  triple: wasm32-freestanding
  cpu: generic+simd128
  flags: [-msimd128]
