# The figures are typical of a small in-order core. They guide the choice of tiles, and have not been measured.
version: 1
name: riscv64
description: A 64-bit RISC-V processor with version 1.0 of the vector extension.
frequency: 1600 MHz
cores: 4
memories:
  - {name: DRAM, kind: main, read_bandwidth: 4, write_bandwidth: 4, latency: 200, access_size: 64}
  - {name: L2, kind: cache, size: 512 KiB, read_bandwidth: 12, write_bandwidth: 8, latency: 20, access_size: 64}
  - {name: L1, kind: cache, size: 32 KiB, read_bandwidth: 32, write_bandwidth: 16, latency: 4, access_size: 64, per_core: true}
# A vector here is a pair of registers of the shortest length allowed, so the code runs whatever a core's length is.
vector:
  bytes: 32
  registers: 16
  multiply_adds: 1
  latency: 4
  loads: 1
  instructions: [fma]
toolchain:
  architecture: riscv64
  triple: riscv64-linux-none
  cpu: baseline_rv64+v
  flags: [-march=rv64gcv]
  simulator: [qemu-riscv64, -cpu, "rv64,v=true,vlen=128,vext_spec=v1.0"]
