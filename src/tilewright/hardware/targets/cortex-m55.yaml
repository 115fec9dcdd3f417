# A cycle here is one instruction, which is what the simulator counts. A chip takes more, for loads, branches and flash.
version: 1
name: cortex-m55
description: An Arm Cortex-M55 with the Helium (MVE) vector extension.
frequency: 400 MHz
memories:
  - {name: SRAM, kind: main, read_bandwidth: 8, write_bandwidth: 8, latency: 1, access_size: 4}
vector:
  bytes: 16
  registers: 8
  multiply_adds: 1
  latency: 1
  loads: 1
  widest_lane: 4
  instructions: [fma, dot_i8_i8_across]
issue: {flexible_accesses: true, loop: 8, iteration: 1, branch: 2, call: 20}
arithmetic:
  function_cycles: {requantize: 4, mul_high: 1, div: 1, sqrt: 1, round: 1}
toolchain:
  architecture: arm
  triple: thumb-freestanding-eabihf
  cpu: cortex_m55+mve_fp
  flags: [-mthumb, -mcpu=cortex-m55, -mfloat-abi=hard]
  simulator: qemu-system-arm -M mps3-an547 -icount shift=0 -display none -monitor none -serial none -nic none -semihosting -kernel
  # Those of the simulated board, MPS3 AN547.
  flash: {origin: 0x0, size: 512 KiB}
  ram: {origin: 0x60000000, size: 256 MiB}
  external_flash: {origin: 0x70000000, size: 256 MiB}
