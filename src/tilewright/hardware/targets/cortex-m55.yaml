version: 1
name: cortex-m55
description: An Arm Cortex-M55 with the Helium (MVE) vector extension.
frequency: 400 MHz
memories:
  - {name: SRAM, kind: main, read_bandwidth: 8, write_bandwidth: 8, latency: 1, access_size: 4}
vector:
  bytes: 16
  registers: 8
  multiply_adds: 0.5
  latency: 2
  loads: 0.5
  widest_lane: 4
  instructions: [fma, dot_i8_i8_across]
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
