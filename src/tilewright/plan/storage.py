"""The views of a model's tensors, each under a name of its own, while its layers are planned."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tilewright.core.dtypes import DType, Shape
from tilewright.core.names import Namer
from tilewright.graph.nodes import Node, Value
from tilewright.kernel.rows import pack, unpack
from tilewright.plan import layouts
from tilewright.plan.layers import Layer, View
from tilewright.plan.layouts import Order
from tilewright.tree import nodes as tree
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer


@dataclass(slots=True)
class Storage:
    """What the blocks of one model share."""

    shares_arrays: bool = False
    namer: Namer = field(default_factory=Namer)
    views: dict[str, View] = field(default_factory=dict)
    constants: dict[Value, View] = field(default_factory=dict)
    panels: Mapping[Value, Layout] = field(default_factory=dict)
    """The constants whose layout is settled for all of their readers."""

    def view(self, dtype: DType, shape: Shape, order: Order | None = None, storage: str = "", tensor: str = "") -> View:
        buffer = Buffer(self.namer("t"), dtype, shape, layouts.layout_for(shape, order) if order else None)
        self.views[buffer.name] = View(buffer, storage or buffer.name, tensor=tensor)
        return self.views[buffer.name]

    def like(self, value: Value, order: Order | None = None, storage: str = "") -> View:
        return self.view(value.dtype, value.shape, order, storage, value.name)

    def box(self, buffer: Buffer, storage: str, tensor: str = "") -> View:
        view = View(replace(buffer, name=self.namer("t")), storage, tensor=tensor)
        self.views[view.buffer.name] = view
        return view

    def constant(self, value: Value) -> View:
        if value not in self.constants:
            view = self.like(value)
            view = replace(view, buffer=replace(view.buffer, layout=self.panels.get(value)), constant=value.constant)
            self.constants[value] = self.views[view.buffer.name] = view
        return self.constants[value]

    def packing(self, source: View, target: View, nodes: tuple[Node, ...] = ()) -> Layer:
        """Leaves the elements without gaps at the start of the target's storage."""
        flat = self.view(source.buffer.dtype, (math.prod(source.buffer.shape),), None, target.storage)
        return _procedure_layer(pack(source.buffer, flat.buffer), source, flat, nodes)

    def unpacking(self, source: View, target: View, nodes: tuple[Node, ...] = ()) -> Layer:
        flat = self.view(source.buffer.dtype, (math.prod(source.buffer.shape),), None, source.storage)
        return _procedure_layer(unpack(flat.buffer, target.buffer), flat, target, nodes)


def _procedure_layer(body: tree.Node, source: View, target: View, nodes: tuple[Node, ...]) -> Layer:
    views = {view.buffer.name: view for view in (source, target)}
    return Layer((), views, (target.buffer.name,), nodes, body, None, {source.buffer.name: "input"})
