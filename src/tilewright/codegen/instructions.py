"""Prints tensorized subtrees as calls of micro-kernels."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.codegen.expressions import Context
from tilewright.tree.nodes import Tile

INSTRUCTIONS: dict[str, Callable[[Tile, Context], str]] = {}
