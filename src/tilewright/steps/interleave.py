"""A step that lets a core overlap the long chains of operations in a register tile."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.scalar import Apply, Expr, Select
from tilewright.kernel.directive import Name
from tilewright.kernel.reads import replaced
from tilewright.steps.loops import Distribute
from tilewright.steps.step import Site, Step, change_loops, fresh_name
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Function, Node, Scope

LEAST_CHAIN = 4


def longest_chain(value: Expr) -> list[Apply]:
    """Calls of one function, each of which is the first argument of the next. A short chain counts as none."""
    if any(isinstance(part, Select) for part in scalar.walk(value)):  # It may protect a load of the chain.
        return []
    chains: list[list[Apply]] = [[]]
    for call in (part for part in scalar.walk(value) if isinstance(part, Apply)):
        chain = [call]
        while isinstance(first := chain[0].args[0], Apply) and (first.function, first.dtype) == (
            call.function,
            call.dtype,
        ):
            chain.insert(0, first)
        chains += [chain] if len(chain) >= LEAST_CHAIN else []
    return max(chains, key=len)


@dataclass(frozen=True)
class Interleave(Step):
    """Runs each link of a long chain for all iterations of `loop`, and of the loops inside it, before the next link.

        for m: sum[m] += f(f(0, a[m]), b[m])      =>      for m: partial[m] = f(0, a[m])
                                                          for m: partial[m] = f(partial[m], b[m])
                                                          for m: sum[m] += partial[m]

    A core looks only some dozens of instructions ahead, and compilers keep their order, so whole chains barely overlap.
    """

    loop: Name
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        return Distribute(self.loop, self.of).rewrite(self._in_links(function))

    def conflict(self, function: Function) -> str | None:
        return Distribute(self.loop, self.of).conflict(function)

    def _in_links(self, function: Function) -> Function:
        name = fresh_name(function, "partial")

        def cut(site: Site) -> Node:
            statement = site.tile.body
            if (
                not isinstance(statement, Assign)
                or site.tile.instruction
                or not (chain := longest_chain(statement.value))
            ):
                return site.tile
            partial = Buffer(name, chain[0].dtype, (), level=REGISTERS)
            values = [chain[0], *(replace(call, args=(partial.at(), *call.args[1:])) for call in chain[1:])]
            links = (replace(statement, target=partial.at(), value=x, combiner="", instance=()) for x in values)
            rest = replace(statement, value=replaced(statement.value, chain[-1], partial.at()))
            return replace(site.tile, body=Scope((*links, rest), (partial,)))

        return change_loops(function, self.loop, self.of, cut)
