"""Prints a lowered nest as C: its loops, a function that tests whether they apply, and the call of that function."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.codegen.c_dialect import C
from tilewright.codegen.control import INDENT
from tilewright.codegen.expressions import ATOM, Context, expression
from tilewright.codegen.functions import dimensions_of_function
from tilewright.codegen.spelling import RESERVED, WIDTH, comment, wrap_line
from tilewright.codegen.statements import StatementPrinter
from tilewright.core.affine import Affine, Symbol, affine, maximum
from tilewright.core.intervals import simplify
from tilewright.core.names import Namer, identifier
from tilewright.core.scalar import Expr, Holds, holds
from tilewright.core.sizes import Dimension
from tilewright.tree.nodes import LANES, Buffer, Function, Loop, Node, Prefetch, Scope, Tile
from tilewright.tree.traversal import read_buffers, rewrite, walk, writes, written_buffers


@dataclass(frozen=True, slots=True)
class Reach:
    """The rows of an array that a region touches, or the bytes of a scalar that is no parameter of the tree."""

    name: str
    first: Affine
    stop: Affine
    is_written: bool
    columns: tuple[Affine, Affine] | None = None
    """The first column and the end of the columns, if the array holds pointers to its rows."""


@dataclass(frozen=True, slots=True)
class CallSite:
    """How a nest is tied to the C around it."""

    sizes: tuple[Dimension, ...]
    texts: Mapping[str, str]
    """The C that gives each size, each parameter, and the address of each other reach."""
    types: Mapping[str, str]
    """The type of each parameter's numbers, as the file has it."""
    assumed: tuple[str, ...]
    """Conditions in C on the macros and types of a build."""
    conditions: tuple[Expr, ...]
    """What the sizes must meet besides their ranges."""
    reaches: tuple[Reach, ...]
    returns: bool
    """Whether the region ends by returning from its function."""
    result: str
    """The parameter that takes what it returns."""

    @property
    def tables(self) -> set[str]:
        """The arrays that hold pointers to their rows."""
        return {reach.name for reach in self.reaches if reach.columns}


@dataclass(frozen=True, slots=True)
class PrintedNest:
    prototype: str
    call: list[str]
    """The lines that stand before the original code, which becomes the block of an `else` or an `if`."""
    definitions: str


def print_nest(
    function: Function, site: CallSite, titles: tuple[str, str], macros: Collection[str], exact: bool
) -> PrintedNest:
    """`titles` names the function of the loops and the one that the region calls."""
    body = rewrite(function.body, functools.partial(_printable, tables=site.tables))
    printer = _Printer(replace(function, body=body), site, macros)
    return PrintedNest(
        "\n".join(wrap_line(f"static int {titles[1]}({', '.join(printer.entry_parameters.values())});")),
        printer.call(titles[1]),
        "\n".join([*printer.loops(titles[0], exact), "", *printer.entry(*titles)]),
    )


def _printable(node: Node, tables: Collection[str]) -> Node:
    """The library for C has no masks, so a vector that may be short is a plain loop.

    The rows of a table have no stride, so they take no vector of stores and no prefetch that counts on one.
    """

    def printable(loop: Loop) -> Loop:
        rows = (x.indices[0] for part in walk(node) for x in writes(part) if x.buffer in tables)
        is_whole = loop.extent is not None and loop.extent.bit_count() == 1
        crosses = any(loop.name in row.variables for row in rows if isinstance(row, Affine))
        if loop.binding != LANES or (is_whole and not crosses):
            return loop
        return replace(loop, binding="", unroll=is_whole)

    if isinstance(node, Prefetch) and node.element.buffer in tables and node.ahead.terms:
        return Scope(())
    return replace(node, loops=tuple(map(printable, node.loops))) if isinstance(node, Tile) else node


class _Printer:
    def __init__(self, function: Function, site: CallSite, macros: Collection[str]) -> None:
        self.function, self.site = function, site
        self._sizes = [x for x in dimensions_of_function(function) if x in site.sizes]
        self.written, self.namer = (
            written_buffers(function.body),
            Namer([*RESERVED, *macros, "memory", "rest", "arrays", "columns"]),
        )
        self.name = functools.cache(lambda x: self.namer(_plain(x.label if isinstance(x, Symbol) else x)))
        split = len(function.parameters) - function.scratch
        self.given, self.scratch = function.parameters[:split], function.parameters[split:]
        by_pointer = {x.name for x in self.given if not x.shape and x.name in self.written}
        buffers, ranges = {x.name: x for x in function.parameters}, {x: (x.low, x.high) for x in site.sizes}
        self.context = Context(
            lambda x: self.name(x) + ("[0]" if x in by_pointer else ""),
            set(),
            buffers,
            dict(ranges.items()),
            dialect=C(),
        )
        self.entry_parameters: dict[str, str] = dict.fromkeys(site.sizes, "long long")
        for buffer in self.given:
            pointer = "void*" if buffer.name in self.written - site.tables else "const void*"
            is_value = not buffer.shape and buffer.name not in self.written
            self.entry_parameters[buffer.name] = self._type(buffer) if is_value else pointer
        self.entry_parameters |= {x.name: "const void*" for x in site.reaches if x.name not in buffers}
        for name in self.entry_parameters:
            self.name(name)

    def _type(self, buffer: Buffer) -> str:
        return self.site.types.get(buffer.name) or self.context.dialect.type(buffer.dtype)

    def _extent(self, extent: int) -> str:
        return self.context.index(simplify(maximum(affine(extent), 1), {}))

    def _bytes(self, buffer: Buffer, first_axis: int) -> str:
        extents = (self._extent(extent) for extent in buffer.shape[first_axis:])
        factors = (x if x.isalnum() or x.isidentifier() or x.startswith("tw_") else f"({x})" for x in extents)
        return " * ".join([f"{buffer.dtype.size}LL", *factors])

    def loops(self, title: str, exact: bool) -> list[str]:
        parameters, used = (
            [f"long {self.name(x)}" for x in self._sizes],
            read_buffers(self.function.body) | self.written,
        )
        for buffer in self.function.parameters:
            kind, name = self._type(buffer), self.name(buffer.name)
            kind = kind if buffer.name in used else self.context.dialect.unused + kind
            if buffer.name in self.site.tables:
                name = f"*__restrict const *__restrict {name}"
            elif buffer.shape or buffer.name in self.written:
                rows = "".join(f"[{self._extent(extent)}]" for extent in buffer.shape[1:])
                kind = kind if buffer.name in self.written else f"const {kind}"
                name = f"(*__restrict {name}){rows}" if rows else f"*__restrict {name}"
            parameters.append(f"{kind} {name}")
        body = StatementPrinter(self.namer, _no_status, shares_bodies=False).function_body(
            self.function.body, self.context
        )
        return [
            *comment(self.function.note),
            *wrap_line(f"__attribute__((noinline)) static void {title}({', '.join(parameters)}) {{"),
            *("#ifdef __clang__", f"#pragma clang fp contract({'off' if exact else 'fast'})", "#endif"),
            *body,
            "}",
        ]

    def entry(self, loops: str, title: str) -> list[str]:
        site, context = self.site, self.context
        parameters = ", ".join(f"{kind} {self.name(name)}" for name, kind in self.entry_parameters.items())
        lines = [f"if ({self.name(x)} < {x.low} || {self.name(x)} > {x.high}) return 0;" for x in site.sizes]
        for condition in site.conditions:
            is_one = isinstance(condition, Holds) and len(condition.constraints) == 1
            failure = holds(-condition.constraints[0] - 1) if isinstance(condition, Holds) and is_one else None
            text = expression(failure, context).text if failure else f"!{expression(condition, context).within(ATOM)}"
            lines.append(f"if ({text}) return 0;")
        lines += self._overlap_test()
        if self.scratch:
            total = " + ".join([*(self._bytes(buffer, 0) for buffer in self.scratch), str(64 * len(self.scratch))])
            lines += [
                f"char* const memory = __builtin_malloc({total});",
                "char* rest = memory;",
                "if (!memory) return 0;",
            ]
            lines += [f"void* const {self.name(x.name)} = tw_take(&rest, {self._bytes(x, 0)});" for x in self.scratch]
        arguments = [
            *(f"(long){self.name(x)}" for x in self._sizes),
            *(self.name(x.name) for x in self.function.parameters),
        ]
        lines += [
            f"{loops}({', '.join(arguments)});",
            *(["__builtin_free(memory);"] if self.scratch else []),
            "return 1;",
        ]
        needed = " ".join(lines)
        unused = [f"(void){self.name(x)};" for x in self.entry_parameters if self.name(x) not in needed]
        return [
            "// Runs the loops above and returns 1, or returns 0 if they do not hold for these sizes and arrays.",
            *wrap_line(f"__attribute__((unused)) static int {title}({parameters}) {{"),
            *(part for line in (*unused, *lines) for part in wrap_line(INDENT + line)),
            "}",
        ]

    def _overlap_test(self) -> list[str]:
        context, reaches = self.context, sorted(self.site.reaches, key=lambda reach: not reach.is_written)
        if not (written := sum(reach.is_written for reach in reaches)) or not (reaches[1:] or self.site.tables):
            return []
        lines = ["const tw_rows arrays[] = {"]
        for reach in reaches:
            buffer = context.buffers.get(reach.name)
            size = self._bytes(buffer, 2 if reach.columns else 1) if buffer else "1"
            ends = map(context.index, (reach.first, reach.stop))
            lines.append(f"{INDENT}{{{', '.join((self.name(reach.name), *ends, size))}}},")
        if not self.site.tables:
            return [*lines, "};", f"if (tw_overlap(arrays, {len(reaches)}, {written})) return 0;"]
        columns = (", ".join(map(context.index, reach.columns)) if reach.columns else "0, 0" for reach in reaches)
        lines += ["};", f"const long long columns[][2] = {{{', '.join(f'{{{x}}}' for x in columns)}}};"]
        return [*lines, f"if (tw_rows_overlap(arrays, columns, {len(reaches)}, {written})) return 0;"]

    def call(self, title: str) -> list[str]:
        site, result = self.site, "tw_result"
        arguments = ", ".join(f"&{result}" if x == site.result else site.texts[x] for x in self.entry_parameters)
        tests = _filled([*site.assumed, f"{title}({arguments})"])
        if not site.returns:
            return _condition("if (!(" if site.assumed else "if (!", tests, ")) {" if site.assumed else ") {")
        declared = [f"{self._type(x)} {result} = 0;" for x in self.given if x.name == site.result]
        return [*declared, *_condition("if (", tests, f") return{f' {result}' if declared else ''};"), "{"]


def _filled(tests: Sequence[str]) -> list[str]:
    lines: list[str] = []
    for test in tests:
        if lines and len(lines[-1]) + len(test) < WIDTH - 20:
            lines[-1] += f" && {test}"
        else:
            lines.append(test)
    return lines


def _condition(opening: str, tests: Sequence[str], closing: str) -> list[str]:
    text = opening + f" &&\n{' ' * len(opening)}".join(tests) + closing
    return [part for line in text.split("\n") for part in wrap_line(line)]


def _plain(name: str) -> str:
    name = identifier(name)
    return f"my_{name}" if name.lower().startswith("tw_") else name


def _no_status(check: object) -> int:
    raise TypeError("a nest in C has no checks")
