# An NVIDIA H100 SXM. The code runs on any GPU of compute capability 9.0 or later, and the other figures only guide the
# choice of tiles and the predictions. The time of a launch, the latencies and the bandwidth of L2 have not been measured.
version: 1
name: cuda-sm90
description: CUDA for NVIDIA GPUs from Hopper on, such as the H100.
frequency: 1980 MHz
memories:
  - {name: DRAM, bandwidth: 3350 GB/s, latency: 500}
  - {name: L2, kind: cache, size: 50 MiB, bandwidth: 5120, latency: 260, fanout: {x: 132}, multicast: false}
  - {name: shared, size: 227 KiB, bandwidth: 128, latency: 30, fanout: {x: 128}, multicast: false}
  - {name: registers, kind: registers, size: 512, keeps: [inputs, weights, outputs]}
arithmetic:
  name: fma
vector:
  instructions: [mma_f16, mma_tf32]
gpu:
  capability: 90
  tensor_macs: 2048
toolchain: {}
