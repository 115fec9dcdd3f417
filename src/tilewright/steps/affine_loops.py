"""The lines that `reschedule` holds. It also takes `tile`, which there gives each `<name>_tile` its value."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.kernel.directive import Count, Directive, Name


@dataclass(frozen=True)
class Transform(Directive):
    """Inside `reschedule`, gives names new values for the lines below it: `'i = t + i, j = -j'` skews and reverses.

    The values are written in the statements' own loops.
    """

    axes: str
    of: str = ""


@dataclass(frozen=True)
class Loops(Directive):
    """Inside `reschedule`, makes nested loops around its lines, for the iterations of `of` that meet `when`.

    A loop is a name, as in `'i_tile, t'`, or a named sum, as in `'wave = i + j'`. Threads share the loop `threads`.
    The other options are for the last loop.
    """

    loops: str = ""
    of: str = ""
    when: str = ""
    threads: Name = ""
    lanes: Count = 1
    unroll: bool = False
    """Whether the loop is unrolled wherever its tile is full."""
    peel: bool = False
    """Whether the loop is cut into ranges that need no test or clamp of its variable."""
    fronts: bool = False
    """Whether each iteration, a wavefront, is one vector, with the fronts before it kept in registers."""
    body: tuple[Directive, ...] = ()


@dataclass(frozen=True)
class Product(Directive):
    """Inside `reschedule`, keeps `rows` x `vectors` x `lanes` sums of the statement `of` in registers.

    That covers the part of each tile that is a plain product. Its lines order the rest of the statement, and the
    statements that share a cycle of dependences with it.
    """

    of: Name = ""
    rows: Count = 1
    vectors: Count = 1
    lanes: Count = 1
    prefetch: bool = False
    """Whether a matrix product asks for its next rows while it works on these."""
    body: tuple[Directive, ...] = ()
