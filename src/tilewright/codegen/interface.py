"""What callers see of a model: its header, and the entry points that check their arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.spelling import WIDTH, comment_text, cpp_name, cpp_type, string_literal, wrap_line
from tilewright.core.dtypes import DType, Shape, format_shape
from tilewright.cost.copies import MAX_ALIGNMENT
from tilewright.hardware.target import CopyRoutines

WORKSPACE_ALIGN = MAX_ALIGNMENT

# A namespace may not have the name of anything that the C headers declare.
_C_LIBRARY = """
abort abs acos asin atan atan2 bind cbrt ceil clock clone connect cos cosh div erf exit exp exp2 fabs floor fmod free
gamma hypot index j0 j1 jn kill link log log10 log2 main malloc memcpy nan open pause pow printf puts rand random read
remainder remove rename rewind round select signal sin sinh sleep sqrt stat std sync system tan tanh time timer times
timespec timezone tm trunc wait write y0 y1 yn
"""


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output of the model."""

    name: str
    """The user's text."""
    buffer: str
    symbol: str
    """Its name in C++."""
    dtype: DType
    shape: Shape
    updates: str = ""
    """For an array that a loop nest changes in place: the buffer of the input that may be the same memory."""
    labels: tuple[str, ...] = ()
    """The text that each value of an int64 output stands for."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


@dataclass(frozen=True, slots=True)
class Interface:
    name: str
    banner: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    workspace_bytes: int
    exact: bool
    """Whether multiply-adds must not be fused."""
    scratchpad_bytes: int = 0
    """Of `workspace_bytes`, the last so many, unless the caller has a scratchpad."""
    copies: CopyRoutines | None = None

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.outputs

    @property
    def macro(self) -> str:
        return self.name.upper()

    @property
    def namespace(self) -> str:
        return f"{self.name}_" if self.name in _C_LIBRARY.split() else cpp_name(self.name)

    def argument_checks(self) -> list[str]:
        faults = [f"!{port.symbol}" for port in self.ports if port.bytes]
        if self.workspace_bytes:
            in_main = self.workspace_bytes > self.scratchpad_bytes
            faults.append("!context.workspace" if in_main else "(!context.workspace && !context.scratchpad)")
            pointers = ["workspace", *["scratchpad"] * bool(self.scratchpad_bytes)]
            faults += [f"reinterpret_cast<uintptr_t>(context.{x}) % {self.macro}_WORKSPACE_ALIGN" for x in pointers]
        faults += ["!context.copy_start != !context.copy_wait"] * bool(self.scratchpad_bytes)
        lines = wrap_line(f"  if ({' || '.join(faults)}) return TW_BAD_ARGUMENT;") if faults else []
        lines += [f"  (void){port.symbol};" for port in self.ports if not port.bytes]
        lines += ["  (void)context;"] * (not self.workspace_bytes)
        if self.outputs and len(self.ports) > 1:
            extents = ", ".join(f"{{{port.symbol}, {self._checked_bytes(port)}}}" for port in self.ports)
            lines += wrap_line(f"  const tw::Extent extents[] = {{{extents}}};")
            lines.append(f"  if (tw::outputs_overlap(extents, {len(self.inputs)})) return TW_BAD_ARGUMENT;")
        return lines

    def memories(self) -> list[str]:
        """Names the memories that the entry function's tensors are in."""
        lines = ["  void* const workspace = context.workspace;"] * (self.workspace_bytes > self.scratchpad_bytes)
        if self.scratchpad_bytes:
            inside = f"static_cast<char*>(context.workspace) + {self.workspace_bytes - self.scratchpad_bytes}"
            lines += wrap_line(f"  void* const scratchpad = context.scratchpad ? context.scratchpad : {inside};")
        return lines

    def _checked_bytes(self, port: Port) -> str:
        twin = next((output for output in self.outputs if output.updates == port.buffer), None)
        return f"{port.symbol} == {twin.symbol} ? 0 : size_t{{{port.bytes}}}" if twin else str(port.bytes)


def run_signature(interface: Interface, last: str) -> str:
    inputs = [f"const {cpp_type(port.dtype)}* {port.symbol}" for port in interface.inputs]
    outputs = [f"{cpp_type(port.dtype)}* {port.symbol}" for port in interface.outputs]
    return f"int run({', '.join([*inputs, *outputs, last])})"


def _c_signatures(name: str) -> tuple[str, str]:
    return (
        f"int {name}_run(const void* const* inputs, void* const* outputs, void* workspace)",
        f"int {name}_run_with(const void* const* inputs, void* const* outputs, const tw_context* context)",
    )


def entry_points(interface: Interface) -> list[str]:
    """What follows the typed `run` that takes a context, from inside the model's namespace."""
    plain, with_context = _c_signatures(interface.name)
    arguments = [f"static_cast<const {cpp_type(x.dtype)}*>(inputs[{n}])" for n, x in enumerate(interface.inputs)]
    arguments += [f"static_cast<{cpp_type(x.dtype)}*>(outputs[{n}])" for n, x in enumerate(interface.outputs)]
    lists = [("inputs", interface.inputs), ("outputs", interface.outputs)]
    lend = ["  tw_context context{};", "  context.workspace = workspace;"]
    return [
        *wrap_line(f"{run_signature(interface, 'void* workspace')} {{"),
        *lend,
        *wrap_line(f"  return run({', '.join([*(port.symbol for port in interface.ports), 'context'])});"),
        "}",
        "",
        f"}}  // namespace {interface.namespace}",
        "",
        f"{with_context} {{",
        *(f"  (void){name};" for name, ports in lists if not ports),
        f"  if ({' || '.join([*(f'!{name}' for name, ports in lists if ports), '!context'])}) return TW_BAD_ARGUMENT;",
        *wrap_line(f"  return ::{interface.namespace}::run({', '.join([*arguments, '*context'])});"),
        "}",
        "",
        f"{plain} {{",
        *lend,
        f"  return {interface.name}_run_with(inputs, outputs, &context);",
        "}",
    ]


def _labels(macro: str, labels: Sequence[str]) -> list[str]:
    if not labels:
        return []
    lines = [f"#define {macro}_LABELS {{"]
    for text in map(string_literal, labels):
        if len(lines[-1]) + len(text) + 4 > WIDTH:
            lines[-1:] = [f"{lines[-1].rstrip()} \\", "  "]
        lines[-1] += f"{text}, "
    lines[-1] = lines[-1].removesuffix(", ") + "}"
    return [f"#define {macro}_LABEL_COUNT {len(labels)}", *lines]


def print_header(interface: Interface, checks: Sequence[tuple[int, str]]) -> str:
    macro = interface.macro
    plain, with_context = _c_signatures(interface.name)
    lines = [f"/* {comment_text(line)} */" for line in interface.banner.split("\n")]
    lines += [f"#ifndef {macro}_TILEWRIGHT_H", f"#define {macro}_TILEWRIGHT_H", "", "#include <stdint.h>", ""]
    lines += ['#include "tilewright/context.h"', ""]
    lines += [
        "/* The caller owns the workspace. Its contents do not matter, and runs at the same time need one each. */",
        f"#define {macro}_WORKSPACE_BYTES {interface.workspace_bytes}",
        f"#define {macro}_WORKSPACE_ALIGN {WORKSPACE_ALIGN}",
        "",
    ]
    if interface.scratchpad_bytes:
        lines += [
            "/* A tw_context can lend a scratchpad, aligned like the workspace, which is then shorter by as much. */",
            f"#define {macro}_SCRATCHPAD_BYTES {interface.scratchpad_bytes}",
            "",
        ]
    lines.append("/* Tensors are dense and row-major. No output may overlap another tensor. */")
    for kind, ports in (("INPUT", interface.inputs), ("OUTPUT", interface.outputs)):
        lines.append(f"#define {macro}_{kind}S {len(ports)}")
        for number, port in enumerate(ports):
            about = f"{comment_text(port.name)}: {port.dtype.value} {format_shape(port.shape)}"
            about += "; may be the same array as its input" * bool(port.updates)
            lines.append(f"#define {macro}_{kind}_{number}_BYTES {port.bytes} /* {about} */")
            lines.append(f"#define {macro}_{kind}_{number}_ELEMENTS {math.prod(port.shape)}")
            lines += _labels(f"{macro}_{kind}_{number}", port.labels)
    lines += ["", "#ifdef __cplusplus", 'extern "C" {', "#endif", "", "/* Both return TW_OK (0) or TW_BAD_ARGUMENT"]
    lines[-1] += ", or one of these:" if checks else ". */"
    lines += [f" *   {status}: {comment_text(message)}" for status, message in checks] + [" */"] * bool(checks)
    lines += [
        f"{plain};",
        f"{with_context};",
        "",
        "#ifdef __cplusplus",
        "}",
        "",
        f"namespace {interface.namespace} {{",
        "",
        "/* Of the right size and alignment, also from `new` in C++17. Pass its address as `workspace`. */",
        f"struct alignas({macro}_WORKSPACE_ALIGN) Workspace {{",
        f"  unsigned char bytes[{f'{macro}_WORKSPACE_BYTES' if interface.workspace_bytes else 1}];",
        "};",
        "",
    ]
    lines += wrap_line(f"{run_signature(interface, 'void* workspace')};")
    lines += wrap_line(f"{run_signature(interface, 'const tw_context& context')};")
    lines += ["", f"}}  /* namespace {interface.namespace} */", "#endif", "", "#endif"]
    return "\n".join(lines) + "\n"
