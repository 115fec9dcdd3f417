"""Prints `NAME.cu`: the kernels of each layer, and the entry that enqueues them.

Where the model decides something from its data, a kernel of one thread writes that to a control word, and the kernels
that depend on it read the word. The entry waits for the device only to learn whether a long loop goes on.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.codegen.control import INDENT
from tilewright.codegen.cuda.interface import TENSOR_ALIGN, control_bytes, other_functions, run_signature
from tilewright.codegen.cuda.kernels import OWN_NAMES, Surroundings, host_sizes, print_layer
from tilewright.codegen.expressions import ATOM, Context, expression
from tilewright.codegen.functions import cpp_names
from tilewright.codegen.interface import Interface, Port
from tilewright.codegen.sizes import size_text
from tilewright.codegen.source import FIRST_CHECK_STATUS, Source
from tilewright.codegen.spelling import comment, cpp_type, wrap_line
from tilewright.codegen.weights import WeightsFile, weight_offsets
from tilewright.core.affine import Symbol, var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, Load, cast, holds, select
from tilewright.core.sizes import Dimension, is_fixed
from tilewright.tree.flatten_layouts import flatten_layouts
from tilewright.tree.launches.forms import LAUNCH, host_inputs, is_known_on_host, launches_in
from tilewright.tree.nodes import BLOCKS, Call, Extern, Function, Loop, Node, Program, Require, Scope, SetSize, Tile
from tilewright.tree.traversal import can_fail, children, declarations, read_buffers, walk

FIRST_FREE_WORD = 2
MOST_STEPS_AHEAD = 256
"""A loop that may end early is enqueued whole if it has no more iterations than this."""

_EXACT = """\
#if defined(__CUDACC__) && !defined(TW_NO_FUSED_MULTIPLY_ADD)
#error "Each float operation must be rounded on its own. Give nvcc --fmad=false -DTW_NO_FUSED_MULTIPLY_ADD."
#endif
"""


def control_words(program: Program) -> int:
    """How many the program needs. It needs none if the device has nothing to tell the host or its later kernels."""
    symbols, nodes = host_inputs(program), list(walk(program.entry.body))
    guards = sum(isinstance(x, Scope) and x.guard is not None and not is_known_on_host(x.guard, symbols) for x in nodes)
    words = guards + len({x.size for x in nodes if isinstance(x, SetSize)})
    checks = any(isinstance(x, Require) and not is_known_on_host(x.condition, symbols) for x in nodes)
    fails = any(can_fail(launch) for function in program.functions for launch in launches_in(function.body))
    return FIRST_FREE_WORD + words if words or checks or fails else 0


def waits_for_device(program: Program) -> bool:
    return any(map(_is_awaited, walk(program.entry.body)))


def _is_awaited(node: Node) -> bool:
    """Whether it is a long loop that is over once its data say so."""
    match node:
        case Tile((loop,), Scope(guard=Load(indices=()))):
            return (loop.extent or 0) > MOST_STEPS_AHEAD
    return False


class _EntryPrinter:
    def __init__(self, program: Program, interface: Interface) -> None:
        self.program, self.interface, self.checks = program, interface, dict[str, int]()
        self.global_name, self.namer = cpp_names([*OWN_NAMES, *(port.symbol for port in interface.ports)])
        self.around = Surroundings({"arithmetic.h"}, self.status, self.global_name, {})
        self.functions = {function.name: function for function in program.functions}
        self.buffers, self.symbols = declarations(program.entry), host_inputs(program)
        self.ports = {port.buffer: port.symbol for port in interface.ports}
        self.places = {x.name: f"workspace, {x.offset}" for x in self.buffers.values() if x.offset is not None}
        self.places |= {name: f"weights, {offset}" for name, (offset, _) in weight_offsets(program)[0].items()}
        self.context = Context(self.name, self.around.headers, self.buffers, {})
        self.has_control = bool(control_words(program))
        self.gated: dict[str, bool | None] = {}
        """For each function that is called, whether a branch may skip it."""

    def status(self, check: Require) -> int:
        message = f"{check.origin[0]}: {check.message}" if check.origin else check.message
        return self.checks.setdefault(message, FIRST_CHECK_STATUS + len(self.checks))

    def name(self, name: str) -> str:
        if isinstance(name, Symbol):
            return size_text(name, lambda x: f"sizes.{self.interface.sizes.fields[x]}")
        return self.ports.get(name) or self.global_name(name)

    def steps(self) -> Iterator[str]:
        """Each tensor is named just before the first step that uses it."""
        body = self.program.entry.body
        for step in body.children if isinstance(body, Scope) and body.guard is None else (body,):
            used = [name for node in walk(step) if isinstance(node, Call) for name in node.arguments]
            for name in dict.fromkeys([*used, *sorted(read_buffers(step))]):
                if place := self.places.pop(name, None):
                    yield f"{INDENT}const auto {self.name(name)} = gpu::at({place});"
            yield from (part for line in self._lines(step, None) for part in wrap_line(INDENT + line))

    def _lines(self, node: Node, gate: Dimension | None) -> list[str]:
        match node:
            case Call(function, arguments):
                self.gated[function] = self.gated.get(function) or gate is not None if self.has_control else None
                sizes = host_sizes(self.functions[function].body)
                passed = ", ".join(["queue", *map(self.name, (*arguments, *sizes))])
                return [f"{self.global_name(f' {function}')}({passed});"]
            case Extern(_, (source,), (target,), (size,)):
                count = expression(size, self.context).text
                return [f"queue.copy_unless_same({self.name(source.buffer)}, {self.name(target.buffer)}, {count});"]
            case Require(condition) if gate is None and is_known_on_host(condition, self.symbols):
                return [f"if (!{expression(condition, self.context).within(ATOM)}) return {self.status(node)};"]
            case Require() | SetSize():
                return self._on_device("check" if isinstance(node, Require) else "measure", node, gate)
            case Tile((loop,), body):
                name = self.name(loop.name)
                head = f"for (int {name} = 0; {name} < {self.context.index(loop.stop)}; ++{name}) {{"
                lines = self._branch(body, gate, True) if _is_awaited(node) else self._lines(body, gate)
                return [head, *(INDENT + line for line in lines), "}"]
            case Scope(guard=Expr() as guard) if not is_known_on_host(guard, self.symbols):
                return self._branch(node, gate, False)
        lines = [line for child in children(node) for line in self._lines(child, gate)]
        if not isinstance(node, Scope) or node.guard is None:
            return lines
        return [f"if ({expression(node.guard, self.context).text}) {{", *(INDENT + line for line in lines), "}"]

    def _branch(self, scope: Node, outer: Dimension | None, ends_loop: bool) -> list[str]:
        assert isinstance(scope, Scope) and scope.guard is not None
        words, guard = self.around.words, scope.guard
        gate = Dimension(f"taken_{len(words)}", 0, 1, measured=True)
        value = cast(guard, DType.I32) if outer is None else select(holds(var(outer) - 1), cast(guard, DType.I32), 0)
        lines = self._on_device("decide", SetSize(gate, value), None)
        self.gated[next(reversed(self.gated))] = None  # It must close its gate even where the outer one is closed.
        lines += [f"if (!queue.turns_out_true({words[gate]})) break;"] if ends_loop else []
        inside = (line for child in scope.children for line in self._lines(child, gate))
        restored = words[outer] if outer else 0
        return [*lines, f"queue.control.gate = {words[gate]};", *inside, f"queue.control.gate = {restored};"]

    def _on_device(self, verb: str, node: Require | SetSize, gate: Dimension | None) -> list[str]:
        """Makes a kernel of one thread for a statement of the entry."""
        if isinstance(node, SetSize):
            self.around.words.setdefault(node.size, FIRST_FREE_WORD + len(self.around.words))
        name, read = f"{verb} {len(self.functions)}", sorted(read_buffers(node))
        launch = Tile((Loop.over(" block", 1, BLOCKS),), node, instruction=LAUNCH)
        self.functions[name] = flatten_layouts(Function(name, tuple(self.buffers[x] for x in read), launch))
        return self._lines(Call(name, tuple(read)), gate)

    def opening(self) -> list[str]:
        """Names the arguments, and checks them."""
        interface, macro, lines = self.interface, self.interface.macro, []
        lists = {"inputs": bool(interface.inputs or interface.sizes), "outputs": bool(interface.outputs)}
        if missing := [f"!{name}" for name, is_needed in lists.items() if is_needed]:
            lines.append(f"if ({' || '.join(missing)}) return TW_BAD_ARGUMENT;")
        if interface.sizes:
            given = f"static_cast<const {interface.name}_sizes*>(inputs[{len(interface.inputs)}])"
            lines.append(f"if (const int status = {interface.name}_check_sizes({given})) return status;")
            lines.append(f"[[maybe_unused]] const auto& sizes = *{given};")
        tensors = [port for port in interface.ports if port.buffer not in self.symbols]
        for kind, ports in (("inputs", interface.inputs), ("outputs", interface.outputs)):
            for number, port in enumerate(ports):
                if port in tensors:
                    lines.append(f"const auto {port.symbol} = {kind}[{number}];")
                    continue
                lines.append(f"if (!{kind}[{number}]) return TW_BAD_ARGUMENT;")
                lines.append(
                    f"const auto {port.symbol} = *static_cast<const {cpp_type(port.dtype)}*>({kind}[{number}]);"
                )
        memories = [(x.symbol, self._bytes(x), f"{TENSOR_ALIGN}") for x in tensors]
        memories += [(x, f"{macro}_{x.upper()}_BYTES", f"{macro}_WORKSPACE_ALIGN") for x in ("workspace", "weights")]
        lines += [f"if (gpu::is_unusable({', '.join(x)})) return TW_BAD_ARGUMENT;" for x in memories]
        if interface.outputs and len(tensors) > 1:
            twins = {x.updates: x.symbol for x in interface.outputs if x.updates}
            sizes = (
                f"{x.symbol} == {twins[x.buffer]} ? 0 : {self._bytes(x)}" if x.buffer in twins else self._bytes(x)
                for x in tensors
            )
            extents = ", ".join(f"{{{port.symbol}, {size}}}" for port, size in zip(tensors, sizes, strict=True))
            lines.append(f"const tw::Extent extents[] = {{{extents}}};")
            lines.append(
                f"if (tw::outputs_overlap(extents, {len(tensors) - len(interface.outputs)})) return TW_BAD_ARGUMENT;"
            )
        lines.append("gpu::Queue queue{stream};")
        if size := control_bytes(control_words(self.program)):
            lines.append(
                f"queue.control.words = static_cast<int*>(gpu::at(workspace, {interface.workspace_bytes - size}));"
            )
            lines.append(f"queue.clear(queue.control.words, {size});")
        return [part for line in lines for part in wrap_line(INDENT + line)]

    def _bytes(self, port: Port) -> str:
        is_known = is_fixed(port.shape)
        return f"size_t{{{port.bytes}}}" if is_known else self.interface.sizes.product(port.dtype.size, port.shape)


def print_cuda(program: Program, interface: Interface, weights: WeightsFile | None) -> Source:
    printer = _EntryPrinter(program, interface)
    entry = [*printer.opening(), *printer.steps(), f"{INDENT}return queue.status;"]
    functions = {name: print_layer(printer.functions[name], printer.around, x) for name, x in printer.gated.items()}
    headers, namespace = printer.around.headers - {"half.h"}, f"{interface.name}_cuda"
    order = ["gpu_library.h", *sorted(x for x in headers if not x.startswith("gpu")), "gpu.h"]
    order += sorted(x for x in headers if x.startswith("gpu"))
    size = control_bytes(control_words(program))
    words = f"tw::gpu::at(workspace, {interface.workspace_bytes - size})" if size else ""
    lines = [
        *comment(interface.banner),
        f'#include "{interface.name}.h"',
        "",
        *([_EXACT] if interface.exact else []),
        *(f'#include "tilewright/{header}"' for header in order),
        "",
        f"namespace {namespace} {{",
        "namespace {",
        "",
        "namespace gpu = tw::gpu;",
        "using gpu::In, gpu::InOut, gpu::Out;",
        "",
        *(f"{text}\n" for text in functions.values()),
        *wrap_line(f"{run_signature('run', '[[maybe_unused]] ')} {{"),
        *entry,
        "}",
        "",
        "}  // namespace",
        f"}}  // namespace {namespace}",
        "",
        *wrap_line(f"{run_signature(f'{interface.name}_run')} {{"),
        f"{INDENT}return {namespace}::run(inputs, outputs, workspace, weights, stream);",
        "}",
        "",
        *other_functions(interface, weights, words),
        *interface.sizes.functions(interface.name, namespace, [port.shape for port in interface.outputs], ""),
    ]
    return Source("\n".join(lines) + "\n", frozenset(order), functions, tuple(printer.checks))
