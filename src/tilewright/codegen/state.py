"""The memory in which a model keeps its state, and what that adds to its header and its entry points."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.codegen.sizes import Sizing
from tilewright.codegen.spelling import wrap_line
from tilewright.core.dtypes import Array
from tilewright.core.sizes import Dimension
from tilewright.graph.state import Growth
from tilewright.hardware.target import MAX_ALIGNMENT
from tilewright.tree.nodes import Buffer


@dataclass(frozen=True)
class StateMemory:
    """It starts with an int32 for each length, and one for each held dimension, which is 0 or its value plus 1.

    Then come the tensors that start at zero, and last those that start empty. It is false for a model without state.
    """

    tensors: tuple[Buffer, ...] = ()
    """Each with its offset."""
    growths: tuple[Growth, ...] = ()
    held: tuple[Dimension, ...] = ()
    cleared_bytes: int = 0
    """A reset sets this many bytes at the start to zero."""
    can_truncate: bool = False
    """Whether it has one length, and runs only add to it."""

    def __bool__(self) -> bool:
        return bool(self.tensors)

    @property
    def bytes(self) -> int:
        end = max(((x.offset or 0) + x.bytes for x in self.tensors), default=0)
        return -(-max(end, self.cleared_bytes, 1) // MAX_ALIGNMENT) * MAX_ALIGNMENT if self else 0

    def new(self) -> Array:
        """The memory of a new session. The system provides its pages only as they are used."""
        memory = np.zeros(self.bytes + MAX_ALIGNMENT, np.uint8)
        return memory[-memory.ctypes.data % MAX_ALIGNMENT :][: self.bytes]

    def counters(self, memory: Array) -> Array:
        return memory[: 4 * len(self.growths + self.held)].view(np.int32)

    def lengths(self, memory: Array | None) -> dict[str, int]:
        counters = [0] * len(self.growths) if memory is None else self.counters(memory).tolist()
        return {growth.length: count for growth, count in zip(self.growths, counters, strict=False)}

    def opening(self, macro: str, sizing: Sizing) -> list[str]:
        if not self:
            return []
        lines = [
            f"  if (!state || reinterpret_cast<uintptr_t>(state) % {macro}_WORKSPACE_ALIGN) return TW_BAD_ARGUMENT;"
        ]
        if self.growths or self.held:
            lines += ["  int32_t* const counters = static_cast<int32_t*>(state);"]
        if sizing:
            lines.append("  Sizes sizes = given;")
        lines += [f"  sizes.{sizing.fields[x.length]} = counters[{p}];" for p, x in enumerate(self.growths)]
        for p, growth in enumerate(self.growths):
            is_full = f"counters[{p}] > {growth.length.high} || {sizing.text(growth.after)} > {growth.capacity}"
            lines += wrap_line(f"  if ({is_full}) return TW_STATE_FULL;")
        for p, name in enumerate(self.held, len(self.growths)):
            lines.append(
                f"  if (counters[{p}] && counters[{p}] - 1 != sizes.{sizing.fields[name]}) return TW_BAD_SIZE;"
            )
        return lines

    def closing(self, sizing: Sizing) -> list[str]:
        values = [*(sizing.text(x.after) for x in self.growths), *(f"sizes.{sizing.fields[x]} + 1" for x in self.held)]
        return [f"  counters[{p}] = {value};" for p, value in enumerate(values)]

    def declarations(self, name: str, position: int, sizing: Sizing) -> list[str]:
        if not self:
            return []
        lines = [
            "/* The caller owns the state, one for each session, aligned like the workspace. It is valid once it is",
            f" * all zero, or {name}_reset has been called. A run that fails leaves it as it was.",
            f" * A pointer to it follows the model's own outputs, as outputs[{position}]. */",
            f"#define {name.upper()}_STATE_BYTES {self.bytes}",
        ]
        for growth in self.growths:
            field = sizing.fields[growth.length]
            lines.append(
                f"/* A run takes sizes.{field} from the state. One that would not fit returns TW_STATE_FULL. */"
            )
            lines.append(f"#define {name.upper()}_{field.upper()}_CAPACITY {growth.capacity}")
        return [*lines, ""]

    def _functions(self, name: str) -> list[tuple[str, str, list[str]]]:
        """Each with its comment and its body."""
        clear = [f"  __builtin_memset(state, 0, {self.cleared_bytes});"]
        found = [("Starts a new session.", f"void {name}_reset(void* state)", clear)] if self else []
        if len(self.growths) == 1:
            read = ["  return *static_cast<const int32_t*>(state);"]
            found.append(("The entries that the session holds.", f"int32_t {name}_length(const void* state)", read))
        if self.can_truncate:
            cut = [f"  if (length < 0 || length > {name}_length(state)) return TW_BAD_SIZE;"]
            cut += ["  *static_cast<int32_t*>(state) = length;", "  return TW_OK;"]
            about = "Forgets all but the first entries, or returns TW_BAD_SIZE if it does not hold as many."
            found.append((about, f"int {name}_truncate(void* state, int32_t length)", cut))
        return found

    def prototypes(self, name: str) -> list[str]:
        return [line for about, head, _ in self._functions(name) for line in (f"/* {about} */", f"{head};", "")]

    def functions(self, name: str, mark: str = "") -> list[str]:
        return [line for _, head, body in self._functions(name) for line in ("", f"{mark}{head} {{", *body, "}")]
