"""Prints an assignment, to one element or to a vector of them."""

from __future__ import annotations

from dataclasses import replace

from tilewright.codegen.dialect import CPP
from tilewright.codegen.expressions import Code, Context, as_vector, element, expression, first_lane
from tilewright.codegen.spelling import literal
from tilewright.codegen.vectors import stride
from tilewright.core import scalar
from tilewright.core.affine import affine
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Apply, Cast, Const, Expr, Load
from tilewright.tree.formula import identity
from tilewright.tree.nodes import Assign


def _update(target: str, node: Assign, value: Code, current: Expr, context: Context) -> str:
    """`target = value`, combined with what the target holds if the statement is a step of a reduction."""
    if not node.combiner:
        return f"{target} = {value.text};"
    if node.combiner in ("add", "mul") and node.target.dtype is node.target.dtype.arithmetic:
        return f"{target} {FUNCTIONS[node.combiner].symbol}= {value.text};"
    known = replace(context, named={**context.named, node.value: value})
    return f"{target} = {expression(scalar.apply(node.combiner, current, node.value), known).text};"


def scalar_assign(node: Assign, context: Context) -> str:
    return _update(element(node.target, context), node, expression(node.value, context), node.target, context)


def vector_assign(node: Assign, context: Context) -> str:
    assert context.lanes
    target, lanes = node.target, context.lanes
    first, step = first_lane(target, context), stride(target, context.buffers[target.buffer], lanes.name)
    in_register = target.buffer in context.vector_arrays
    if step == 0:
        value = as_vector(expression(node.value, context), target.dtype, context).text
        if context.is_partial:
            neutral = as_vector(Code(literal(identity(node.combiner, target.dtype))), target.dtype, context).text
            value = f"tw::blend({value}, {neutral}{context.count()})"
        reduced = Code(f"tw::reduce_{node.combiner}({value})")
        stand_in = replace(node, value=Load("", (), target.dtype))
        return _update(first, stand_in, reduced, target, replace(context, lanes=None))
    blended = in_register and context.vector_arrays[target.buffer][1] and context.is_partial
    if in_register and not blended:
        if node.value == Const(0, target.dtype) and not node.combiner:
            return f"{first} = {context.dialect.zeros(target.dtype, context.width())};"
        return _update(first, node, as_vector(expression(node.value, context), target.dtype, context), target, context)
    combined = scalar.apply(node.combiner, target, node.value) if node.combiner else node.value
    is_whole = step == 1 and not in_register and not context.is_partial and context.dialect is CPP
    if is_whole and isinstance(combined, Cast) and target.dtype.is_integer and target.dtype.size < 4:
        source, name = combined.value, "narrowed"
        match source:
            case Apply("clamp", (x, Const(target.dtype.lowest), Const(target.dtype.highest))) if (
                source not in context.named
            ):
                source, name = x, "saturated"
        if source.dtype is DType.I32 and (wide := expression(source, context)).is_vector:
            return f"tw::store_{name}({first}, {wide.text});"
    value = as_vector(expression(combined, context), target.dtype, context).text
    if blended:
        return f"{first} = tw::blend({value}, {first}{context.count()});"
    if step == 1:
        return context.dialect.store(target.dtype, context.width(), f"{first}, {value}{context.count()}") + ";"
    distance = context.index(affine(step or 0))
    return f"{context.dialect.library}store_strided({first}, {distance}, {value}{context.count()});"
