"""What asynchronous copies to and from a scratchpad cost."""

from __future__ import annotations

from tilewright.hardware.target import MAX_ALIGNMENT, Memory, Target


def scratchpad_of(target: Target) -> Memory | None:
    """The one that generated code uses: the innermost. A GPU's shared memory lasts only for a block, and is none."""
    if target.gpu:
        return None
    return next((memory for memory in reversed(target.memories[1:]) if memory.kind == "scratchpad"), None)


def alignment_for(target: Target) -> int:
    """Of large buffers: a cache line, or a vector if that is longer."""
    return min(max(64, target.vector.bytes), MAX_ALIGNMENT)


def aligned_size(size: int, target: Target) -> int:
    """The room that a buffer takes in the scratchpad, with the gap up to the next one."""
    alignment = min(alignment_for(target), 1 << max(size - 1, 0).bit_length())
    return -(-size // alignment) * alignment


def copy_cycles(memory: Memory, size: float, runs: float, copies: float = 1) -> float:
    """The engine's time to move `size` bytes out of or into `memory`. A short run costs a whole access."""
    rates = (memory.read_bandwidth, memory.write_bandwidth, memory.bandwidth)
    rate = min((rate for rate in rates if rate), default=None)
    moved = max(size, runs * (memory.access_bytes or 1))
    return copies * memory.latency + (moved / rate if rate else 0)
