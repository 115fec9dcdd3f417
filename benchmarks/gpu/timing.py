"""Times PyTorch as `CompiledModel.profile` times our code: between events on one stream, with every run enqueued."""

import itertools
import math
import statistics

import torch

SECONDS, LEAST_RUNS, MOST_RUNS = 0.3, 3, 10_000


def configure(tf32):
    """Call it before the first convolution, since PyTorch keeps the algorithm that it chose for that one."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32


def tensors(arrays, device):
    return {name: torch.tensor(x, device=device) if x.ndim else x.item() for name, x in arrays.items()}


def eager_seconds(call):
    """The median from the end of one call's work to the end of the next. The slower of host and device sets it."""
    count = math.ceil(SECONDS / max(min(_intervals(call, LEAST_RUNS)), 1e-6))
    return statistics.median(_intervals(call, min(max(count, LEAST_RUNS), MOST_RUNS)))


def graph_seconds(call):
    """The same for replays of a CUDA graph, which leave Python out."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Libraries set up their work space for each stream, which a capture cannot do.
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return eager_seconds(graph.replay)


def _intervals(call, count):
    """The first call is not timed."""
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for end in ends:
        call()
        end.record()
    torch.cuda.synchronize()
    return [before.elapsed_time(after) / 1000 for before, after in itertools.pairwise(ends)]
