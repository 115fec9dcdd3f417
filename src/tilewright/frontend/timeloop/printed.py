"""Reads the loop nests that the two tools print: Timeloop's `*.map.txt` and TileFlow's `*.mapping.txt`."""

from __future__ import annotations

import re
from dataclasses import replace

from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.timeloop.keys import DOCS
from tilewright.frontend.timeloop.tileflow import SCOPES
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import MAX_NESTING, LoopSpec, OpSpec, ScopeSpec, Spec, TileSpec
from tilewright.kernel.workload import Workload, spelled

_LOOP = re.compile(
    r"for (\w+) in \[0:(?:\w+\((\d{1,15})\)|(\d{1,15}))(?:,\d+)?\)(?: \(Spatial-([XY])\))?(?:, *(\S+))?", re.ASCII
)
_LEVEL = re.compile(r"(\S+) \[(.*)\]")
_Line = tuple[int, str, str]
"""Its indentation, text and place."""


def is_printed(text: str) -> bool:
    return bool(re.search(r"^[| ]*for \w+ in \[0:|^\S+ \[.*\] *\n-{3,}", text, re.MULTILINE))


def read_printed(text: str, file: str, workload: Workload, machine: Machine) -> Spec:
    lines = [(len(x) - len(x.lstrip()), x.strip(), f"{file}:{n}") for n, x in enumerate(text.splitlines(), 1)]
    if not any(line.startswith("Op:") for _, line, _ in lines):
        return _timeloop(lines, file, workload, machine)
    nodes = [line for line in lines if line[1].startswith(("for ", "Scope:", "Op:"))]
    spec, end = _tileflow(nodes, 0, 0)
    if end < len(nodes):
        raise TilewrightError("this line is outside the mapping's tree", nodes[end][2], docs=DOCS)
    return spec


def _loop(text: str, where: str) -> tuple[LoopSpec, str]:
    match = _LOOP.fullmatch(text)
    if not match or not (factor := int(match[2] or match[3])):
        raise TilewrightError(f"cannot read the loop {text[:60]!r}", where, docs=DOCS)
    return LoopSpec(match[1], factor, binding=(match[4] or "").lower()), match[5] or ""


def _inside(split: LoopSpec, level: str, body: Spec, where: str) -> TileSpec:
    """The loop around `body`, as part of the same tile if it can be."""
    splits = (split,) if split.factor != 1 else ()
    if isinstance(body, TileSpec) and (body.level, body.spatial) == (level, bool(split.binding)):
        return replace(body, splits=splits + body.splits, where=where)
    return TileSpec(level, splits, body, bool(split.binding), where=where)


def _timeloop(lines: list[_Line], file: str, workload: Workload, machine: Machine) -> Spec:
    spec: Spec = OpSpec(workload.statements[0].name, file)
    loops: list[tuple[LoopSpec, str]] = []
    for _, line, where in reversed(lines):
        text = line.lstrip("| ")
        if match := _LEVEL.fullmatch(line):
            level = machine.levels[machine.level(match[1], where)].name
            kept = {spelled(x, workload.tensors, "data space", where) for x in re.findall(r"([^\s:]+):", match[2])}
            for split, place in loops:
                spec = _inside(split, level, spec, place)
            loops, spec = [], _inside(LoopSpec("", 1), level, spec, where)
            spec = replace(spec, bypass=tuple(name for name in workload.tensors if name not in kept))
        elif text.strip("-") and not text.startswith("<<"):
            loops.append((_loop(text, where)[0], where))
    if loops:
        raise TilewrightError("this loop is under no level", loops[-1][1], docs=DOCS)
    return spec


def _tileflow(lines: list[_Line], position: int, depth: int) -> tuple[Spec, int]:
    loops = []
    while position < len(lines) and lines[position][1].startswith("for "):
        loops.append((*_loop(*lines[position][1:]), lines[position][2]))
        position += 1
    if position == len(lines):
        raise TilewrightError("the mapping ends before an Op", lines[-1][2], docs=DOCS)
    indent, text, where = lines[position]
    name, position = re.sub(r"^\w+: *| *[({].*", "", text), position + 1
    spec: Spec = OpSpec(name, where)
    if (depth := depth + 1 + len({(level, bool(x.binding)) for x, level, _ in loops})) > MAX_NESTING:
        raise TilewrightError(f"the nesting is over the limit of {MAX_NESTING} nodes", where)
    if text.startswith("Scope:"):
        children = []
        while position < len(lines) and lines[position][0] > indent:
            child, position = _tileflow(lines, position, depth)
            children.append(child)
        spec = ScopeSpec(tuple(children), *SCOPES[spelled(name, SCOPES, "scope", where)], where=where)
    for split, level, place in reversed(loops):
        spec = _inside(split, level, spec, place)
    return spec, position
