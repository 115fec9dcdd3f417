"""Sessions of a model that has state, and the memory that they keep it in."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.api.values import whole_number
from tilewright.codegen.interface import Interface
from tilewright.codegen.state import StateMemory
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.core.sizes import at_sizes
from tilewright.graph.nodes import Graph
from tilewright.graph.state import DOCS, appended, growths, held_dimensions, state_pairs
from tilewright.hardware.target import MAX_ALIGNMENT
from tilewright.tree.nodes import Program

Runner = Callable[[Mapping[str, Any], int, Array | None], dict[str, Array]]
"""It takes the inputs, the seed and the state."""


def state_memory(graph: Graph, program: Program) -> StateMemory:
    grown, held, pairs = growths(graph), held_dimensions(graph), state_pairs(graph)
    buffers = {buffer.name: buffer for buffer in program.entry.parameters}
    empty = {str(growth.length): 0 for growth in grown} | {str(name): 1 for name in held}
    starts_empty = {name: 0 in at_sizes(x.shape, empty) for name, (x, _) in zip(program.state, pairs, strict=True)}
    tensors, end = [], 4 * (len(grown) + len(held))
    cleared = end
    for name in sorted(program.state, key=starts_empty.__getitem__):
        buffer = buffers[name]
        alignment = MAX_ALIGNMENT if buffer.bytes >= 16 * MAX_ALIGNMENT else buffer.dtype.size
        tensors.append(replace(buffer, offset=(start := -(-end // alignment) * alignment)))
        end = start + buffer.bytes
        cleared = cleared if starts_empty[name] else end
    can_truncate = len(grown) == 1 and len(appended(graph)) == len(pairs)
    return StateMemory(tuple(tensors), tuple(grown), tuple(held), cleared, can_truncate)


def check_state(interface: Interface, arrays: Sequence[Array], memory: Array | None) -> None:
    """Checks that the state has room for a run with these inputs, and was started with the same sizes."""
    state, sizes = interface.state, interface.size_values(arrays, memory)
    for growth in state.growths:
        name, after = growth.length, at_sizes(growth.after, sizes)
        if sizes[name] > name.high or after > growth.capacity:
            what = f"the state is full: it holds {sizes[name]} entries, and this run would make that {after}"
            what += f", over the limit of {min(growth.capacity, after - 1)}"
            wider = f"compile with a wider range than 0..{name.high} for {name.label!r}"
            raise TilewrightError(what, remedy=f"Reset or truncate the session, or {wider}.", docs=DOCS)
    counters = [] if memory is None else state.counters(memory)[len(state.growths) :].tolist()
    for name, counter in zip(state.held, counters, strict=False):
        if counter and counter - 1 != sizes[name]:
            what = f"the dimension {name.label!r} is {sizes[name]}, but this session's state has {counter - 1}"
            raise TilewrightError(what, remedy="Reset the session, or start another.", docs=DOCS)


class Session:
    """One stream of runs, with its own state, which starts empty or at zero. A run that fails leaves it as it was."""

    def __init__(self, run: Runner, state: StateMemory) -> None:
        self._run, self._state, self._lock = run, state, threading.Lock()
        self.memory = state.new()

    def run(self, inputs: Mapping[str, Any], seed: int = 0) -> dict[str, Array]:
        """Takes the inputs, and gives the outputs, that are not state."""
        with self._lock:
            return self._run(inputs, seed, self.memory)

    def reset(self) -> None:
        with self._lock:
            self.memory[: self._state.cleared_bytes] = 0

    @property
    def length(self) -> int:
        """The entries that the state holds, such as the tokens in a decoder's cache."""
        if len(self._state.growths) != 1:
            raise TilewrightError("this model's state has no single length", docs=DOCS)
        return int(self._state.counters(self.memory)[0])

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` entries."""
        if not self._state.can_truncate:
            what = "this model's state cannot be cut back, since its runs do more than add entries to it"
            raise TilewrightError(what, remedy="Reset the session, and run the inputs again.", docs=DOCS)
        with self._lock:
            self._state.counters(self.memory)[0] = whole_number("the length", length, 0, self.length)
