"""Writes the two halves of a version's entry: in C++ around the compiled function, and in Python around that."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.api.jit.binding import Binding
from tilewright.api.jit.calls import MAY_OVERLAP, OTHER_SIZES
from tilewright.api.jit.returning import Returns
from tilewright.codegen.checks import NO_MEMORY
from tilewright.codegen.functions import dimensions_of_function, needs_context
from tilewright.codegen.spelling import cpp_type, index_text
from tilewright.core.affine import affine
from tilewright.core.dtypes import DType
from tilewright.core.intervals import Ranges
from tilewright.core.scalar import Apply, Expr, Position
from tilewright.core.sizes import is_fixed
from tilewright.lower.hoist_scratch import STACK_LIMIT
from tilewright.tree.nodes import Buffer, Function, Require
from tilewright.tree.traversal import can_fail, written_buffers

_IN_PYTHON = {
    "add": "({0} + {1})",
    "sub": "({0} - {1})",
    "mul": "({0} * {1})",
    "floor_div": "({1} and {0} // {1})",
    "mod": "({1} and {0} % {1})",
}
_CTYPES = {DType.F64: "c_double", DType.I64: "c_int64", DType.U64: "c_uint64"}


@dataclass(frozen=True, slots=True)
class Parameter:
    """A parameter of the entry in C++, with its type for ctypes, and the Python expression that is passed."""

    cpp: str
    ctype: str
    python: str


@dataclass(frozen=True, slots=True)
class Entry:
    binding: Binding
    returns: Returns
    function: Function
    """It has been lowered."""
    outputs: Sequence[Buffer]
    """The outputs as they were before that."""
    limits: Ranges
    """The values of each size that the code is right for."""

    @property
    def written(self) -> list[int]:
        names = written_buffers(self.function.body)
        return [number for name, members in self.binding.arrays.items() if name in names for number in members]

    @property
    def result_types(self) -> list[str]:
        """The type for ctypes of each output's member in the results. An array's is not used."""
        return ["c_int64" if n in self.returns.dtypes else _CTYPES[x.dtype] for n, x in enumerate(self.outputs)]

    def parameters(self) -> Iterator[Parameter]:
        for number, value in enumerate(self.binding.call.values):
            name = f"x{number}"
            if isinstance(value, np.ndarray):
                yield Parameter(f"const tw::NumPyArray* {name}", "py_object", name)
            elif isinstance(value, complex | np.complexfloating):
                yield from (Parameter(f"double {name}_{x}", "c_double", f"{name}.{x}") for x in ("real", "imag"))
            elif isinstance(value, float | np.float32):
                yield Parameter(f"double {name}", "c_double", name)
            else:
                bits = f"{name}.view(np.uint16)" if isinstance(value, np.float16) else name
                yield Parameter(f"int64_t {name}", "c_int64", name if type(value) is int else f"int({bits})")
        yield from (Parameter(f"int64_t d{n}", "c_int64", f"d{n}") for n in range(len(self.binding.arguments.formulas)))
        yield from (Parameter(f"const tw::NumPyArray* r{n}", "py_object", f"r{n}") for n in self.returns.dtypes)
        if len(self.outputs) > len(self.returns.dtypes):
            yield Parameter("char* results", "c_void_p", "byref(results)")
        yield Parameter("int is_checked", "c_int", "is_checked")

    def python(self) -> str:
        values, outcomes = self.binding.call.values, self.returns.outcomes or ["None"]
        limits = {f"x{n}": (DType.I64.lowest, DType.I64.highest) for n, x in enumerate(values) if isinstance(x, int)}
        limits |= {x.cpp: self.limits[name] for name, x in self.binding.sizes.items() if not x.is_extent}
        lines = [f"d{n} = {self._formula(expr)}" for n, expr in enumerate(self.binding.arguments.formulas)]
        lines += [f"if not {low} <= {name} <= {high}: return OTHER" for name, (low, high) in limits.items()]
        for number, dtype in self.returns.dtypes.items():
            shape = self.outputs[number].shape[: -1 if dtype.startswith("complex") else None]
            lines.append(
                f"r{number} = empty(({''.join(self.returns.in_python(affine(x)) + ', ' for x in shape)}), {dtype!r})"
            )
        if len(self.outputs) > len(self.returns.dtypes):
            lines.append("results = Results()")
        lines.append(f"if status := entry({', '.join(x.python for x in self.parameters())}): return failed(status)")
        lines += [f"if {self.returns.selector} == {n}: return {text}" for n, text in enumerate(outcomes) if n]
        names = "".join(f"x{number}, " for number in range(len(values)))
        return "\n    ".join([f"def run({names}is_checked=False):", *lines, f"return {outcomes[0]}"])

    def _formula(self, expr: Expr) -> str:
        if isinstance(expr, Apply):
            return _IN_PYTHON[expr.function].format(*map(self._formula, expr.args))
        return f"({self.returns.in_python(expr.index) if isinstance(expr, Position) else expr})"

    def cpp(self, title: str, status: Callable[[Require], int]) -> str:
        lines, passed, no_memory = list(self._tests(status)), [], status(NO_MEMORY)
        first_output, written = len(self.binding.arguments.buffers), written_buffers(self.function.body)
        for position, buffer in enumerate(self.function.parameters):
            own, kind, output = f"p{position}", cpp_type(buffer.dtype), position - first_output
            pointer = f"{own}.data"
            if buffer.name in self.binding.scalars and output < 0:
                lines.append(f"const {kind} {own} = {self.binding.scalars[buffer.name]};")
                pointer = f"&{own}"
            elif output < 0:
                leaf = self.binding.arrays[buffer.name][0]
                parts = 2 if self.binding.call.values[leaf].dtype.kind == "c" else 1
                if buffer.name in self.binding.shared:
                    pointer = f"reinterpret_cast<{kind}*>(x{leaf}->data)"
                else:
                    lines.append(
                        f"const tw::Dense<{kind}, {parts}, {str(buffer.name in written).lower()}> {own}(x{leaf});"
                    )
                    lines.append(f"if (!{pointer} && x{leaf}->count()) return {no_memory};")
            elif output < len(self.outputs):
                place = f"r{output}->data" if output in self.returns.dtypes else f"results + {8 * output}"
                pointer = f"reinterpret_cast<{kind}*>({place})"
            elif is_fixed(buffer.shape) and buffer.bytes <= STACK_LIMIT:
                lines.append(f"alignas(64) {kind} {own}[{max(buffer.bytes // buffer.dtype.size, 1)}];")
                pointer = own
            else:
                extents = ", ".join(index_text(affine(x), self.limits, self._size, {}) for x in buffer.shape)
                lines += [f"tw::Heap<{kind}> {own}({extents});", f"if (!{pointer}) return {no_memory};"]
            passed.append(f"tw::tensor({pointer})" if is_fixed(buffer.shape) else pointer)
        passed += map(self._size, dimensions_of_function(self.function))
        if needs_context(self.function):
            lines += ["const tw_context context{};", "const tw::KeepAwake keep_awake;"]
            passed.append("context")
        call = f"{title}({', '.join(passed)});"
        lines += [f"return {call}"] if can_fail(self.function.body) else [call, "return 0;"]
        head = f'extern "C" int tw_call({", ".join(x.cpp for x in self.parameters())}) {{'
        return "\n  ".join([head, *lines]) + "\n}"

    def _size(self, name: str) -> str:
        return f"int({self.binding.sizes[name].cpp})"

    def _tests(self, status: Callable[[Require], int]) -> Iterator[str]:
        values, written = self.binding.call.values, self.written
        arrays = {n: x.itemsize for n, x in enumerate(values) if isinstance(x, np.ndarray)}
        for number in written:
            message = f"{self.binding.call.leaves[number].name} is read-only"
            refusal = Require(NO_MEMORY.condition, message, self.function.origin)
            yield f"if (!is_checked && !x{number}->is_writable()) return {status(refusal)};"
        groups = [set(members) for members in self.binding.arrays.values()]
        pairs = (
            (a, b)
            for a, b in itertools.combinations(arrays, 2)
            if (a in written or b in written) and not any({a, b} <= x for x in groups)
        )
        overlaps = [f"x{number}->may_overlap_itself({arrays[number]})" for number in written]
        overlaps += [f"tw::may_overlap(x{a}->extent({arrays[a]}), x{b}->extent({arrays[b]}))" for a, b in pairs]
        yield from (f"if (!is_checked && {overlap}) return {MAY_OVERLAP};" for overlap in overlaps)
        for name, source in self.binding.sizes.items():
            if source.is_extent:
                yield f"if ({source.cpp} > {self.limits[name][1]}) return {OTHER_SIZES};"
