# An NVIDIA A100 40 GB. The code runs on any GPU of compute capability 8.0 or later, and the other figures only guide
# the choice of tiles and the predictions. A block gets no more shared memory than the smallest of those GPUs allow.
# The memories are those of the target `gpu`. The time of a launch and the latencies have not been measured.
version: 1
name: cuda-sm80
description: CUDA for NVIDIA GPUs from Ampere on, such as the A100.
frequency: 1410 MHz
memories:
  - {name: DRAM, bandwidth: 1555 GB/s, latency: 400}
  - {name: L2, kind: cache, size: 40 MiB, bandwidth: 5120, latency: 200, fanout: {x: 108}, multicast: false}
  - {name: shared, size: 99 KiB, bandwidth: 128, latency: 20, fanout: {x: 64}, multicast: false}
  - {name: registers, kind: registers, size: 512, keeps: [inputs, weights, outputs]}
arithmetic:
  name: fma
vector:
  instructions: [mma_f16, mma_tf32]
gpu:
  capability: 80
  tensor_macs: 1024
toolchain: {}
