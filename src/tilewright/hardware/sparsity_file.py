"""The `sparsity` section of a level in a target file: its keys, and its translation to and from a `Sparsity`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.records import Record, checked, normal
from tilewright.hardware import units
from tilewright.hardware.sparsity import COSTED, Encoding, Format, FormatRank, Saving, Sparsity

DOCS = "docs/sparsity.md"
MAX_RANKS = 16


def _listed(value: Any) -> Any:
    """One item may be written without its brackets."""
    return value if isinstance(value, list) else [value]


def _ranks(value: Any) -> Any:
    """A rank may be just the name of its encoding."""
    return [item if isinstance(item, Mapping) else {"encoding": normal(str(item))} for item in _listed(value)]


_QUANTITY = WithJsonSchema({"type": ["number", "string"]})
_Bits = Annotated[int, Field(ge=0, le=4096, strict=True)]
_Names = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=list[str] | str), Field(min_length=1)]


class RankSection(Record):
    encoding: Encoding
    dimensions: list[_Names] = Field(default=[])
    """Groups of dimensions whose neighbouring loops share the rank. Without any, it takes one loop."""
    bits: _Bits | None = None
    """The width of a coordinate, a run's length or a flag."""
    pointer_bits: _Bits | None = None
    """The width of a pointer into the next rank."""


_Ranks = Annotated[
    list[RankSection],
    BeforeValidator(_ranks, json_schema_input_type=list[RankSection | Encoding] | RankSection | Encoding),
    Field(min_length=1, max_length=MAX_RANKS),
]


class SparsitySection(Record):
    formats: dict[str, _Ranks] = Field(default={})
    """For each tensor or role, the ranks in which it is stored, outermost first."""
    inner_first: list[str] = Field(default=[])
    """The formats whose ranks take loops from the innermost outward."""
    gate: dict[str, _Names] = Field(default={})
    """For each tensor or role, those whose zeros save the energy of its accesses."""
    skip: dict[str, _Names] = Field(default={})
    """The same, where the time is saved too."""
    metadata_bits: _Bits | None = None
    """The width of an entry of metadata. By default, as many as its values need."""
    metadata_size: Annotated[Any, BeforeValidator(checked(units.read_size)), _QUANTITY] = None
    """The size of a store of its own for metadata. By default, it takes room from the data."""
    metadata_access_bits: Annotated[int, Field(ge=1, le=1 << 20, strict=True)] | None = None
    """What one access to that store moves. By default, metadata costs what as many bits of data do."""
    energies: dict[str, Annotated[Any, BeforeValidator(checked(units.parse_energy)), _QUANTITY]] = Field(default={})
    """The energy of an access that is gated, skipped or to metadata, and of compressing or decompressing a word."""


def read_sparsity(section: SparsitySection | None, where: str) -> Sparsity | None:
    if section is None:
        return None
    energies = {normal(key): units.parse_energy(value) for key, value in section.energies.items()}
    for key in energies:
        if key not in COSTED:
            raise TilewrightError(f"unknown key {key!r} in 'energies'", where, suggest(key, COSTED), DOCS)
        if "metadata" in key and section.metadata_access_bits is None:
            raise TilewrightError(f"{key} is for an access of unknown width", where, "Add metadata_access_bits.", DOCS)
    for name in section.inner_first:
        if name not in section.formats:
            raise TilewrightError(f"{name!r} has no format here", where, suggest(name, section.formats), DOCS)
    formats = (
        Format(
            name,
            tuple(FormatRank(x.encoding, tuple(map(tuple, x.dimensions)), x.bits, x.pointer_bits) for x in ranks),
            name in section.inner_first,
        )
        for name, ranks in section.formats.items()
    )
    savings = (
        Saving(name, tuple(conditions), skips)
        for skips, listed in ((False, section.gate), (True, section.skip))
        for name, conditions in listed.items()
    )
    return Sparsity(
        tuple(formats),
        tuple(savings),
        section.metadata_bits,
        None if section.metadata_size is None else units.parse_size(section.metadata_size),
        section.metadata_access_bits,
        tuple(energies.items()),
    )


def describe_sparsity(sparsity: Sparsity) -> dict[str, Any]:
    def given(**values: Any) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value not in (None, [], {})}

    def rank(x: FormatRank) -> dict[str, Any] | str:
        more = given(dimensions=[*map(list, x.dimensions)], bits=x.bits, pointer_bits=x.pointer_bits)
        return {"encoding": x.encoding, **more} if more else x.encoding

    return given(
        formats={x.tensor: [*map(rank, x.ranks)] for x in sparsity.formats},
        inner_first=[x.tensor for x in sparsity.formats if x.inner_first],
        gate={x.tensor: list(x.conditions) for x in sparsity.savings if not x.skips},
        skip={x.tensor: list(x.conditions) for x in sparsity.savings if x.skips},
        metadata_bits=sparsity.metadata_bits,
        metadata_size=sparsity.metadata_size,
        metadata_access_bits=sparsity.metadata_access_bits,
        energies=dict(sparsity.energies),
    )
