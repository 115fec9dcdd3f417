# A cycle here is one instruction, which is what the simulator counts. A chip takes more, for loads, branches and flash.
version: 1
name: cortex-m0plus
description: An Arm Cortex-M0+, which has neither DSP instructions nor floating point.
frequency: 48 MHz
memories:
  - {name: SRAM, kind: main, read_bandwidth: 4, write_bandwidth: 4, latency: 1, access_size: 4}
vector:
  bytes: 0
  # Most instructions reach only these.
  registers: 8
  # A product and its sum take an instruction each, and a signed byte takes two to load.
  multiply_adds: 0.2
  latency: 1
  loads: 1
  instructions: [pad_row]
issue: {loop: 8, iteration: 2, branch: 3, call: 20}
arithmetic:
  function_cycles: {requantize: 22, mul_high: 18, div: 60, sqrt: 300, round: 100}
toolchain:
  architecture: arm
  triple: thumb-freestanding-eabi
  cpu: cortex_m0plus
  flags: [-mthumb, -mcpu=cortex-m0plus, -mfloat-abi=soft]
  simulator: qemu-system-arm -M microbit -global nrf51-soc.flash-size=4194304 -global nrf51-soc.sram-size=16777216 -icount shift=0 -display none -monitor none -serial none -nic none -semihosting -kernel
  # Those of the simulated board, a micro:bit with more memory. Its Cortex-M0 has the same instructions.
  flash: {origin: 0x0, size: 4 MiB}
  ram: {origin: 0x20000000, size: 16 MiB}
