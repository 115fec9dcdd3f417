"""Reads Sparseloop's part of the files: a problem's `densities`, and the `sparse_optimizations` of components."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilewright.core.density import Density, Distribution
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.documents import Table
from tilewright.core.records import normal
from tilewright.frontend.densities import density_of
from tilewright.frontend.timeloop.keys import DOCS, count, entries, items_of, names, number, required, section
from tilewright.frontend.timeloop.unmodelled import refuse, unmodelled
from tilewright.hardware.sparsity import Encoding, Format, FormatRank, Saving
from tilewright.hardware.sparsity_file import MAX_RANKS
from tilewright.kernel.workload import Workload, spelled

_DISTRIBUTIONS: Mapping[str, Distribution] = {
    "fixed_structured": "structured",
    "fixed": "structured",
    "hypergeometric": "uniform",
    "banded": "banded",
}
_ENCODINGS: Mapping[str, Encoding] = {
    "U": "plain",
    "UOP": "offsets",
    "CP": "coordinates",
    "RLE": "run_length",
    "B": "bitmask",
    "UB": "flags",
}
_STORAGE_KEYS = ("representation_format", "compression", "action_optimization")
_KEYS = ("name", "target", "version", "compute_optimization", *_STORAGE_KEYS)
_SKIPS = {"gating": False, "gate_on_zero_operand": False, "skipping": True, "skip_on_not_aligned_operands": True}


def read_densities(problem: Table, workload: Workload, variables: Mapping[str, Any]) -> dict[str, Density]:
    outer = section(problem, problem.where, "the problem")
    instance = section(outer["instance"], outer.at("instance"), "the instance") if "instance" in outer else outer
    common = next((key for key in ("commondensity", "common_density") if key in instance), "")
    listed = instance.get("densities", Table())
    section(listed, instance.at("densities"), "'densities'")
    written = {name: (instance[common], instance.at(common)) for name in workload.tensors if common}
    for name, value in listed.items():
        if name in workload.tensors:
            written[name] = value, listed.at(name)
        elif not common:
            notice(f"{listed.at(name)}: there is no data space named {name!r}, so its density is not used.")
    found = {}
    for name, (value, where) in written.items():
        keys = ("density", "distribution", "band_width", "workload_tensor_size")
        entry = section(value, where, "a density", keys) if isinstance(value, Table) else {"density": value}
        kind = spelled(normal(str(entry.get("distribution", "fixed"))), _DISTRIBUTIONS, "distribution", where)
        band = count(entry.get("band_width", 0), where, "band_width", variables, 0) if kind == "banded" else None
        share = number(entry.get("density"), where, f"the density of {name}", variables) if band is None else None
        found[name] = density_of(workload.tensors[name], share, _DISTRIBUTIONS[kind], band, where)
    return found


def targets_of(value: Any, where: str, owner: str = "") -> Iterator[tuple[str, Table]]:
    """The entries of a `sparse_optimizations` section that ask for anything, each with the name of its component."""
    if isinstance(value, Table) and not owner:
        table = section(value, where, "'sparse_optimizations'", ("targets", "version"))
        value, where = table.get("targets"), table.at("targets")
    for item, place in [(value, where)] if owner else entries(value, where, "'targets'"):
        entry = section(item, place, "a sparse optimization", _KEYS)
        if any(_has_content(entry.get(key)) for key in ("compute_optimization", *_STORAGE_KEYS)):
            yield owner or str(entry.get("target") or required(entry, "name", "this sparse optimization")), entry


def _has_content(value: Any) -> bool:
    return any(map(_has_content, value.values())) if isinstance(value, Mapping) else bool(value)


def _only(given: Sequence[Table], keys: Sequence[str], what: str) -> None:
    for entry in given:
        for key in (key for key in keys if _has_content(entry.get(key))):
            raise TilewrightError(f"{key} is only for {what}", entry.at(key), docs=DOCS)


def read_arithmetic(given: Sequence[Table]) -> tuple[bool, bool]:
    """Whether the arithmetic gates, and whether it skips."""
    _only(given, _STORAGE_KEYS, "a storage level")
    kinds = set()
    for entry in given:
        for item, where in items_of(entry, "compute_optimization"):
            option = section(item, where, "a compute optimization", ("type", "zero_gating"))
            if option.get("zero_gating", True):
                kinds.add(_SKIPS[spelled(normal(str(option.get("type", "gating"))), _SKIPS, "type", where)])
    return False in kinds, True in kinds


def read_formats(given: Sequence[Table], access_bits: int) -> tuple[Format, ...]:
    """`access_bits` is the width of the level's store of metadata."""
    _only(given, ["compute_optimization"], "the arithmetic unit")
    formats: dict[str, Format] = {}
    for entry, key in ((entry, key) for entry in given for key in _STORAGE_KEYS[:2] if key in entry):
        listed = section(entry[key], entry.at(key), repr(key), ("data_spaces",))
        for item, where in items_of(listed, "data_spaces"):
            space = section(item, where, "a format", ("name", "ranks", "rank_application_order", "compression_rate"))
            if space.get("compression_rate"):
                refuse([unmodelled("compression_rate", space.at("compression_rate"), "changes the size of a tile")])
            orders = {"outer_to_inner": False, "inner_to_outer": True}
            order = spelled(normal(str(space.get("rank_application_order", "outer_to_inner"))), orders, "order", where)
            ranks = entries(required(space, "ranks", "this format"), space.at("ranks"), "'ranks'")
            if not 0 < len(ranks) <= MAX_RANKS:
                raise TilewrightError(f"a format has from one rank up to the limit of {MAX_RANKS}", space.at("ranks"))
            name = str(required(space, "name", "this format"))
            found = Format(name, tuple(_rank(*rank, access_bits) for rank in ranks), orders[order])
            if formats.setdefault(name, found) != found:
                raise TilewrightError(f"{name} has two formats at this level", where, "Remove one.")
    return tuple(formats.values())


def _rank(item: Any, where: str, access_bits: int) -> FormatRank:
    rank = section(item, where, "a rank", ("format", "flattened_rankids", "metadata_word_bits", "payload_word_bits"))

    def bits(key: str) -> int | None:
        """Timeloop widens an entry until it divides an access."""
        width = min(count(rank[key], rank.at(key), key, {}, 0), 4096) if key in rank else None
        return width and next((x for x in range(width, 2 * width) if not access_bits % x), min(2 * width, 4096))

    encoding = _ENCODINGS[spelled(str(required(rank, "format", "this rank")), _ENCODINGS, "format", where)]
    groups = entries(rank.get("flattened_rankids"), rank.at("flattened_rankids"), "'flattened_rankIDs'")
    dimensions = tuple(tuple(names(group)) for group, _ in groups if names(group))
    return FormatRank(encoding, dimensions, bits("metadata_word_bits"), bits("payload_word_bits"))


def read_savings(given: Sequence[Table]) -> tuple[Saving, ...]:
    savings: dict[tuple[str, bool], Saving] = {}
    for entry in given:
        for item, where in items_of(entry, "action_optimization"):
            action = section(item, where, "an action optimization", ("type", "options", "target", "condition_on"))
            kind = normal(str(required(action, "type", "this optimization")))
            if "spatial" in kind:
                refuse([unmodelled(f"the type {action['type']}", action.at("type"), "packs nonzeros onto an array")])
            skips = spelled(kind, {"gating": 0, "skipping": 0}, "type", action.at("type")) == "skipping"
            listed = items_of(action, "options")
            options = [section(*x, "an option", ("target", "condition_on")) for x in listed] or [action]
            found = [_saving(option, skips) for option in options]
            if any(x is not y and x.tensor in y.conditions for x in found for y in found):
                refuse([unmodelled("options", action.at("options"), "chooses which of two tensors leads the other")])
            for saving in found:
                if savings.setdefault((saving.tensor, skips), saving) != saving:
                    refuse([unmodelled(f"a second {kind} of {saving.tensor}", where, "competes with the first")])
    return tuple(sorted(savings.values(), key=lambda saving: saving.skips))


def _saving(option: Table, skips: bool) -> Saving:
    if not (conditions := names(required(option, "condition_on", "this option"))):
        raise TilewrightError("'condition_on' names no data space", option.at("condition_on"), docs=DOCS)
    return Saving(str(required(option, "target", "this option")), tuple(conditions), skips)
