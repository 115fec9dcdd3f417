# An NVIDIA A100 40 GB without its tensor cores. The sizes, the clock, the bandwidths and the latencies are from
# table 3 of Ultrasonics Sonochemistry 99:106546 (doi:10.1016/j.ultsonch.2023.106546). The 108 multiprocessors, each
# with 64 lanes and 65,536 registers, are what CUDA's deviceQuery reports for it. L2 is treated as if software managed
# it. There are no energy figures.
version: 1
name: gpu
description: 108 multiprocessors with shared memory and 64 lanes each.
frequency: 1410 MHz
memories:
  - {name: DRAM, bandwidth: 1555 GB/s, latency: 400}
  - {name: L2, kind: cache, size: 40 MiB, bandwidth: 5120, latency: 200, fanout: {x: 108}, multicast: false}
  - {name: shared, size: 164 KiB, bandwidth: 128, latency: 20, fanout: {x: 64}}
  - {name: registers, kind: registers, size: 4 KiB, keeps: [inputs, weights, outputs]}
arithmetic:
  name: fma
