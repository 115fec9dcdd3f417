"""Reads Timeloop's flat lists of `temporal`, `spatial` and `bypass` directives: as a mapping, or as constraints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.core import scalar
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.documents import Table
from tilewright.frontend.timeloop.architecture import spatial_level
from tilewright.frontend.timeloop.keys import (
    DOCS,
    LARGEST,
    count,
    entries,
    factors,
    listed_names,
    names,
    permutation,
    required,
    section,
)
from tilewright.frontend.timeloop.mapper import SEARCH_TYPES
from tilewright.frontend.timeloop.unmodelled import refuse, unmodelled
from tilewright.hardware.machine import ROLES, Machine
from tilewright.kernel.mapping import Constraint, LoopSpec, OpSpec, Spec, TileSpec
from tilewright.kernel.workload import Workload, spelled

_KINDS = {"temporal": "temporal", "spatial": "spatial", "bypass": "bypass", "datatype": "bypass", "dataspace": "bypass"}
_OTHER_KINDS = (*SEARCH_TYPES, "max_overbooked_proportion", "skew")
_UNMODELLED = {
    "no_reuse": "turns reuse off",
    "no_temporal_reuse": "turns reuse off",
    "no_multicast_no_reduction": "turns multicast off for some data spaces, or in the search",
    "no_coalesce": "passes every access on to the next level",
    "passthrough": "passes every access on to the next level",
    "rmw_first_update": "makes the first update a read too",
}
_KEEPING = ("keep_only", "bypass_only", "keep", "bypass")
_KEYS = {"target", "type", "factors", "permutation", "split", *_KEEPING}
_KEYS |= {"factors_only", "default_max_factor", "default_min_factor", "must_iterate", "no_iteration_over_dataspaces"}
_KEYS |= {"no_link_transfer", "maximize_dims", *_UNMODELLED}


def listed(document: Any, where: str) -> list[Table]:
    """The directives of a list, which may be wrapped in `targets` or `constraints`."""
    if isinstance(document, Table):
        table = section(document, where, "the constraints", ("targets", "constraints", "version", "template"))
        key = "targets" if "targets" in table else "constraints"
        return listed(table.get(key), table.at(key))
    return [section(item, line, "a directive") for item, line in entries(document, where, "the directives")]


def _classified(
    directives: Iterable[Table], machine: Machine, workload: Workload | None = None
) -> Iterator[tuple[int, str, Table]]:
    """`workload` is given for the directives of a mapping, which can turn multicast off."""
    for directive in directives:
        known = {**_KINDS, **dict.fromkeys(_OTHER_KINDS, "")}
        if "type" not in directive or "target" not in directive:
            section(directive, directive.where, "a directive", _KEYS | {"min", "proportion"})
        written = spelled(str(required(directive, "type", "this directive")), known, "type", directive.at("type"))
        if not (kind := known[written]):
            if written not in SEARCH_TYPES and any(directive[key] for key in directive.keys() - {"type", "target"}):
                refuse([unmodelled(f"a directive of type {written}", directive.where, "changes the tiles")])
            continue
        section(directive, directive.where, "a directive", _KEYS)
        used = _multicast_keys(directive, workload) if workload and kind == "spatial" else []
        refuse(
            unmodelled(key, directive.at(key), effect)
            for key, effect in _UNMODELLED.items()
            if directive.get(key) and key not in used
        )
        target = str(required(directive, "target", "this directive"))
        if kind == "spatial" and machine.find(spatial_level(target)) is not None:
            target = spatial_level(target)
        yield machine.level(target, directive.at("target")), kind, directive


def _data_spaces(directive: Table, key: str, workload: Workload) -> set[str]:
    written = ["*"] if directive.get(key) is True else names(directive.get(key) or None)
    if "*" in written:
        return set(workload.tensors)
    return {spelled(name, workload.tensors, "data space", directive.at(key)) for name in written}


def _multicast_keys(directive: Table, workload: Workload) -> list[str]:
    """Returns the keys of a spatial directive that turn multicast off for every data space."""
    keys = ("no_multicast_no_reduction", "no_reuse")
    return [key for key in keys if _data_spaces(directive, key, workload) == set(workload.tensors)]


def read_unlinked(directives: Iterable[Table], workload: Workload, machine: Machine) -> tuple[tuple[str, str], ...]:
    """The levels whose arrays pass a data space to no neighbour, each with that data space."""
    return tuple(
        (machine.levels[level].name, tensor)
        for level, kind, directive in _classified(directives, machine, workload)
        for key in (("no_link_transfer", "no_reuse") if kind == "spatial" else ())
        for tensor in sorted(_data_spaces(directive, key, workload))
    )


def _kept(directive: Table, tensors: Mapping[str, object]) -> dict[str, bool]:
    choices: dict[str, bool] = {}
    for key in _KEEPING:
        keeps, written = key.startswith("keep"), names(directive.get(key))
        if key.endswith("only") and key in directive:
            choices = dict.fromkeys(tensors, not keeps)
        for name in tensors if "*" in written else written:
            tensor = spelled(name, tensors, "data space", directive.at(key))
            if "*" not in written or tensor not in choices:
                choices[tensor] = keeps
    return choices


def kept_roles(directives: Iterable[Table], machine: Machine) -> dict[str, tuple[str, ...]]:
    """The roles that each level keeps, if one of them bypasses it. Any other constraint gets a notice."""
    kept: dict[str, tuple[str, ...]] = {}
    others = []
    for level, kind, directive in _classified(directives, machine):
        spaces = {x.lower() for key in _KEEPING for x in names(directive.get(key))}
        if kind != "bypass" or not spaces <= {*ROLES, "*"}:
            others.append(directive.where)
        elif bypassed := {role for role, keeps in _kept(directive, dict.fromkeys(ROLES)).items() if not keeps}:
            name = machine.levels[level].name
            kept[name] = tuple(role for role in kept.get(name, ROLES) if role not in bypassed)
    if others:
        what = "A target has no constraints on loops, or on data spaces other than Inputs, Weights and Outputs"
        notice(f"{others[0]}: {what}, so these are left out. See `tilewright docs search#constraints`.")
    return kept


def split_of(tile: Table, macros: Mapping[str, Any] = {}) -> int | None:
    return count(tile["split"], tile.at("split"), "split", macros, 0) if "split" in tile else None


def ordered_splits(
    counts: Mapping[str, int | str], order: Sequence[str], array: Mapping[str, int] | None, split: int | None
) -> tuple[LoopSpec, ...]:
    """The loops, outermost first. In a spatial tile, the first `split` of `order` go along x and the rest along y."""
    if split is None:
        split = 0 if array is not None and set(array) == {"y"} else len(order)
    bindings = ["" if array is None else "x" if position < split else "y" for position in range(len(order))]
    splits = (
        LoopSpec(name, counts.get(name, 1), binding=binding) for name, binding in zip(order, bindings, strict=True)
    )
    return tuple(reversed([x for x in splits if x.factor != 1]))


def read_mapping(
    directives: Sequence[Table], constraints: Sequence[Constraint], workload: Workload, machine: Machine, where: str
) -> Spec:
    """What the mapping does not say about bypassing, the constraints do."""
    if len(workload.statements) != 1:
        raise TilewrightError(
            "a Timeloop mapping is for one statement, and this workload has several", where, docs=DOCS
        )
    (statement,) = workload.statements
    kept: list[dict[str, bool]] = [{} for _ in machine.levels]
    for constraint in constraints:
        kept[machine.level(constraint.level)] |= dict.fromkeys(constraint.bypass, False)
    tiles: dict[tuple[int, bool], Table] = {}
    for level, kind, directive in _classified(directives, machine, workload):
        if kind == "bypass":
            kept[level] |= _kept(directive, workload.tensors)
            if not level and not all(kept[0].values()):
                raise TilewrightError("the outermost level must keep every data space", directive.where, docs=DOCS)
        elif tiles.setdefault((level, kind == "spatial"), directive) is not directive:
            first = tiles[level, kind == "spatial"].where
            raise TilewrightError(
                f"this level already has a {kind} directive, at {first}", directive.where, "Remove one."
            )
    counts = _counts(tiles, statement.extents, where)
    spec: Spec = OpSpec(statement.name, where)
    for level, spatial in ((level, kind) for level in reversed(range(len(machine.levels))) for kind in (True, False)):
        directive = tiles.get((level, spatial), Table(where))
        order = permutation(directive, statement.extents)
        order += [name for name in statement.extents if name not in order]
        array = machine.arrays[level] if spatial else None
        splits = ordered_splits(counts.get((level, spatial), {}), order, array, split_of(directive))
        holds = machine.levels[level].keeps != () and not spatial
        bypass = tuple(name for name in workload.tensors if holds and not kept[level].get(name, True))
        if splits or holds:
            multicast = not _multicast_keys(directive, workload)
            spec = TileSpec(machine.levels[level].name, splits, spec, spatial, bypass, multicast, directive.where)
    return spec


def _counts(
    tiles: Mapping[tuple[int, bool], Table], extents: Mapping[str, int], where: str
) -> dict[tuple[int, bool], dict[str, int]]:
    """Each tile's factors. A factor of 0 takes what the others leave, and `4,3` is 4 with a last pass of 3."""
    written = {key: factors(x, extents) for key, x in sorted(tiles.items())}
    counts: dict[tuple[int, bool], dict[str, int]] = {key: {} for key in written}
    for name, extent in extents.items():
        product, last, rest, ragged = 1, 0, None, False
        for key, own in ((key, own) for key, own in written.items() if name in own):
            (relation, text, residue), line = own[name], tiles[key].at("factors")
            if relation != "=" or not text.lstrip("-").isdigit() or (int(text) < 1 and rest):
                remedy = "A mapping needs a number. For 'map', list it under 'constraints'."
                raise TilewrightError(f"the factor {name}{relation}{text} is not known", line, remedy, DOCS)
            counts[key][name] = factor = max(int(text), 1)
            rest = key if int(text) < 1 else rest
            product, last = product * factor, last * factor + (residue or factor) - 1
            ragged = ragged or residue not in (None, factor)
        if rest:
            counts[rest][name] = -(-extent // product)
        elif ragged and last + 1 != extent:
            raise TilewrightError(
                f"the loops over {name} cover {last + 1:,} iterations of {extent:,}", where, docs=DOCS
            )
    return counts


def read_constraints(directives: Iterable[Table], workload: Workload, machine: Machine) -> tuple[Constraint, ...]:
    dimensions = {name: extent for statement in workload.statements for name, extent in statement.axes}
    constraints = []
    for level, kind, directive in _classified(directives, machine):
        name, where = machine.levels[level].name, directive.where
        if kind == "bypass":
            choices = _kept(directive, workload.tensors)
            keep, bypass = (tuple(x for x in choices if choices[x] is wanted) for wanted in (True, False))
            constraints.append(Constraint(name, keep=keep, bypass=bypass, where=where))
            continue
        bounds = _bounds(directive, dimensions, workload)
        order = permutation(directive, dimensions)
        if kind == "temporal":
            constraints.append(Constraint(name, temporal=bounds, innermost=tuple(reversed(order)), where=where))
            continue
        axes = {}
        if (split := split_of(directive)) is not None:
            rest = tuple(x for x in dimensions if x not in order)
            axes["x"] = (*order[:split], *(rest if split > len(order) else ()))
            axes["y"] = (*order[split:], *(rest if split < len(dimensions) else ()))
        constraints.append(Constraint(name, spatial=bounds, axes=axes, where=where))
    return _within_extents(constraints, dimensions, machine) if len(workload.statements) == 1 else tuple(constraints)


def _within_extents(
    constraints: Sequence[Constraint], extents: Mapping[str, int], machine: Machine
) -> tuple[Constraint, ...]:
    """Constraints are written once for many layers, so a factor may be more than a layer can use.

    From the innermost level outward, each is lowered to the least that needs no more passes.
    """
    fitted, left = list(constraints), dict(extents)
    for level, kind in ((x, kind) for x in reversed(range(len(machine.levels))) for kind in ("spatial", "temporal")):
        taken: dict[str, int] = {}
        for position, constraint in ((p, x) for p, x in enumerate(fitted) if machine.level(x.level) == level):
            bounds = dict(getattr(constraint, kind))
            for name, (low, high) in ((name, x) for name, x in bounds.items() if x[0] > 1):
                least = -(-left[name] // -(-left[name] // low)) if low == high else min(low, left[name])
                if least != low:
                    notice(
                        f"{constraint.where}: {name} has an extent of {extents[name]}, so {low} is taken as {least}."
                    )
                bounds[name] = least, least if low == high else high
                taken[name] = max(taken.get(name, 1), least)
            changes: dict[str, Any] = {kind: bounds}
            fitted[position] = replace(constraint, **changes)
        left |= {name: -(-left[name] // factor) for name, factor in taken.items()}
    return tuple(fitted)


def _bounds(directive: Table, dimensions: Mapping[str, int], workload: Workload) -> dict[str, tuple[int, int]]:
    """Returns the least and the largest factor that a constraint allows each dimension."""
    least = count(directive.get("default_min_factor") or 1, directive.where, "default_min_factor", {})
    most = count(directive.get("default_max_factor") or LARGEST, directive.where, "default_max_factor", {})
    default = (1, 1) if "factors_only" in directive else (least, most)
    bounds = {} if default == (1, LARGEST) else dict.fromkeys(dimensions, default)
    bounds |= dict.fromkeys(listed_names(directive, "must_iterate", dimensions, "dimension"), (2, LARGEST))
    stationary = _data_spaces(directive, "no_iteration_over_dataspaces", workload)
    for load in (x for statement in workload.statements for x in (statement.target, *statement.loads)):
        if load.buffer in stationary:
            bounds |= dict.fromkeys(sorted(scalar.variables(load)), (1, 1))
    key = "factors_only" if "factors_only" in directive else "factors"
    for dimension, (relation, text, _) in factors(directive, dimensions, key).items():
        factor = max(0, count(text, directive.at(key), f"the factor of {dimension}", {}, -1))
        bounds[dimension] = {"=": (factor, factor), "<=": (1, factor), ">=": (factor, LARGEST)}[relation]
    return bounds
