"""Steps that say at which level of the memory a loop runs or a tensor stays, and how neighbouring nests overlap."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from tilewright.core.diagnostics import suggest
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Directive, Name, ScheduleError
from tilewright.kernel.workload import START
from tilewright.steps.sharing import shared_buffers
from tilewright.steps.step import Site, Step, change_loops, declared, labels
from tilewright.tree.nodes import REGISTERS, Buffer, Function, Node, Scope, Tile, nest, sequence
from tilewright.tree.traversal import children, map_children, read_buffers, rewrite, walk, written_buffers

Timing = Literal["sequence", "parallel", "pipeline"]
Storage = Literal["handed", "shared"]


def _check_choice(what: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ScheduleError(f"there is no {what} {value!r}", remedy=suggest(value, choices))


def _check_memory(name: str, target: Target) -> None:
    _check_choice("memory", name, [*(memory.name for memory in target.memories), REGISTERS])


def _change_around(
    function: Function, statements: Sequence[str], enters: Callable[[Node], bool], change: Callable[[Node], Node]
) -> Function:
    """Changes the innermost node around all the statements that is reached through nodes that `enters` accepts."""

    def visit(node: Node) -> Node:
        inner = next((child for child in children(node) if labels(child).issuperset(statements)), None)
        if inner is None or not enters(node):
            return change(node)
        return map_children(node, lambda child: visit(child) if child is inner else child)

    known = sorted(labels(function.body))
    for name in statements or [""]:
        _check_choice("statement", name, known)
    return replace(function, body=visit(function.body))


@dataclass(frozen=True)
class Mapped(Directive):
    """Says that the steps after it are for statements as a mapping sees them, each of which starts in its own nest."""


@dataclass(frozen=True)
class AtLevel(Step):
    """Says that the neighbouring `loops` walk the tile in `memory`, which holds all that they touch but `bypass`.

    With no loops, the level lies around the statements `of`, inside the levels that they have already. This step only
    tells the cost model. It is `stage` that makes a copy.
    """

    memory: str
    loops: tuple[Name, ...] = ()
    of: tuple[Name, ...] = ()
    bypass: tuple[str, ...] = ()
    multicast: bool = True
    note: str = ""

    @classmethod
    def word(cls) -> str:
        return "level"

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        _check_memory(self.memory, target)
        return (self,)

    def rewrite(self, function: Function) -> Function:
        empty = Tile((), Scope(()), self.memory, note=self.note, bypass=self.bypass, multicast=self.multicast)

        def marked(site: Site) -> Node:
            loops, count = (site.loop, *site.after), len(self.loops)
            if tuple(loop.name for loop in loops[:count]) != self.loops or site.tile.instruction:
                raise ScheduleError(f"the loops {', '.join(self.loops)} are not directly inside one another")
            body = nest(loops[count:], site.tile.body)
            return site.around(site.before, replace(empty, loops=loops[:count], body=body))

        if self.loops:
            return change_loops(function, self.loops[0], next(iter(self.of), ""), marked)
        return _change_around(
            function, self.of, lambda x: not isinstance(x, Tile) or bool(x.level), lambda x: replace(empty, body=x)
        )


@dataclass(frozen=True)
class StoreIn(Step):
    """Keeps a local array in one of the target's memories. No level further out sees it."""

    array: Name
    memory: str

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        _check_memory(self.memory, target)
        return (self,)

    def rewrite(self, function: Function) -> Function:
        if declared(function, self.array) in function.parameters:
            raise ScheduleError(f"{self.array} is shared with the caller, who decides where it is", remedy="Stage it.")

        def rule(node: Node) -> Node:
            if not isinstance(node, Scope):
                return node
            buffers = (replace(x, level=self.memory) if x.name == self.array else x for x in node.buffers)
            return replace(node, buffers=tuple(buffers))

        return replace(function, body=rewrite(function.body, rule))


@dataclass(frozen=True)
class Enclose(Step):
    """Puts the neighbouring nests of the statements `of` in a scope of their own, with the arrays that only they use.

    `timing` says whether they run in `sequence`, in `parallel` or as a `pipeline`. With the `storage` `handed`, each
    may use all of the inner levels, and with `shared` their tiles stay there together.
    """

    timing: Timing = "sequence"
    of: tuple[Name, ...] = ()
    storage: Storage = "shared"
    synchronized: bool = True
    note: str = ""

    @classmethod
    def word(cls) -> str:
        return "scope"

    def rewrite(self, function: Function) -> Function:
        _check_choice("timing", self.timing, get_args(Timing))
        _check_choice("storage", self.storage, get_args(Storage))
        repeats = any(isinstance(x, Tile) and x.loops and labels(x).issuperset(self.of) for x in walk(function.body))
        return _change_around(function, self.of, lambda _: True, lambda x: self._enclosed(x, repeats))

    def _owner(self, node: Node) -> str | None:
        inside = labels(node)
        return next((name for name in self.of if name in inside or name + START in inside), None)

    def _enclosed(self, node: Node, repeats: bool) -> Node:
        members = [p for p, child in enumerate(children(node)) if self._owner(child)]
        if len({self._owner(child) for child in children(node)} - {None}) < 2 or members[-1] - members[0] >= len(
            members
        ):
            raise ScheduleError(f"{', '.join(self.of)} are not in two or more neighbouring nests")
        assert isinstance(node, Scope)
        before, after = node.children[: members[0]], node.children[members[-1] + 1 :]
        runs = itertools.groupby(node.children[members[0] : members[-1] + 1], self._owner)
        parts = tuple(sequence(*nests) for _, nests in runs)
        for first, second in itertools.combinations(parts, 2) if self.timing == "parallel" else ():
            if shared := shared_buffers(first, second):
                raise ScheduleError(f"may break a dependence: {min(shared)} passes between nests that run at once")
        others = Scope((*before, *after))
        outside = read_buffers(others) | written_buffers(others)
        own = (x for x in node.buffers if x.name not in outside)
        buffers = tuple(_for_each_stage(x, parts) if self.timing == "pipeline" and repeats else x for x in own)
        scope = Scope(parts, buffers, None, self.timing, self.storage, "", self.note, self.synchronized)
        if not others.children:
            return replace(scope, guard=node.guard)
        kept = tuple(x for x in node.buffers if x.name in outside)
        return replace(node, children=(*before, scope, *after), buffers=kept)


def _for_each_stage(buffer: Buffer, stages: Sequence[Node]) -> Buffer:
    """A pipeline has an iteration in each stage, and each needs its own copy."""
    users = [p for p, stage in enumerate(stages) if buffer.name in read_buffers(stage) | written_buffers(stage)]
    return replace(buffer, copies=users[-1] - users[0] + 1) if users else buffer
