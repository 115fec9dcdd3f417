"""The densities that a file or an option gives a workload's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tilewright.core.density import Density, Distribution
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.records import Record
from tilewright.kernel.workload import Workload
from tilewright.tree.nodes import Buffer

DOCS = "docs/sparsity.md#densities"


class DensitySection(Record):
    density: float | None = None
    """The share of the elements that are not zero."""
    distribution: Distribution | None = None
    """By default, uniform."""
    band: Annotated[int, Field(ge=0, le=1 << 40, strict=True)] | None = None
    """For a banded matrix, how many diagonals on each side of the main one are not zero."""


def _in_full(value: Any) -> Any:
    return value if isinstance(value, Mapping) else {"density": value}


DensityEntry = Annotated[DensitySection, BeforeValidator(_in_full, json_schema_input_type=DensitySection | float)]


def density_of(
    tensor: Buffer, share: float | None, distribution: Distribution | None, band: int | None, where: str
) -> Density:
    if distribution == "banded" or band is not None:
        if band is None or share is not None or distribution not in (None, "banded"):
            raise TilewrightError(
                "a banded matrix has a 'band', and no 'density' or other distribution", where, docs=DOCS
            )
        if len(tensor.shape) != 2:
            raise TilewrightError(f"{tensor.name} is not a matrix, so it cannot be banded", where, docs=DOCS)
        return Density.banded(band, *map(int, tensor.shape))
    if share is None or not 0 <= share <= 1:
        what = f"the density of {tensor.name} must be from 0 to 1, not {'missing' if share is None else share}"
        raise TilewrightError(what, where, "Give the share of its elements that are not zero.", DOCS)
    return Density(share, distribution or "uniform")


def with_densities(workload: Workload, densities: Mapping[str, Density | None]) -> Workload:
    changed = {name: replace(workload.tensors[name], density=density) for name, density in densities.items()}
    return replace(workload, tensors={**workload.tensors, **changed}) if changed else workload
