"""Checks a compile's targets against its other options, and gives several targets the interface of one library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.api.sizes import sizing_of
from tilewright.api.sources import Kind
from tilewright.codegen.interface import Interface
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.graph.nodes import Graph
from tilewright.hardware.cores import cpu_quota
from tilewright.hardware.families import DOCS
from tilewright.hardware.load import load_target
from tilewright.lower.allocate import workspace_of
from tilewright.lower.size_classes import SizeClass
from tilewright.pipeline import Options
from tilewright.tree.nodes import Extern, Program
from tilewright.tree.traversal import walk


def _refusal(what: str, remedy: str) -> TilewrightError:
    return TilewrightError(f"{what} cannot be combined with several targets", "--target", remedy, DOCS)


def refuse_for_several(kind: Kind, options: Options, given: Mapping[str, Any]) -> None:
    if not options.lesser_targets:
        return
    if options.schedule not in ("auto", "none"):
        raise _refusal("--schedule", "A schedule or a mapping is for one target. Leave it out, or give that target.")
    if given["tune"] is not None:
        raise _refusal("--tune", "Tuning times the code on this machine. Leave it out, or give one target.")
    if kind is Kind.WORKLOAD:
        raise _refusal(kind.value, "Give one target.")


def mention_quota(options: Options) -> None:
    """The threads of code for another machine are not limited by this one's quota."""
    if (cores := cpu_quota()) and cores < options.threads and options.target == load_target("host"):
        notice(f"The CPU quota here is {cores}, so that many threads will take the {options.threads} shares of a loop.")


def own_interface(interface: Interface, program: Program, graph: Graph | None) -> Interface:
    """The interface with the workspace that one target's program needs."""
    if any(isinstance(x, Extern) and x.routine.source for function in program.functions for x in walk(function.body)):
        raise _refusal("a custom operator's C++", "The library would define it once for each. Give one target.")
    sizes = sizing_of(graph, program) if graph else interface.sizes
    return replace(interface, workspace_bytes=workspace_of(program).bytes, sizes=sizes)


def common_interface(interfaces: Sequence[Interface]) -> Interface:
    """The interface whose workspace serves each target, at every size."""
    first = interfaces[0]
    limits = {tuple(x.limits.values()): x.limits for interface in interfaces for x in interface.sizes.classes}
    classes = tuple(
        SizeClass(limits[key], {}, max(interface.sizes.class_of(limits[key]).bytes for interface in interfaces))
        for key in sorted(limits)
    )
    needed = max(interface.workspace_bytes for interface in interfaces)
    return replace(first, workspace_bytes=needed, sizes=replace(first.sizes, classes=classes))
