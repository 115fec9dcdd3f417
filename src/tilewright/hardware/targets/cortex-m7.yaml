# A cycle here is one instruction, which is what the simulator counts. A chip takes more, or issues two at once.
version: 1
name: cortex-m7
description: An Arm Cortex-M7 with the DSP instructions and single-precision floating point.
frequency: 400 MHz
memories:
  - {name: SRAM, kind: main, read_bandwidth: 8, write_bandwidth: 8, latency: 1, access_size: 4}
vector:
  bytes: 0
  registers: 14
  multiply_adds: 1
  latency: 1
  loads: 1
  instructions: [dot_i8_i8_scalar]
issue: {loop: 8, iteration: 2, branch: 3, call: 20}
arithmetic:
  function_cycles: {requantize: 3, mul_high: 1, div: 1, sqrt: 1, round: 1}
toolchain:
  architecture: arm
  triple: thumb-freestanding-eabihf
  cpu: cortex_m7+fp_armv8d16sp
  flags: [-mthumb, -mcpu=cortex-m7, -mfpu=fpv5-sp-d16, -mfloat-abi=hard]
  simulator: qemu-system-arm -M mps2-an500 -icount shift=0 -display none -monitor none -serial none -nic none -semihosting -kernel
  # Those of the simulated board, MPS2 AN500.
  flash: {origin: 0x0, size: 4 MiB}
  ram: {origin: 0x60000000, size: 16 MiB}
