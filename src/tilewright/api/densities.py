"""A model's densities: measured on its weights and on sample inputs, or set by `--density`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tilewright.core.density import Density, Distribution
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.documents import parse_scalar
from tilewright.core.dtypes import Array, DType
from tilewright.cost.sparsity import multiplied
from tilewright.frontend.densities import DOCS, density_of, with_densities
from tilewright.kernel.workload import Workload, spelled

if TYPE_CHECKING:
    from tilewright.graph.nodes import Graph, Value


def measure_densities(graph: Graph, samples: str | None) -> dict[Value, Density]:
    """Without samples, only the constants are measured. A tensor with no zeros is left out."""
    from tilewright.graph.evaluator import evaluate
    from tilewright.quantize.samples import samples_for

    counts: dict[Value, Array] = {}
    sizes: Counter[Value] = Counter()

    def observe(value: Value, array: Array) -> None:
        """The graph no longer has a quantized tensor's zero point, so its commonest value is taken for that."""
        if value.dtype is DType.U8 or (value.dtype is DType.I8 and value.constant is None):
            found = np.bincount(np.ravel(array).view(np.uint8), minlength=256)
        else:
            found = np.array([np.size(array) - np.count_nonzero(array)])
        counts[value] = counts.get(value, 0) + found
        sizes[value] += np.size(array)

    for value in dict.fromkeys(x for node in graph.nodes for x in node.inputs):
        if value.constant is not None:
            observe(value, value.constant)
    for sample in () if samples is None else samples_for(graph, samples):
        evaluate(graph, sample, observe)
    return {value: Density(1 - int(found.max()) / sizes[value]) for value, found in counts.items() if found.any()}


def with_given_densities(workload: Workload, given: Mapping[str, str]) -> Workload:
    """Each value is a share, and perhaps a distribution: `0.5:structured`. A tensor's own name outranks `weights`."""
    products = (name for x in workload.statements if x.combiner == "add" for name in multiplied(x.value))
    weights = [name for name in products if name in workload.constants]
    groups = ({"weights": weights} if weights else {}) | {name: [name] for name in workload.tensors}
    densities = {}
    for name, text in sorted(given.items(), key=lambda pair: pair[0] in workload.tensors):
        written, _, kind = text.partition(":")
        share, kind = parse_scalar(written.strip()), kind.strip().lower() or "uniform"
        if isinstance(share, bool) or not isinstance(share, int | float) or kind not in ("uniform", "structured"):
            remedy = f"Write it as {name}=0.25 or {name}=0.5:structured."
            raise TilewrightError(f"cannot read {text[:40]!r}", "--density", remedy, DOCS)
        for tensor in groups[spelled(name, groups, "tensor", "--density")]:
            distribution: Distribution = "structured" if kind == "structured" else "uniform"
            densities[tensor] = density_of(workload.tensors[tensor], share, distribution, None, "--density")
    return with_densities(workload, densities)
