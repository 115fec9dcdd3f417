"""Checks that a tree fits its machine: in the memory of each level, and in each array."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tilewright.core.diagnostics import Problem
from tilewright.cost.outline import Outline, divided_level
from tilewright.cost.tally import extents
from tilewright.cost.traffic import Held
from tilewright.hardware.machine import Machine
from tilewright.tree.nodes import CORES, LANES, Scope

DOCS = "docs/mappings.md"


def capacity_problems(held: Sequence[Held], machine: Machine) -> Iterator[Problem]:
    for memory, part in zip(machine.levels, held, strict=True):
        room = memory.sparsity.metadata_size if memory.sparsity else None
        if room is not None and part.metadata > room:
            what = f"the metadata in {memory.name} needs {math.ceil(part.metadata):,} bytes and its store has {room:,}"
            yield Problem(what, part.where, "Use smaller tiles there, or a leaner format.", "docs/sparsity.md")
        if memory.size is not None and part.bytes > memory.size:
            unit, name = (memory.word_bits / 8, "words") if memory.word_bits else (1, "bytes")
            needed, size = math.ceil(part.bytes / unit), int(memory.size / unit)
            tiles = sorted(part.tiles, key=lambda tile: -tile[1])
            listed = ", ".join(f"{tensor} {math.ceil(amount / unit):,}" for tensor, amount in tiles[:6])
            doubled = ", double-buffered" if memory.double_buffered else ""
            yield Problem(
                f"the capacity of {memory.name} is exceeded by {needed - size:,} {name}: its tiles need {needed:,} "
                f"({listed}{', ...' * (len(tiles) > 6)}{doubled}) and it has {size:,}",
                part.where,
                "Use smaller tiles there, or let a tensor bypass it." if memory.kind != "main" else "Give it more.",
                DOCS,
            )


def array_problems(root: Outline, machine: Machine) -> list[Problem]:
    problems: list[Problem] = []

    def refuse(what: str, site: Outline, remedy: str = "Make some of that work temporal.") -> None:
        problems.append(Problem(what, site.where, remedy, DOCS))

    def occupied(site: Outline) -> dict[int, int]:
        """How many units of each level's array the subtree takes."""
        parts = [occupied(child) for child in site.children]
        taken = {level: max(part.get(level, 1) for part in parts) for level in set().union(*parts)}
        if isinstance(site.node, Scope) and site.node.timing != "sequence" and len(parts) > 1:
            level = divided_level(site, machine) - 1
            taken[level] = sum(part.get(level, 1) for part in parts)
            sizes = extents(site.loops)
            copies = math.prod(sizes[x.name][1] + 1 for x in site.loops if x.binding and x.level == level)
            needed, units = taken[level] * copies, math.prod(machine.arrays[level].values())
            if needed > units:
                refuse(
                    f"the children of this {site.node.timing} scope run at once on {needed:,} spatial units under "
                    f"{machine.levels[level].name}, which feeds {units:,}: {needed - units:,} too many",
                    site,
                    "Give them smaller spatial tiles, or run them in sequence.",
                )
        loops = (*site.loops, *site.own)
        sizes = extents(loops)
        for binding in dict.fromkeys(loop.binding for loop in site.own if loop.binding):
            name, array = machine.levels[site.level].name, machine.arrays[site.level]
            needed = math.prod(sizes[x.name][1] + 1 for x in loops if (x.binding, x.level) == (binding, site.level))
            if needed > (units := array.get(binding, 1)):
                refuse(
                    f"the spatial loops bound to {binding} under {name} need {needed:,} units and there "
                    f"{'are' if units > 1 else 'is'} {units:,}: {needed - units:,} too many",
                    site,
                    "Pass --threads."
                    if binding == CORES and needed <= machine.target.cores
                    else "Make some of that work temporal.",
                )
        for loop in site.own:
            if loop.binding:
                taken[site.level] = taken.get(site.level, 1) * (sizes[loop.name][1] + 1)
            for use in site.uses if loop.binding in (CORES, LANES) else ():
                moves = any(loop.name in index.variables for index in use.subscripts)
                if use.written and not moves and loop in use.loops[use.declared :]:
                    refuse(f"{loop.name} is bound to {loop.binding}, which would all write one {use.tensor.name}", site)
        return taken

    occupied(root)
    return list(dict.fromkeys(problems))
