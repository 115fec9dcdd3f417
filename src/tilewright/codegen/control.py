"""Prints blocks: `while`, `break` and `continue` where those say it, and `goto` where they do not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tilewright.codegen.expressions import Context, expression
from tilewright.codegen.spelling import wrap_line
from tilewright.core.scalar import Apply, Expr
from tilewright.tree.nodes import Block, Leave, Node, Scope, Tile

INDENT = "  "


@dataclass(frozen=True, slots=True)
class Jumps:
    """How to leave each of the blocks around a place."""

    labels: Mapping[str, str] = field(default_factory=dict)
    """The C++ label after each."""
    breaks: str = ""
    continues: str = ""
    around: Block | None = None
    """The nearest block."""

    def statement(self, leave: Leave) -> str:
        if leave.label in (self.breaks, self.continues):
            return "break;" if leave.label == self.breaks else "continue;"
        return f"goto {self.labels[leave.label]};"

    def in_loop(self, tile: Tile) -> Jumps:
        is_whole = self.around is not None and self.around.body is tile and not self.around.repeats
        breaks = self.around.label if self.around and is_whole and len(tile.loops) == 1 else ""
        return replace(self, breaks=breaks, continues=_label_of(tile.body))


def _label_of(body: Node) -> str:
    """The label that leads to the end of a loop's body."""
    while isinstance(body, Scope) and body.children:
        body = body.children[-1]
    return body.label if isinstance(body, Block) and not body.repeats else ""


def block_lines(
    block: Block,
    label: str,
    jumps: Jumps,
    context: Context,
    indent: str,
    lines: Callable[[Node, Jumps, str, bool], Iterator[str]],
) -> list[str]:
    """A block without indices. `label` is free for its end, and `lines` prints a node."""
    jumps = replace(jumps, labels={**jumps.labels, block.label: label}, around=block)
    if block.repeats:
        condition, body = _tested_first(block)
        head = f"while ({expression(condition, context).text}) {{" if condition else "for (;;) {"
        inside = lines(body, replace(jumps, breaks=block.label, continues=_label_of(body)), indent + INDENT, True)
        printed = [*wrap_line(indent + head), *inside, f"{indent}}}"]
    else:
        printed = list(lines(block.body, jumps, indent, False))
    if not any(line.endswith(f"goto {label};") for line in printed):
        return printed
    # A jump may not pass the declaration of a variable that is still in scope.
    return [f"{indent}{{", *(INDENT + line for line in printed), f"{indent}}}", f"{indent}{label}:;"]


def _tested_first(loop: Block) -> tuple[Expr | None, Node]:
    """The condition of a loop that starts with its test, and the rest of its body."""
    match loop.body:
        case Scope((Scope((Leave(label),), (), Expr() as guard), *rest), (), None) if label == loop.label:
            condition = guard.args[0] if isinstance(guard, Apply) and guard.function == "not" else ~guard
            return condition, Scope(tuple(rest))
    return None, loop.body
