"""A graph with the value of every tensor, which grows one node at a time and can be cut down again."""

import warnings
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

TOLERANCES = {"float16": 2e-2, "float32": 2e-4, "float64": 1e-6}
"""Of the largest element, or of one if that is larger. ONNX's attributes are float32, which limits float64."""
MAX_ELEMENTS = 40_000
MAX_MAGNITUDE = 200

_EXACT = """
    Abs Neg Relu Clip Min Max Where Floor Ceil Round Sign Identity Transpose Reshape Flatten Squeeze Unsqueeze Slice
    Concat Split Pad Gather Expand Tile DepthToSpace SpaceToDepth MaxPool GlobalMaxPool ReduceMax ReduceMin TopK Cast
    DequantizeLinear Compress Trilu ConstantOfShape Range
"""
EXACT_OPERATORS = frozenset(_EXACT.split())
"""These round as every implementation must, or not at all."""
_EMPTY = """
    Abs Neg Relu Clip Min Max Where Add Sub Mul Div Sigmoid Tanh Less Equal Not Cast Transpose Unsqueeze Slice Concat
    Split Expand Tile MatMul ReduceSum Shape Compress NonZero Range Gather
"""
TAKE_EMPTY = frozenset(_EMPTY.split())


class Unsuitable(Exception):
    """The step does not apply here, or its result would make a poor test."""


def require(condition):
    if not condition:
        raise Unsuitable


class Extent(int):
    """An extent that changes with the run-time sizes. As a number it is what it is at the largest."""

    def __new__(cls, values):
        if len(set(values)) == 1:
            return values[0]
        extent = super().__new__(cls, values[0])
        extent.values = tuple(values)
        return extent


def at_trial(shape, trial):
    return tuple(n.values[trial] if isinstance(n, Extent) else n for n in shape)


def dimension_name(tensor, extent):
    return f"{tensor.name.partition('_')[0]}_n{'_'.join(map(str, extent.values))}"


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    array: np.ndarray
    """As `onnx.reference` computes it."""
    tolerance: float = 0.0
    """Zero if no rounding came before it, so that it may be compared, sorted or rounded."""
    is_constant: bool = False
    others: tuple = ()
    """Its values in the further trials of a graph with ranges. Without them, it is the same in each."""

    def at(self, trial):
        return self.others[trial - 1] if trial and self.others else self.array

    @property
    def shape(self):
        return tuple(map(Extent, zip(*(x.shape for x in (self.array, *self.others)), strict=True)))

    @property
    def rank(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype

    def info(self, name=None):
        shape = [dimension_name(self, n) if isinstance(n, Extent) else n for n in self.shape]
        return helper.make_tensor_value_info(name or self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


def reads(node):
    """The names that a node reads, also from within its bodies."""
    inner = [name for attribute in node.attribute for part in attribute.g.node for name in reads(part)]
    return [name for name in (*node.input, *inner) if name]


@dataclass
class Case:
    seed: int
    opset: int
    nodes: list = field(default_factory=list)
    tensors: dict = field(default_factory=dict)
    also_returned: list = field(default_factory=list)
    """Outputs that other nodes read too. Whatever no node reads is an output anyway."""
    trials: int = 1
    """With ranges, the graph is run at its largest sizes, at its smallest, and at others between."""

    def tensor(self, array, tolerance=0.0, is_constant=False, others=()):
        name = f"g{self.seed}_{'w' if is_constant else 't'}{len(self.tensors)}"
        self.tensors[name] = Tensor(name, np.asarray(array), tolerance, is_constant, tuple(others))
        return self.tensors[name]

    def constant(self, values, dtype=np.int64):
        return self.tensor(np.asarray(values, dtype), is_constant=True)

    def add(self, operator, *inputs, results=1, **attributes):
        """Appends a node and returns its result, or a list of them."""
        names = [f"g{self.seed}_t{len(self.tensors) + position}" for position in range(results)]
        node = helper.make_node(operator, [x.name if x else "" for x in inputs], names, names[0], **attributes)
        given = [self.tensors[name] for name in dict.fromkeys(reads(node)) if name in self.tensors]
        unknown = [helper.make_empty_tensor_value_info(name) for name in names]
        alone = _model([node], [x.info() for x in given], unknown, [], self.opset)
        reference = ReferenceEvaluator(alone)
        arrays, *others = (self._results(reference, node, given, trial) for trial in range(self.trials))
        inherited = 0 if operator == "Shape" else max(x.tolerance for x in given)
        own = 0 if operator in EXACT_OPERATORS and not inherited else TOLERANCES.get(arrays[0].dtype.name, 0)
        self.nodes.append(node)
        made = [self.tensor(x, max(own, inherited), others=rest) for x, *rest in zip(arrays, *others, strict=True)]
        require(all(x.ndim == y.rank for y in made for x in y.others))
        return made[0] if results == 1 else made

    def _results(self, reference, node, given, trial):
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                arrays = [np.asarray(x) for x in reference.run(None, {x.name: x.at(trial) for x in given})]
        except Exception:
            require(self.trials == 1)  # A step sees only the largest sizes, and may not fit the others.
            raise
        # The reference's results are not to be trusted where a window or a normalization meets an empty tensor.
        may_be_empty = trial and node.op_type in TAKE_EMPTY
        require(may_be_empty or all(x.at(trial).size for x in given))
        # It also lets these pass, which ONNX does not allow.
        operands = [self.tensors[name].at(trial) for name in node.input if name]
        require(node.op_type != "Split" or sum(x.size for x in arrays) == operands[0].size)
        if node.op_type in ("Split", "Gather"):
            extent, listed = operands[0].shape[next((x.i for x in node.attribute), 0)], operands[1]
            require(
                listed.sum() == extent if node.op_type == "Split" else ((-extent <= listed) & (listed < extent)).all()
            )
        for array in arrays:
            require((may_be_empty or array.size) and array.size <= MAX_ELEMENTS and array.ndim <= 5)
            require(array.dtype.kind != "f" or np.abs(array).max(initial=0) <= MAX_MAGNITUDE)
        return arrays

    def produced(self):
        return [self.tensors[name] for node in self.nodes for name in node.output]

    def sources(self):
        produced = set(self.produced())
        read = dict.fromkeys(self.tensors.get(name) for node in self.nodes for name in reads(node))
        return [x for x in read if x and x not in produced]

    def feeds(self, trial=0):
        return {x.name: x.at(trial) for x in self.sources() if not x.is_constant}

    def ranges(self):
        extents = {dimension_name(x, n): n.values for x in self.sources() for n in x.shape if isinstance(n, Extent)}
        return {name: (min(values), max(values)) for name, values in extents.items()}

    def outputs(self):
        read = {name for node in self.nodes for name in reads(node)}
        return [x for x in self.produced() if x.name not in read or x.name in self.also_returned]

    def without(self, node):
        """The node's results become inputs."""
        return replace(self, nodes=[other for other in self.nodes if other is not node])


def model_of(*cases):
    """One model that holds the cases side by side."""
    sources = [x for case in cases for x in case.sources()]
    return _model(
        [node for case in cases for node in case.nodes],
        [x.info() for x in sources if not x.is_constant],
        [x.info() for case in cases for x in case.outputs()],
        [numpy_helper.from_array(x.array, x.name) for x in sources if x.is_constant],
        cases[0].opset,
    )


def _model(nodes, inputs, outputs, weights, opset) -> onnx.ModelProto:
    graph = helper.make_graph(nodes, "random", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
