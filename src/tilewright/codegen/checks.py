"""Prints the checks of a loop nest. One that fails ends the run at once, so nothing goes on with a wrong value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.codegen.expressions import ATOM, Context, expression
from tilewright.codegen.spelling import comment
from tilewright.codegen.variables import Fresh, name_values
from tilewright.core import scalar
from tilewright.core.affine import Affine, affine
from tilewright.core.checks import checks_of
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Checked, Const, Expr, Select
from tilewright.core.sizes import is_fixed
from tilewright.tree.blocks import has_data_subscripts
from tilewright.tree.nodes import Assign, Buffer, Loop, Node, Require, Scope
from tilewright.tree.traversal import expressions, walk

NO_MEMORY = Require(Const(False, DType.BOOL), "there is not enough memory for a local array")
SHARED_STATUS = "tw_checks"
"""The variable in which threads note a check that fails."""


@dataclass(frozen=True, slots=True)
class Failure:
    """What a failed check does at some place in a function."""

    in_thread: bool = False
    flag: str = ""
    """In a loop that goes on to its end: the variable that records the failure."""

    def unless(self, valid: Expr, status: int, context: Context) -> str:
        code = expression(valid, context)
        passed = f"tw::all({code.text}{context.count()})" if code.is_vector else code.within(ATOM)
        return f"{self.flag} |= !{passed};" if self.flag else self.when(f"!{passed}", status)

    def when(self, condition: str, status: int) -> str:
        result = f"{SHARED_STATUS}.fail({status})" if self.in_thread else status
        return f"if (TW_RARELY({condition})) return {result};"


def requirement(check: Checked) -> Require:
    return Require(check.valid, check.message, (check.origin,))


def check_lines(
    checks: Sequence[Checked],
    value: Expr,
    context: Context,
    fresh: Fresh,
    status: Callable[[Require], int],
    failure: Failure,
) -> tuple[list[str], Context]:
    """The checks and the variables that come before a statement, and the context in which to print its value."""
    lines: list[str] = []
    checks = [replace(check, valid=_likely_first(check.valid)) for check in checks]

    def make(check: Checked) -> None:
        context.headers.add("checks.h")
        lines.extend(comment(f"{check.origin}: {check.message}"))
        lines.append(failure.unless(check.valid, status(requirement(check)), context))

    # No variable may load an element before its subscript is checked.
    guarding = max((n + 1 for n, check in enumerate(checks) if _applies(check, ("is_subscript",))), default=0)
    for check in checks[:guarding]:
        named, context = name_values(check.valid, context, fresh)
        lines += named
        make(check)
    # The other conditions share their variables with each other and with the value.
    rest = checks[guarding:]
    everything = functools.reduce(lambda inner, x: replace(x, value=inner, dtype=inner.dtype), rest, value)
    named, context = name_values(everything, context, fresh)
    lines += named
    for check in rest:
        make(check)
    return lines, context


def _likely_first(valid: Expr) -> Expr:
    """`c ? valid : true` as `valid || !c`, whose first test a processor predicts, where `valid` reads no array."""
    match valid:
        case Select(condition, inner, Const(True)) if not any(load.indices for load in scalar.loads(inner)):
            return _likely_first(inner) | ~condition
        case Select(condition, Const(True), inner) if not any(load.indices for load in scalar.loads(inner)):
            return _likely_first(inner) | condition
    return valid


def deferred_check(body: Node) -> Checked | None:
    """The only check of an innermost loop, if it can wait for the loop's end. An exit would prevent vector code."""
    nodes = list(walk(body))
    if not all(isinstance(node, Scope | Assign) for node in nodes):
        return None
    checks = [check for node in nodes if isinstance(node, Assign) for check in checks_of(node.value)]
    if len({(check.origin, check.message) for check in checks}) != 1 or has_data_subscripts(body):
        return None
    return None if _applies(checks[0], ("add_fits", "sub_fits", "mul_fits")) else checks[0]


def heap_lines(
    buffer: Buffer, context: Context, fresh: Fresh, status: Callable[[Require], int], failure: Failure
) -> list[str]:
    """Declares an array whose shape depends on data."""
    context.headers.update(("heap.h", "checks.h"))
    memory, extents = fresh("memory"), [context.index(affine(x)) for x in buffer.shape]
    array = f"tw::rows({', '.join([f'{memory}.data', *extents[1:]])})" if extents[1:] else f"{memory}.data"
    return [
        f"tw::Heap<{context.dialect.type(buffer.dtype)}> {memory}({', '.join(extents)});",
        failure.when(f"!{memory}.data", status(NO_MEMORY)),
        f"const auto {context.name(buffer.name)} = {array};",
    ]


def gains_from_fours(loop: Loop, body: Node, context: Context) -> bool:
    """Whether an innermost loop is short, and of a kind that compilers do not unroll by themselves."""
    return _is_short_with_exit(body) or _crosses_rows(loop, body, context)


def _crosses_rows(loop: Loop, body: Node, context: Context) -> bool:
    """Whether the loop is one store that steps by a run-time stride, which compilers leave as it is."""
    if not isinstance(body, Assign) or body.combiner or scalar.instruction_count(body.value) > 2:
        return False
    elements = (
        x for x in (body.target, *scalar.loads(body.value)) if not is_fixed(context.buffers[x.buffer].shape[1:])
    )
    return any(isinstance(index, Affine) and loop.name in index.variables for x in elements for index in x.indices[:-1])


def _is_short_with_exit(body: Node) -> bool:
    """Whether an innermost loop does little but follow one subscript from data, as in a histogram or a sparse row."""
    nodes = list(walk(body))
    if len(nodes) > 4 or not all(isinstance(node, Scope | Assign) for node in nodes):
        return False
    checks = {check for node in nodes for expr in expressions(node) for check in checks_of(expr)}
    return len(checks) == 1 and _applies(checks.pop(), ("is_subscript",))


def _applies(check: Checked, functions: Sequence[str]) -> bool:
    return any(isinstance(part, Apply) and part.function in functions for part in scalar.walk(check.valid))
