"""Runs the bundled Clang on a C file, and keeps its syntax tree, its macros and the places of its pragmas."""

from __future__ import annotations

import json
import os
import platform
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.core.diagnostics import Origin, Problem, TilewrightError
from tilewright.toolchain.compilers import find_compiler

DOCS = "docs/c-nests.md"
MAX_FILE_BYTES = 4 << 20
MAX_OUTPUT_BYTES = 512 << 20
MAX_SECONDS = 20
_MOST_ERRORS = 10

Syntax = dict[str, Any]
"""A node of Clang's tree, as its JSON dump has it."""


class Unsupported(Exception):
    """The code at `node` cannot be analysed."""

    def __init__(self, node: Syntax, what: str, remedy: str = "") -> None:
        super().__init__(what)
        self.node, self.what, self.remedy = node, what, remedy


@dataclass(frozen=True, slots=True)
class Macro:
    name: str
    body: str | None
    """None stands for `#undef`."""
    takes_arguments: bool
    file: str
    line: int
    after: int
    """The line of the main file that had been reached."""


@dataclass(slots=True)
class CFile:
    path: str
    text: bytes
    flags: tuple[str, ...]
    """The user's `-D` and `-I`."""
    declarations: dict[str, Syntax] = field(default_factory=dict)
    """The variables and enumerators, by Clang's id."""
    functions: dict[str, Syntax] = field(default_factory=dict)
    """The functions that have a body outside the system's headers."""
    typedefs: dict[str, str] = field(default_factory=dict)
    macros: list[Macro] = field(default_factory=list)
    """The user's own, in order."""
    reserved: set[str] = field(default_factory=set)
    """The names of all macros."""
    headers: set[str] = field(default_factory=set)
    """The user's files that it includes."""
    expanded: dict[int, str] = field(default_factory=dict)
    """The lines of the main file after preprocessing, by number."""

    def origin(self, node: Syntax) -> Origin:
        where = place(node)
        return Origin(file=where.get("file", self.path), line=where.get("line", 0))

    def macros_at(self, line: int) -> dict[str, Macro]:
        latest = {macro.name: macro for macro in self.macros if macro.after <= line}
        return {name: macro for name, macro in latest.items() if macro.body is not None}

    def refusal(self, error: Unsupported) -> TilewrightError:
        return TilewrightError(error.what, self.origin(error.node), error.remedy, DOCS)


def place(node: Syntax, end: str = "begin") -> Syntax:
    """The `file`, `line` and `offset` of a node's first or last token, or of the macro call that it comes from."""
    location = node.get("range", {}).get(end, {})
    return dict(location.get("expansionLoc", location))


def parts(node: Syntax) -> list[Syntax]:
    return [part for part in node.get("inner", ()) if not part.get("kind", "").endswith(("Attr", "Comment"))]


def descendants(*nodes: Syntax) -> Iterator[Syntax]:
    pending = list(reversed(nodes))
    while pending:
        yield (node := pending.pop())
        pending += reversed([*node.get("inner", ()), *node.get("array_filler", ())])


def bare(node: Syntax) -> Syntax:
    """The expression without its parentheses and implicit conversions."""
    while node.get("kind") in ("ParenExpr", "ImplicitCastExpr", "ConstantExpr"):
        node = node["inner"][0]
    return node


def named(node: Syntax) -> str:
    """The id of the declaration that the expression is the name of, if it is a name."""
    return str(bare(node).get("referencedDecl", {}).get("id", ""))


def read_c(path: str, defines: Mapping[str, object] | None = None, include_dirs: Sequence[Any] = ()) -> CFile:
    try:
        with open(path, "rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise TilewrightError(f"cannot be read: {getattr(error, 'strerror', error)}", path, "Check the path.") from None
    if len(text) > MAX_FILE_BYTES:
        raise TilewrightError(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB", path, "Split the file.")
    # Clang would take a name that starts with one of these for an option, or for a file of options.
    source = CFile(f"./{path}" if path.startswith(("-", "@")) else path, text, _flags(defines or {}, include_dirs))
    _read_preprocessed(source, _run(source, "-E", "-dD").decode(errors="replace"))
    try:
        json.loads(_run(source, "-fsyntax-only", "-Xclang", "-ast-dump=json"), object_hook=_Collector(source))
    except RecursionError:
        raise TilewrightError("nests its code past the limit of depth", path, "Split the longest expression.") from None
    return source


def _flags(defines: Mapping[str, object], include_dirs: Sequence[Any]) -> tuple[str, ...]:
    if not isinstance(defines, Mapping):
        raise TilewrightError(f"defines is {defines!r:.80}", remedy='Pass {"NAME": value}, with None for no value.')
    for name, value in defines.items():
        if not re.fullmatch(r"[A-Za-z_]\w*(\([\w ,.]*\))?", str(name)) or not str(value).isprintable():
            raise TilewrightError(f"cannot define {name!r} as {value!r}", "-D", "Write it as -D NAME or -D NAME=VALUE.")
    folders: Sequence[Any] = include_dirs if isinstance(include_dirs, list | tuple) else [include_dirs]
    for folder in folders:
        if not isinstance(folder, str | os.PathLike) or not os.path.isdir(folder):
            raise TilewrightError(f"there is no folder {str(folder)!r}", "-I", "Check the path.")
    macros = (f"-D{name}" if value is None else f"-D{name}={value}" for name, value in defines.items())
    return (*macros, *(f"-I{os.path.abspath(folder)}" for folder in folders))


def _library() -> Path:
    return Path(find_compiler().command[0]).with_name("lib")


def _run(source: CFile, *action: str) -> bytes:
    """The C library's headers are the bundled ones, so a file reads the same on every machine of an architecture."""
    architecture = "aarch64" if platform.machine().lower() in ("aarch64", "arm64") else "x86_64"
    kernel = "x86" if architecture == "x86_64" else architecture
    libc = (f"{architecture}-linux-musl", "generic-musl", f"{kernel}-linux-any", "any-linux-any")
    system = [_library() / "include", *(_library() / "libc" / "include" / name for name in libc)]
    with tempfile.TemporaryDirectory(prefix="tilewright-c-") as folder, tempfile.TemporaryFile() as errors:
        Path(folder, "omp.h").touch()
        command = [find_compiler().command[0], "clang", "-target", libc[0], "-std=gnu17", "-Wno-everything"]
        command += ["-nostdinc", "-fno-caret-diagnostics", *action, *source.flags]
        command += [
            word for x in (*system, folder, "/usr/local/include", "/usr/include") for word in ("-isystem", str(x))
        ]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen([*command, "-x", "c", source.path], **streams) as clang:
            assert clang.stdout
            watch = threading.Timer(MAX_SECONDS, clang.kill)
            watch.start()
            try:
                if len(output := bytes(clang.stdout.read(MAX_OUTPUT_BYTES))) < MAX_OUTPUT_BYTES:
                    clang.wait()
            finally:
                watch.cancel()
                clang.kill()
        errors.seek(0)
        said = errors.read(1 << 20).decode(errors="replace")
    if not clang.returncode:
        return output
    problems = [
        Problem(what, where, "Pass its folder with -I." if what.endswith("file not found") else "")
        for where, what in re.findall(r"^(?:(.*?:\d+):\d+: )?(?:fatal )?error: (.*)$", said, re.MULTILINE)
    ]
    limit = f"passes the limit of {MAX_SECONDS} s or {MAX_OUTPUT_BYTES >> 20} MiB for Clang's reading of it"
    raise TilewrightError(problems[:_MOST_ERRORS] or [Problem(limit, source.path, "Move the loops to a smaller file.")])


def _read_preprocessed(source: CFile, output: str) -> None:
    main, file, line, reached, is_system = None, "", 0, 0, False
    for text in output.split("\n"):
        if marker := re.fullmatch(r'# (\d+) "(.*)"([ \d]*)\s*', text):
            main = marker[2] if main is None else main
            line, file, is_system = int(marker[1]), marker[2], "3" in marker[3] or marker[2] == "<built-in>"
            source.headers.update([] if is_system or file.startswith("<") else [file])
            continue
        reached = line if file == main else reached
        if macro := re.match(r"#(define|undef) (\w+)(\([^)]*\))? ?(.*)", text):
            source.reserved.add(macro[2])
            if not is_system:
                body = macro[4].strip() if macro[1] == "define" else None
                source.macros.append(Macro(macro[2], body, bool(macro[3]), file, line, reached))
        elif file == main:
            source.expanded[line] = source.expanded.get(line, "") + text
        line += 1


class _Collector:
    """Sees each object of the dump as it ends. The dump leaves out a file or a line that repeats the one before."""

    def __init__(self, source: CFile) -> None:
        self.source, self.file, self.line, self.system = source, "", 0, str(_library())

    def __call__(self, node: Syntax) -> Syntax:
        if "offset" in node:
            self.file, self.line = node.setdefault("file", self.file), node.setdefault("line", self.line)
        elif "loc" in node:
            return self._declaration(node)
        return node

    def _declaration(self, node: Syntax) -> Syntax:
        match node["kind"]:
            case "TypedefDecl":
                spelled = node["type"].get("desugaredQualType", node["type"]["qualType"])
                # Blocks may give one name several meanings, and then it has none that can be relied on.
                if self.source.typedefs.setdefault(node["name"], spelled) != spelled:
                    self.source.typedefs[node["name"]] = "?"
            case "VarDecl" | "ParmVarDecl":
                self.source.declarations[node["id"]] = node
            case "EnumDecl":
                value = -1
                for member in (x for x in parts(node) if x["kind"] == "EnumConstantDecl"):
                    value = next((int(x["value"]) for x in descendants(member) if "value" in x), value + 1)
                    self.source.declarations[member["id"]] = {**member, "value": value}
            case "FunctionDecl":
                if place(node).get("file", self.system).startswith(self.system):
                    return {}
                if any(part["kind"] == "CompoundStmt" for part in parts(node)):
                    self.source.functions[node["name"]] = node
        return node
