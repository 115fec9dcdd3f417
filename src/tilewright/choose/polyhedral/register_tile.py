"""How many running sums of a contraction stay in registers, and the statements that work on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.choose.polyhedral.contraction import Contraction, Product
from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.scalar import Expr, Load
from tilewright.hardware.target import Target
from tilewright.tree import traversal
from tilewright.tree.nodes import Assign, Loop, Node

Fresh = Callable[[str], str]


@dataclass(frozen=True, slots=True)
class RegisterTile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def register_tile(contraction: Contraction, target: Target) -> RegisterTile:
    vector = target.vector
    chains = max(2, min(round(vector.latency * vector.multiply_adds), vector.registers // 2))
    if not contraction.columns:
        return RegisterTile(chains, 1, 1)
    lanes = vector.lanes(contraction.statement.target.dtype)
    if not contraction.rows:
        lanes = min(lanes, *(vector.lanes(part.dtype) for part in scalar.walk(contraction.statement.value)))
        return RegisterTile(1, max(1, min(chains, contraction.unit.extent(contraction.columns) // lanes)), lanes)
    vectors = min(4 if vector.registers >= 32 else 2, -(-contraction.unit.extent(contraction.columns) // lanes))
    # Besides the sums: a row of one operand, an element of the other, and a product where nothing may fuse.
    return RegisterTile(max(1, min(8, (vector.registers - vectors - 2) // vectors)), vectors, lanes)


def depth_loop(product: Product, name: str, ordered: bool = True) -> Loop:
    depth = product.contraction.depth
    axis = product.axes[depth]
    forwards = next(loop.step > 0 for loop in product.contraction.unit.loops if loop.name == depth)
    return (
        Loop(name, axis.first, axis.stop) if forwards or not ordered else Loop(name, axis.stop - 1, axis.first - 1, -1)
    )


def copy_like(like: Assign, target: Load, value: Expr) -> Assign:
    return Assign(target, value, float_mode=like.float_mode, origin=like.origin)


def into_sums(statement: Assign, sums: Load) -> Assign:
    updated = traversal.map_loads(statement, lambda load: sums if load == statement.target else load)
    assert isinstance(updated, Assign)
    return updated


def substituted(node: Node, values: dict[str, Affine]) -> Node:
    """Changes statements only: the bounds in `node` are already in terms of the new loops."""
    return traversal.rewrite(
        node, lambda part: traversal.substitute(part, values) if isinstance(part, Assign) else part
    )
