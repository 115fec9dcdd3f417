"""Compiles one version of a function, for the types of a call and for as many sizes as its assumptions allow."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from tilewright.api.jit.binding import SizeSource, bind
from tilewright.api.jit.calls import OTHER_SIZES, Call, Sharing
from tilewright.api.jit.entry import Entry
from tilewright.api.jit.returning import Returns
from tilewright.api.jit.settings import Settings
from tilewright.api.request import nest_options
from tilewright.api.schedules import read_schedule
from tilewright.codegen.cmake import compiler_flags
from tilewright.codegen.functions import EXACT, FUSED, needs_context, print_function
from tilewright.codegen.interface import Interface
from tilewright.codegen.project import Project, library_headers
from tilewright.codegen.source import Source
from tilewright.codegen.spelling import cpp_name, string_literal
from tilewright.core.affine import var
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.intervals import Ranges
from tilewright.core.sizes import Dimension
from tilewright.frontend.nest import safety
from tilewright.frontend.nest.failures import python_errors
from tilewright.frontend.nest.importer import Translation, translate
from tilewright.frontend.nest.source import source_of
from tilewright.hardware.target import Toolchain
from tilewright.pipeline import Options, lower_nest
from tilewright.toolchain.compilers import compiler_for
from tilewright.toolchain.native import build_library, needs_simulator
from tilewright.tree import traversal
from tilewright.tree.nodes import Function, Require, Scope


def build_version(call: Call, sharing: Sharing, settings: Settings) -> tuple[Path, bool]:
    """The library, and whether it is worth offering to other calls."""
    options, _ = nest_options(settings.target, settings.threads, settings.float_mode, None)
    if needs_simulator(options.target):
        raise TilewrightError(
            f"tw.jit runs code in this process, which {options.target.name} cannot", remedy="Use tw.compile."
        )
    source = source_of(call.function)
    returns = Returns(binding := bind(source, call, sharing))
    done = translate(source, binding.arguments, options.float_mode, returns)
    for number, name in enumerate(binding.arguments.formulas.values()):
        binding.sizes[name] = SizeSource(f"d{number}", f"d{number}", False)
    limits, is_usual = dict(done.function.symbols), not done.will_fail and not done.is_large
    options = replace(options, schedule=read_schedule(settings.schedule) if is_usual else "none")
    function = lower_nest(_within(done.function, limits), options)
    outputs = done.function.parameters[len(binding.arguments.buffers) :]
    project = _project(Entry(binding, returns, function, outputs, limits), done, options)
    compiler = compiler_for(options.target.toolchain or Toolchain(), settings.cxx)
    return build_library(project, options.target, compiler), is_usual


def _within(function: Function, limits: Ranges) -> Function:
    """The function for sizes within these limits. Its symbols are only those that its loops and subscripts name."""
    sizes = [Dimension(x.label, *limits[x], min(x.typical, limits[x][1])) for x in limits if isinstance(x, Dimension)]
    body = traversal.substitute(function.body, {size: var(size) for size in sizes})
    used = traversal.free_variables(traversal.rewrite(body, lambda x: Scope(()) if isinstance(x, Require) else x))
    return replace(function, body=body, symbols=tuple((size, limits[size]) for size in sizes if size in used))


def _project(entry: Entry, done: Translation, options: Options) -> Project:
    statuses: dict[tuple[str, str], int] = {}

    def status(check: Require) -> int:
        if check.message == safety.OTHER_SIZES:
            return OTHER_SIZES
        where = check.origin or entry.function.origin
        return statuses.setdefault((str(where[0]), check.message), len(statuses) + 1)

    def described(where: str, message: str) -> tuple[str, str, list[str], str | None]:
        if message in done.translator.raised:
            kind, words = done.translator.raised[message]
            return where, message, [f"{kind.__module__} {kind.__qualname__}"], words
        return where, message, [kind.__name__ for kind in python_errors(message)], None

    headers, is_exact = {"arithmetic.h", "context.h", "numpy_arrays.h"}, options.float_mode == "exact"
    name = cpp_name(entry.function.name)
    body = print_function(entry.function, name, headers, status)
    caller = entry.cpp(f"compiled::{name}", status)
    description = {
        "parameters": [parameter.ctype for parameter in entry.parameters()],
        "results": entry.result_types,
        "written": entry.written,
        "checks": [described(*check) for check in statuses],
        "python": entry.python(),
        "source": body,
    }
    lines = [
        EXACT if is_exact else FUSED,
        f"#define TW_OBJECT_BYTES {object.__basicsize__}",
        *(f'#include "tilewright/{header}"' for header in sorted(headers)),
        "namespace compiled {\nnamespace {\nusing tw::In, tw::InOut, tw::Out, tw::Scratch, tw::Vec;",
        body,
        "}  // namespace\n}  // namespace compiled",
        caller,
        'extern "C" void tw_free(void* start) { free(start); }',
        f'extern "C" {{\nconst char* tw_description = {string_literal(json.dumps(description))};\n}}',
    ]
    text, toolchain = "\n\n".join(lines) + "\n", options.target.toolchain or Toolchain()
    interface = Interface(name, "", (), (), 0, is_exact, threaded=needs_context(entry.function))
    files = {"function.cpp": text.encode(), **library_headers(headers, toolchain.architecture)}
    source = Source(text, frozenset(headers), {}, ())
    return Project(interface, source, dict(files), ("function.cpp",), compiler_flags(is_exact), False)
