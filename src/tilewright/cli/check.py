"""`tilewright check`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from typer import Exit

from tilewright.cli.options import Json, ModelOptions, with_options
from tilewright.core.diagnostics import Problem, printable
from tilewright.report.numbers import count
from tilewright.report.terminal import format_json


def _lines(problems: list[Problem], facts: dict[str, Any], model: str) -> Iterator[str]:
    yield from (f"{problem}\n" for problem in problems)
    for kind in ("input", "output"):
        yield from (f"{kind} {name!r}: {tensor}" for name, tensor in facts.get(f"{kind}s", {}).items())
    yield from (f"size {name!r}: {low} to {high}" for name, (low, high) in facts.get("sizes", {}).items())
    if "macs" in facts:
        yield f"multiply-adds: {count(facts['macs'])}"
    if "float_ops" in facts:
        yield f"operations left in floating point: {facts['float_ops']}"
        yield from (f"  node {node['name']!r}: {node['reason']}" for node in facts["left_in_float"])
    yield f"{len(problems) or 'No'} problem{'' if len(problems) == 1 else 's'} found in {model}."


@with_options
def command(options: ModelOptions, as_json: Json = False) -> None:
    """List everything that keeps a model from compiling, each with its place and a remedy."""
    from tilewright.api.check import check

    findings = check(options.request())
    problems, facts = findings.problems, findings.facts
    if as_json:
        listed = [{field.name: getattr(x, field.name) for field in dataclasses.fields(Problem)} for x in problems]
        print(format_json({"format_version": 1, "passed": not problems, "problems": listed, **facts}))
    else:
        print(printable("\n".join(_lines(problems, facts, options.model))))
    if problems:
        raise Exit(1)
