"""Prints a lowered program as `NAME.cpp`: the weights' layout, a function for each layer, and the entry points."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tilewright.codegen.alignment import aligned_parameters, overlaid_parameters
from tilewright.codegen.control import INDENT
from tilewright.codegen.copies import board_routines
from tilewright.codegen.denormals import denormal_modes
from tilewright.codegen.expressions import Context
from tilewright.codegen.functions import (
    EXACT,
    FUSED,
    array_extents,
    cpp_names,
    dimensions_of_function,
    needs_context,
    print_function,
)
from tilewright.codegen.interface import UNNAMED_CHECK, Interface, entry_points, run_signature
from tilewright.codegen.sizes import OWN_NAMES, size_text
from tilewright.codegen.spelling import comment, cpp_type, wrap_line
from tilewright.codegen.statements import StatementPrinter
from tilewright.codegen.weights import weight_groups, weight_offsets
from tilewright.core.affine import Symbol
from tilewright.core.sizes import is_fixed
from tilewright.tree.nodes import (
    Call,
    Extern,
    Function,
    Node,
    Program,
    Require,
    Scope,
    SetSize,
)
from tilewright.tree.traversal import (
    can_fail,
    children,
    declarations,
    local_buffers,
    read_buffers,
    walk,
    written_buffers,
)

FIRST_CHECK_STATUS = 2
STEPS_IN_A_PART = 500
"""A longer list of layers is cut into parts, since a C++ compiler's time for one function grows quadratically."""


@dataclass(frozen=True, slots=True)
class Source:
    text: str
    headers: frozenset[str]
    functions: dict[str, str]
    """The C++ of each function of the tree."""
    checks: tuple[str, ...]
    """What each status from `FIRST_CHECK_STATUS` on means."""


def _weight_paths(program: Program) -> dict[str, tuple[str, ...]]:
    """The members of `weights` that lead to each constant."""
    paths: dict[str, tuple[str, ...]] = {}
    group_name, _ = cpp_names(())
    for group, members in weight_groups(program).items():
        member_name, _ = cpp_names(())
        for member, constant in members.items():
            paths[constant] = (group_name(group), member_name(member)) if member else (group_name(group),)
    return paths


def _unpadded_parameters(program: Program, interface: Interface) -> dict[str, set[str]]:
    """By function, the parameters that may be a tensor of the caller's, which ends at its actual size."""
    ports = {port.buffer for port in interface.ports if not is_fixed(port.shape)}
    parameters = {function.name: function.parameters for function in program.functions}
    found: dict[str, set[str]] = {name: set() for name in parameters}
    for call in (node for node in walk(program.entry.body) if isinstance(node, Call)):
        pairs = zip(parameters[call.function], call.arguments, strict=True)
        found[call.function].update(parameter.name for parameter, argument in pairs if argument in ports)
    return found


class _SourcePrinter:
    def __init__(self, program: Program, interface: Interface, probes: bool, checks: Iterable[str]) -> None:
        self.program, self.interface, self.probes = program, interface, probes
        self.headers = {"arithmetic.h", "probe.h"} if probes else {"arithmetic.h"}
        self.headers |= {"processor.h"} if interface.dispatch else set()
        self.checks = {message: status for status, message in enumerate(checks, FIRST_CHECK_STATUS)}
        self.functions = {function.name: function for function in program.functions}
        self.dimensions = {name: dimensions_of_function(function) for name, function in self.functions.items()}
        self.traits = {name: (needs_context(f), can_fail(f.body)) for name, f in self.functions.items()}
        nodes = (node for function in (*program.functions, program.entry) for node in walk(function.body))
        self.routines = list(dict.fromkeys(node.routine for node in nodes if isinstance(node, Extern)))
        self.reserved = [routine.symbol.split("<")[0] for routine in self.routines]
        taken = [
            *interface.reserved,
            *(port.symbol for port in interface.ports),
            *(OWN_NAMES if interface.sizes else ()),
        ]
        self.global_name, self.global_namer = cpp_names([*self.reserved, *taken])
        self.weight_paths = _weight_paths(program)
        self.entry_buffers = declarations(program.entry)
        self.undeclared = {buffer.name for buffer in local_buffers(program.entry.body)}
        self.aligned, self.overlaid = aligned_parameters(program), overlaid_parameters(program)
        self.calls, self.denormals = 0, _denormal_switches(program, probes)
        self.unpadded = _unpadded_parameters(program, interface)

    def status(self, check: Require) -> int:
        message = f"{check.origin[0]}: {check.message}" if check.origin else check.message
        return self.checks.setdefault(message, FIRST_CHECK_STATUS + len(self.checks))

    def function(self, function: Function) -> str:
        name, unpadded, aligned = (
            self.function_name(function.name),
            self.unpadded[function.name],
            self.aligned[function.name],
        )
        overlaid = self.overlaid[function.name]
        return print_function(function, name, self.headers, self.status, self.reserved, unpadded, aligned, overlaid)

    def function_name(self, name: str) -> str:
        return self.global_name(f" {name}")  # a key that no buffer has

    def declare(self, names: Iterable[str]) -> list[str]:
        """Names each tensor of the workspace just before its first use."""
        buffers = [self.entry_buffers[name] for name in dict.fromkeys(names) if name in self.undeclared]
        self.undeclared -= {buffer.name for buffer in buffers}
        offset = self.interface.sizes.offset
        places = (f"{'scratchpad' if x.level else 'workspace'}, {offset(x.name, x.offset)}" for x in buffers)
        return [
            f"const auto {self.global_name(buffer.name)} = tw::tensor<{cpp_type(buffer.dtype)}>({place});"
            for buffer, place in zip(buffers, places, strict=True)
        ]

    def call(self, call: Call, context: Context) -> list[str]:
        takes_context, returns_status = self.traits[call.function]
        arguments = []
        for argument, parameter in zip(call.arguments, self.functions[call.function].parameters, strict=True):
            text = context.name(argument)
            if argument in self.program.constants and array_extents(context.buffers[argument]) != array_extents(
                parameter
            ):
                text = f"tw::tensor(&{text})"
            arguments.append(text if is_fixed(parameter.shape) else f"{text}.data")
        arguments += map(context.name, self.dimensions[call.function])
        text = f"{self.function_name(call.function)}({', '.join(arguments + ['context'] * takes_context)})"
        self.calls += 1
        return [
            *self.declare(call.arguments),
            *([f"denormals.{switch}();"] if (switch := self.denormals[self.calls - 1]) else []),
            f"if (const int status = {text}) return status;" if returns_status else f"{text};",
            *(["denormals.keep();"] if self.probes and switch == "flush" else []),
            *([f"tw::probe({self.calls - 1});"] if self.probes else []),
        ]

    def steps(self, body: Node, context: Context) -> Iterator[str]:
        printer = StatementPrinter(self.global_namer, self.status, self.call)
        if not isinstance(body, Scope) or len(body.children) <= STEPS_IN_A_PART:
            yield from printer.lines(body, context, INDENT, True)
            return
        undeclared = set(self.undeclared)
        for start in range(0, len(body.children), STEPS_IN_A_PART):
            self.undeclared = set(undeclared)
            part = replace(body, children=body.children[start : start + STEPS_IN_A_PART], buffers=())
            yield f"{INDENT}if (const int status = [&]() TW_LAYER {{"
            yield from printer.lines(part, context, 2 * INDENT, True)
            yield from (f"{2 * INDENT}return int{{TW_OK}};", f"{INDENT}}}()) return status;")

    def entry(self) -> list[str]:
        entry, ports = self.program.entry, {port.buffer: port for port in self.interface.ports}
        fields = self.interface.sizes.fields

        def name(buffer: str) -> str:
            if isinstance(buffer, Symbol):
                return size_text(buffer, lambda x: f"sizes.{fields[x]}" if x in fields else self.global_name(x))
            if buffer in self.program.constants:
                return ".".join(["weights", *self.weight_paths[buffer]])
            return f"tw::tensor({ports[buffer].symbol})" if buffer in ports else self.global_name(buffer)

        # What a branch, a loop or a statement uses is declared ahead, where all of them can see it.
        early = [argument for call, is_enclosed in _calls(entry.body) if is_enclosed for argument in call.arguments]
        early += sorted(read_buffers(entry.body) | written_buffers(entry.body))
        lines = [INDENT + line for line in self.declare(early)]
        for buffer in self.interface.state.tensors:
            place = f"tw::tensor<{cpp_type(buffer.dtype)}>(state, {buffer.offset})"
            lines.append(f"{INDENT}const auto {self.global_name(buffer.name)} = {place};")
        measured = dict.fromkeys(node.size for node in walk(entry.body) if isinstance(node, SetSize))
        lines += [f"{INDENT}[[maybe_unused]] int {name(x)} = 0;  // depends on data" for x in measured]
        context = Context(name, self.headers, self.entry_buffers, {}, handles=True)
        if any(self.denormals):
            self.headers.add("denormals.h")
            lines.append(f"{INDENT}tw::Denormals denormals;  // restores the caller's mode on return")
        if self.probes:
            lines.append(f"{INDENT}tw::probe(-1);")
        lines += self.steps(entry.body, context)
        in_main = any(not buffer.level for buffer in local_buffers(entry.body))
        all_empty = in_main and self.interface.workspace_bytes == self.interface.scratchpad_bytes
        return [
            *wrap_line(f"{run_signature(self.interface, 'const tw_context& context')} {{"),
            *self.interface.argument_checks(),
            *[f"{INDENT}void* const workspace = context.workspace;"] * all_empty,
            *self.interface.memories(),
            *lines,
            *self.interface.state.closing(self.interface.sizes),
            f"{INDENT}return TW_OK;",
            "}",
        ]

    def weights(self) -> list[str]:
        if not self.program.constants:
            return []
        offsets, size = weight_offsets(self.program)
        lines = [
            f"// The contents of {self.interface.name}_weights.bin, each array in the order that its layer reads it."
        ]
        lines.append("struct Weights {")

        def member(name: str) -> str:
            buffer, alignment = self.entry_buffers[name], offsets[name][1]
            extents = "".join(f"[{extent}]" for extent in array_extents(buffer))
            aligned = f"alignas({alignment}) " if alignment > buffer.dtype.size else ""
            return f"{aligned}{cpp_type(buffer.dtype)} {self.weight_paths[name][-1]}{extents};"

        for group, names in itertools.groupby(offsets, lambda name: self.weight_paths[name][:-1]):
            members = [INDENT + member(name) for name in names]
            if group:
                members = [f"{INDENT}struct {{", *(INDENT + line for line in members), f"{INDENT}}} {group[0]};"]
            lines += members
        symbol = f"{self.interface.name}_weights"
        lines += ["};", f"static_assert(sizeof(Weights) == {size});"]
        if not self.interface.external_weights:
            lines += [f'extern "C" const Weights {symbol};', f"static constexpr const Weights& weights = {symbol};"]
        parameter = "const tw_context&" if self.interface.external_weights else ""
        return [*lines, f"bool {UNNAMED_CHECK}({parameter});  // in {symbol}.cpp", ""]


def _calls(node: Node, enclosed: bool = False) -> Iterator[tuple[Call, bool]]:
    """The calls in order, each with whether it is inside a loop or a branch."""
    if isinstance(node, Call):
        yield node, enclosed
    for child in children(node):
        yield from _calls(child, enclosed or not isinstance(node, Scope) or node.guard is not None)


def _denormal_switches(program: Program, probes: bool) -> list[str]:
    """For each call in order, the mode for subnormals to switch to, or nothing where the thread is already in it."""
    modes, switches = denormal_modes(program), []
    if "flush" not in modes:
        return [""] * len(modes)
    current = "keep"
    for mode, (_, is_enclosed) in zip(modes, _calls(program.entry.body), strict=True):
        switches.append(mode if mode != current or is_enclosed or probes else "")
        current = "unknown" if is_enclosed else mode or current
    return switches


def print_source(program: Program, interface: Interface, probes: bool = False, checks: Iterable[str] = ()) -> Source:
    """With `probes`, each layer is followed by a mark through which it can be timed or inspected.

    `checks` are those to which another target's source has given their statuses.
    """
    printer = _SourcePrinter(program, interface, probes, checks)
    functions = {function.name: printer.function(function) for function in program.functions}
    entry = printer.entry()
    lines = [
        *comment(interface.banner),
        f'#include "{interface.name}.h"',
        "",
        EXACT if interface.exact else FUSED,
        "",
        *board_routines(interface.copies if "copies.h" in printer.headers else None),
        *(f'#include "tilewright/{header}"' for header in sorted(printer.headers)),
        "",
        *(f"{text.strip()}\n" for text in dict.fromkeys(r.source for r in printer.routines if r.source)),
        f"namespace {interface.namespace} {{",
        "",
        *printer.weights(),
        "namespace {",
        "",
        "using tw::In, tw::InOut, tw::Out, tw::Scratch, tw::Vec;",
        "",
        *(f"{text}\n" for text in functions.values()),
        *interface.sizes.plans(interface.dispatch.mark),
        "}  // namespace",
        "",
        *interface.dispatch.around(entry),
        "",
        *([f"}}  // namespace {interface.namespace}"] if interface.dispatch.is_several else entry_points(interface)),
    ]
    # The engine for tests comes with the project, though the model does not include it.
    headers = frozenset([*printer.headers, *["checked_copies.h"] * ("copies.h" in printer.headers)])
    return Source("\n".join(lines) + "\n", headers, functions, tuple(printer.checks))


def print_chooser(interface: Interface) -> str:
    """`NAME.cpp` of a library for several targets, which has only the entry points."""
    headers = ["processor.h", "threads.h"] if interface.threaded else ["processor.h"]
    lines = [
        *comment(interface.banner),
        "// Compile this file for any processor, and each target's file with the flags of that target.",
        f'#include "{interface.name}.h"',
        "",
        *(f'#include "tilewright/{header}"' for header in headers),
        "",
        f"namespace {interface.namespace} {{",
        "",
        *entry_points(interface),
    ]
    return "\n".join(lines) + "\n"
