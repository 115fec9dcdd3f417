"""The spellings in which the languages that the printer writes differ. This class has those of C++."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.codegen.spelling import cpp_type, literal
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Apply, Const


class Dialect:
    library = "tw::"
    """What the names of the compute library start with."""
    index = "int"
    """The type of loop variables."""
    unused = "[[maybe_unused]] "
    zeroed = "{}"
    for_vectors = "TW_FOR_VECTORS "
    in_fours = "TW_IN_FOURS "
    """What stands before a loop that is to be unrolled four times."""
    stencil_in_fours = ""
    """The same for a short stencil in vectors, which Clang unrolls by itself and GCC does not."""

    def type(self, dtype: DType) -> str:
        return cpp_type(dtype)

    def vector_type(self, dtype: DType, width: str) -> str:
        return f"Vec<{self.type(dtype)}, {width}>"

    def variable_type(self, dtype: DType, is_vector: bool) -> str:
        """The type of a variable that names a part of an expression."""
        return "const auto"

    def literal(self, constant: Const) -> str:
        return literal(constant)

    def zeros(self, dtype: DType, width: str) -> str:
        return f"{self.vector_type(dtype, width)}{{}}"

    def cast(self, dtype: DType, value: str) -> str:
        return f"{self.type(dtype)}({value})"

    def convert(self, name: str, dtype: DType, width: str, value: str) -> str:
        """The library's `truncate` or `convert` to `dtype`. A scalar has an empty `width`."""
        return f"tw::{name}<{self.type(dtype)}>({value})"

    def vector(self, name: str, dtype: DType, width: str, arguments: str) -> str:
        """The library's `load` or `splat`, which makes a vector."""
        return f"tw::{name}<{width}>({arguments})"

    def store(self, dtype: DType, width: str, arguments: str) -> str:
        return f"tw::store({arguments})"

    def gather(self, dtype: DType, width: str, lane: str, value: str, count: str) -> str:
        """The vector that has `value` in each `lane`."""
        return f"tw::gather<{width}>([&](int {lane}) -> {self.type(dtype)} {{ return {value}; }}{count})"

    def has_vector_form(self, call: Apply) -> bool:
        return call.args[0].dtype.numpy.kind in FUNCTIONS[call.function].vector

    def symbol(self, call: Apply) -> str:
        """The operator that computes the call, or nothing if a function does."""
        dtype, last = call.args[0].dtype, call.args[-1]
        if call.function == "shift_right" and isinstance(last, Const) and 0 <= last.value < dtype.bits:
            return ">>"
        return "" if call.function == "div" and dtype.is_integer else FUNCTIONS[call.function].symbol

    def function(self, call: Apply, arguments: Sequence[str], is_vector: bool) -> str:
        # A literal is an int, and GCC for microcontrollers makes int32_t a long, so no one type could be deduced.
        is_ambiguous = call.args[0].dtype is DType.I32 and len(arguments) > 1 and not is_vector
        name = f"{call.function}<int32_t>" if is_ambiguous and call.function not in _MIXING else call.function
        return f"tw::{name}({', '.join(arguments)})"

    def mixes_scalars(self, function: str) -> bool:
        """Whether the function takes scalars beside vectors."""
        return function in ("min", "max", "clamp", "requantize")

    def parallel_loop(self, name: str, count: int) -> tuple[str, str]:
        """The lines before and after the body of a loop whose iterations each get a thread."""
        return f"tw::parallel_for<{count}>(context, [&](int {name}) {{", "});"


_MIXING = ("min", "max", "clamp", "mul_high", "requantize", "is_subscript", "within", "from_either_end")
"""The functions whose scalar operands may differ in their C++ types."""


class _WideIndices(Dialect):
    """With run-time bounds, a compiler cannot tell that 32-bit subscripts do not wrap, and recomputes each address."""

    index = "int64_t"


CPP, WIDE_CPP = Dialect(), _WideIndices()
