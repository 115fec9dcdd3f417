"""What callers see of a model: its header, and the entry points that check their arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.codegen.dispatch import Dispatch
from tilewright.codegen.naming import hides_system_header, namespace_name
from tilewright.codegen.sizes import Sizing
from tilewright.codegen.spelling import WIDTH, comment_text, cpp_type, string_literal, wrap_line
from tilewright.codegen.state import StateMemory
from tilewright.core.dtypes import Array, DType, Shape, format_shape
from tilewright.core.sizes import Size, at_sizes, is_fixed, largest_shape, surely
from tilewright.graph.nodes import Quantization
from tilewright.hardware.target import MAX_ALIGNMENT, CopyRoutines

WORKSPACE_ALIGN = MAX_ALIGNMENT
STATE_NAMES = ("state", "State", "given", "counters")
UNNAMED_CHECK = "has_weights_for_this_code"
"""Stands for the weights unit's function, until the digest of the printed code gives that its name."""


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
    """An extent may be a run-time size."""
    updates: str = ""
    """For an array that a loop nest changes in place: the buffer of the input that may be the same memory."""
    labels: tuple[str, ...] = ()
    """The text that each value of an int64 output stands for."""
    grid: Quantization | None = None
    """The one scale and zero point of a quantized tensor."""

    @property
    def bytes(self) -> int:
        """At the largest sizes."""
        return math.prod(largest_shape(self.shape)) * self.dtype.size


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
    """The part of `workspace_bytes`, at its end, that is not needed if the caller has a scratchpad."""
    copies: CopyRoutines | None = None
    has_weights: bool = False
    threaded: bool = False
    external_weights: bool = False
    """Whether the caller gives the weights at run time."""
    sizes: Sizing = field(default_factory=Sizing)
    state: StateMemory = field(default_factory=StateMemory)
    dispatch: Dispatch = field(default_factory=Dispatch)

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.outputs

    @property
    def reserved(self) -> list[str]:
        """The names that the entry function uses for its sizes and its state."""
        return [*(["sizes", "Sizes"] if self.sizes else []), *(STATE_NAMES if self.state else [])]

    @property
    def macro(self) -> str:
        return self.name.upper()

    @property
    def namespace(self) -> str:
        return namespace_name(self.name)

    def size_values(self, inputs: Sequence[Array], state: Array | None = None) -> dict[str, int]:
        """Those of a run whose inputs have been checked."""
        pairs = (
            pair
            for x, array in zip(self.inputs, inputs, strict=True)
            for pair in zip(x.shape, array.shape, strict=True)
        )
        found = {str(extent.affine.variable): given for extent, given in pairs if isinstance(extent, Size)}
        return found | self.state.lengths(state) if self.state else found

    def workspace_for(self, inputs: Sequence[Array], state: Array | None = None) -> int:
        """The bytes of the workspace that a run on these inputs needs."""
        return self.sizes.class_of(self.size_values(inputs, state)).bytes if self.sizes else self.workspace_bytes

    def call_shapes(self, inputs: Sequence[Array], state: Array | None = None) -> tuple[list[Array], list[Shape]]:
        """What the C function takes as its inputs, and the shapes of its outputs."""
        if not self.sizes:
            return list(inputs), [port.shape for port in self.outputs]
        sizes = self.size_values(inputs, state)
        packed = np.array([sizes[name] for name in self.sizes.dimensions], np.int32)
        return [*inputs, packed], [at_sizes(port.shape, sizes) for port in self.outputs]

    def argument_checks(self) -> list[str]:
        faults = [self._is_missing(port) for port in self.ports if port.bytes]
        if self.workspace_bytes:
            in_main = self.workspace_bytes > self.scratchpad_bytes
            faults.append("!context.workspace" if in_main else "(!context.workspace && !context.scratchpad)")
            pointers = ["workspace", "scratchpad"] if self.scratchpad_bytes else ["workspace"]
            faults += [f"reinterpret_cast<uintptr_t>(context.{x}) % {self.macro}_WORKSPACE_ALIGN" for x in pointers]
        if self.scratchpad_bytes:
            faults.append("!context.copy_start != !context.copy_wait")
        if self.external_weights:
            faults += ["!context.weights", "reinterpret_cast<uintptr_t>(context.weights) % TW_WEIGHTS_ALIGN"]
        lines = self.state.opening(self.macro, self.sizes) + self.sizes.opening(self.name)
        lines += wrap_line(f"  if ({' || '.join(faults)}) return TW_BAD_ARGUMENT;") if faults else []
        lines += [f"  (void){port.symbol};" for port in self.ports if not port.bytes]
        if not self.workspace_bytes:
            lines.append("  (void)context;")
        if (self.outputs and len(self.ports) > 1) or (self.state and self.ports):
            extents = ", ".join(f"{{{port.symbol}, {self._checked_bytes(port)}}}" for port in self.ports)
            extents += f", {{state, {self.macro}_STATE_BYTES}}" if self.state else ""
            lines += wrap_line(f"  const tw::Extent extents[] = {{{extents}}};")
            lines.append(f"  if (tw::outputs_overlap(extents, {len(self.inputs)})) return TW_BAD_ARGUMENT;")
        if self.has_weights:
            argument = "context" if self.external_weights else ""
            lines.append(f"  if (!{UNNAMED_CHECK}({argument})) return TW_WRONG_WEIGHTS;")
        if self.threaded:
            lines.append("  const tw::KeepAwake keep_awake;")
        return lines

    def memories(self) -> list[str]:
        """Names the memories that the entry function's tensors are in."""
        lines = ["  void* const workspace = context.workspace;"] if self.workspace_bytes > self.scratchpad_bytes else []
        if self.external_weights:
            lines.append("  const Weights& weights = *static_cast<const Weights*>(context.weights);")
        if self.scratchpad_bytes:
            inside = f"static_cast<char*>(context.workspace) + {self.workspace_bytes - self.scratchpad_bytes}"
            lines += wrap_line(f"  void* const scratchpad = context.scratchpad ? context.scratchpad : {inside};")
        return lines

    def _is_missing(self, port: Port) -> str:
        if surely(math.prod(port.shape) > 0):
            return f"!{port.symbol}"
        return f"(!{port.symbol} && {self._checked_bytes(port)} > 0)"

    def _checked_bytes(self, port: Port) -> str:
        if not is_fixed(port.shape):
            return self.sizes.product(port.dtype.size, port.shape)
        twin = next((output for output in self.outputs if output.updates == port.buffer), None)
        return f"{port.symbol} == {twin.symbol} ? 0 : size_t{{{port.bytes}}}" if twin else str(port.bytes)


def run_signature(interface: Interface, last: str) -> str:
    inputs = [f"const {cpp_type(port.dtype)}* {port.symbol}" for port in interface.inputs]
    outputs = [f"{cpp_type(port.dtype)}* {port.symbol}" for port in interface.outputs]
    sizes = [f"const Sizes& {'given' if interface.state else 'sizes'}"] if interface.sizes else []
    outputs += ["void* state"] if interface.state else []
    return f"int run({', '.join([*inputs, *sizes, *outputs, last])})"


def _c_signatures(name: str) -> tuple[str, str]:
    return (
        f"int {name}_run(const void* const* inputs, void* const* outputs, void* workspace)",
        f"int {name}_run_with(const void* const* inputs, void* const* outputs, const tw_context* context)",
    )


def entry_points(interface: Interface) -> list[str]:
    """What follows the function that lists the layers, from inside the model's namespace."""
    (plain, with_context), dispatch, mark = _c_signatures(interface.name), interface.dispatch, interface.dispatch.mark
    arguments = [f"static_cast<const {cpp_type(x.dtype)}*>(inputs[{n}])" for n, x in enumerate(interface.inputs)]
    symbols, needed = [port.symbol for port in interface.ports], ["!context"]
    if interface.sizes:
        arguments.append(f"*static_cast<const {interface.name}_sizes*>(inputs[{len(arguments)}])")
        symbols.insert(len(interface.inputs), "given" if interface.state else "sizes")
        needed.append(f"!inputs[{len(interface.inputs)}]")
    arguments += [f"static_cast<{cpp_type(x.dtype)}*>(outputs[{n}])" for n, x in enumerate(interface.outputs)]
    if interface.state:
        arguments.append(f"outputs[{len(interface.outputs)}]")
        symbols.append("state")
    lists = [("inputs", interface.inputs or interface.sizes), ("outputs", interface.outputs or interface.state)]
    lend = ["  tw_context context{};", "  context.workspace = workspace;"]
    return [
        *dispatch.chooser(run_signature(interface, "const tw_context& context"), ", ".join([*symbols, "context"])),
        *wrap_line(f"{mark}{run_signature(interface, 'void* workspace')} {{"),
        *lend,
        *wrap_line(f"  return run({', '.join([*symbols, 'context'])});"),
        "}",
        "",
        f"}}  // namespace {interface.namespace}",
        "",
        *wrap_line(f"{mark}{with_context} {{"),
        *(f"  (void){name};" for name, ports in lists if not ports),
        f"  if ({' || '.join([*(f'!{name}' for name, ports in lists if ports), *needed])}) return TW_BAD_ARGUMENT;",
        *wrap_line(f"  return ::{interface.namespace}::run({', '.join([*arguments, '*context'])});"),
        "}",
        "",
        *wrap_line(f"{mark}{plain} {{"),
        *lend,
        f"  return {interface.name}_run_with(inputs, outputs, &context);",
        "}",
        "",
        f"{mark}void {interface.name}_stop_threads(void) {{{' tw::stop_threads(); ' if interface.threaded else ''}}}",
        *dispatch.functions(interface.name, interface.namespace),
        *interface.state.functions(interface.name, mark),
        *interface.sizes.functions(interface.name, interface.namespace, [x.shape for x in interface.outputs], mark),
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


def _grid(macro: str, grid: Quantization | None) -> list[str]:
    if grid is None:
        return []
    (scale,), zero_point = grid.scale, grid.zero_point[0]
    return [
        f"#define {macro}_SCALE {np.float32(scale)!s}f /* value = (integer - zero point) * scale */",
        f"#define {macro}_ZERO_POINT {zero_point if zero_point >= 0 else f'({zero_point})'}",
    ]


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
    if interface.external_weights:
        lines += [
            "/* The weights are not linked in. Every run needs a tw_context with the contents of this file, as",
            " * tw_open_weights in tilewright/weights_file.h gives them. Without them it returns TW_BAD_ARGUMENT. */",
            f'#define {macro}_WEIGHTS_FILE "{interface.name}_weights.bin"',
            "",
        ]
    lines += interface.sizes.declarations(interface.name, len(interface.inputs), [x.shape for x in interface.outputs])
    lines += interface.state.declarations(interface.name, len(interface.outputs), interface.sizes)
    lines.append("/* Tensors are dense and row-major. No output may overlap another tensor. */")
    for kind, ports in (("INPUT", interface.inputs), ("OUTPUT", interface.outputs)):
        lines.append(
            f"#define {macro}_{kind}S {len(ports) + bool(interface.sizes if kind == 'INPUT' else interface.state)}"
        )
        for number, port in enumerate(ports):
            about = f"{comment_text(port.name)}: {port.dtype.value} {comment_text(format_shape(port.shape))}"
            if port.updates:
                about += "; may be the same array as its input"
            lines.append(f"#define {macro}_{kind}_{number}_BYTES {port.bytes} /* {about} */")
            lines.append(f"#define {macro}_{kind}_{number}_ELEMENTS {port.bytes // port.dtype.size}")
            lines += _labels(f"{macro}_{kind}_{number}", port.labels) + _grid(f"{macro}_{kind}_{number}", port.grid)
    lines += ["", "#ifdef __cplusplus", 'extern "C" {', "#endif", ""]
    lines += interface.sizes.prototypes(interface.name) + interface.state.prototypes(interface.name)
    lines += interface.dispatch.prototypes(interface.name)
    refusals = f"TW_BAD_ARGUMENT{', TW_BAD_SIZE' if interface.sizes else ''}"
    refusals += ", TW_WRONG_PROCESSOR" if interface.dispatch else ""
    lines.append(
        f"/* Both return TW_OK (0), {refusals} or TW_WRONG_WEIGHTS{', or one of these:' if checks else '. */'}"
    )
    if checks:
        lines += [*(f" *   {status}: {comment_text(message)}" for status, message in checks), " */"]
    lines += [
        f"{plain};",
        f"{with_context};",
        "",
        "/* Ends the threads that all models share, if this one uses them. The next run starts them again. */",
        f"void {interface.name}_stop_threads(void);",
        "",
        "#ifdef __cplusplus",
        "}",
        "",
        # A C header may include the system header that this one stands in front of, from inside its `extern "C"`.
        *(['extern "C++"'] if hides_system_header(interface.name) else []),
        f"namespace {interface.namespace} {{",
        "",
        *([f"using Sizes = ::{interface.name}_sizes;", ""] if interface.sizes else []),
        "/* Of the right size and alignment, also from `new` in C++17. Pass its address as `workspace`. */",
        f"struct alignas({macro}_WORKSPACE_ALIGN) Workspace {{",
        f"  unsigned char bytes[{f'{macro}_WORKSPACE_BYTES' if interface.workspace_bytes else 1}];",
        "};",
        "",
    ]
    if interface.state:
        lines += [
            "/* A new session. Pass its address as `state`. */",
            f"struct alignas({macro}_WORKSPACE_ALIGN) State {{",
            f"  unsigned char bytes[{macro}_STATE_BYTES] = {{}};",
            "};",
            "",
        ]
    lines += wrap_line(f"{run_signature(interface, 'void* workspace')};")
    lines += wrap_line(f"{run_signature(interface, 'const tw_context& context')};")
    lines += ["", f"}}  /* namespace {interface.namespace} */", "#endif", "", "#endif"]
    if hides_system_header(interface.name):
        lines += [
            "",
            f"/* On the include path, this file would otherwise hide the system's <{interface.name}.h>. */",
            "#pragma GCC system_header",
            f"#if __has_include_next(<{interface.name}.h>)",
            f"#include_next <{interface.name}.h>",
            "#endif",
        ]
    return "\n".join(lines) + "\n"
