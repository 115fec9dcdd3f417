"""The decisions that conversion to integers follows."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from tilewright.graph.nodes import Node, Value
from tilewright.quantize.precisions import Precision
from tilewright.quantize.ranges import METHODS
from tilewright.quantize.scaled import Grid, Range
from tilewright.quantize.statistics import Statistics


@dataclass(frozen=True, slots=True)
class Recipe:
    nodes: Set[Node]
    """The float operations to convert. The others stay as they are."""
    grids: Mapping[Value, Grid]
    """The tensors that are rounded and stored. The others are computed in 32 bits."""
    operand_grids: Mapping[Value, Grid] = field(default_factory=dict)
    """The grids of tensors that products read in fewer bits than they are stored in."""
    precisions: Mapping[Node, Precision] = field(default_factory=dict)
    """The format of each node's operands, where the model does not give one."""
    statistics: Mapping[Value, Statistics] = field(default_factory=dict)
    method: str = METHODS[0]

    def seen(self, value: Value) -> Range | None:
        return self.statistics[value].range if value in self.statistics else None
