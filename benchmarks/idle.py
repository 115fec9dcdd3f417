"""What a model's threads cost between runs, and its latency back to back: python -m benchmarks.idle"""

import argparse
import statistics
import time

import numpy as np

import tilewright as tw
from benchmarks.models.network import Network


def convolutions(size: int, layers: int):
    image = np.random.default_rng(0).standard_normal((1, 32, size, size), np.float32)
    net = Network("idle", image)
    x = net.input
    for layer in range(layers):
        x = net.node(f"layer{layer}", "Relu", net.convolution(f"layer{layer}", x, 32, 3))
    return net.finish(x), {"input": image}


def measure(model, inputs, pause: float, runs: int) -> tuple[float, float]:
    """The median seconds of a run, and the median processor time that other threads use in the pause after one."""
    latencies, idle = [], []
    for _ in range(runs):
        start = time.perf_counter()
        model.run(inputs)
        latencies.append(time.perf_counter() - start)
        if pause:
            others = time.process_time() - time.thread_time()
            time.sleep(pause)
            idle.append(time.process_time() - time.thread_time() - others)
    return statistics.median(latencies), statistics.median(idle or [0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--size", type=int, default=32, help="the image's height and width")
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    source, inputs = convolutions(options.size, options.layers)
    model = tw.compile(source, inputs=inputs, threads=options.threads)
    print(f"back to back: {measure(model, inputs, 0, 2000)[0] * 1e6:.0f} us a run")
    latency, idle = measure(model, inputs, 0.01, 200)
    print(f"every 10 ms:  {latency * 1e6:.0f} us a run, and the workers use {idle * 1e6:.0f} us in each pause")


if __name__ == "__main__":
    main()
