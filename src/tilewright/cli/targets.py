"""`tilewright targets`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from tilewright.cli.options import Json
from tilewright.core.choices import choice
from tilewright.core.diagnostics import TilewrightError, printable
from tilewright.report.terminal import format_json


def command(
    names: Annotated[
        list[str] | None,
        Argument(metavar="[NAME|FILE...]", help="Print this target, or Timeloop's architecture, as a file to edit."),
    ] = None,
    schema: Annotated[
        str | None, Option(metavar="target|mapping", help="Print that kind of file's JSON Schema.")
    ] = None,
    measure: Annotated[bool, Option("--measure", help="Measure the host, which takes a few seconds.")] = False,
    as_json: Json = False,
) -> None:
    """List the built-in targets, or print one."""
    from tilewright.hardware.load import FAMILIES, builtin_names, load_target, target_text
    from tilewright.hardware.target_file import describe_target
    from tilewright.hardware.target_schema import TargetFile

    name = " ".join(names) if names else None
    if schema is not None and name is not None:
        raise TilewrightError(f"a schema is for every target, not for {name!r}", "--schema", "Give one of the two.")
    if measure and (name or "").lower() != "host":
        remedy = "Run `tilewright targets host --measure` on the machine itself."
        raise TilewrightError("only the host can be measured", "--measure", remedy)
    if measure:
        from tilewright.toolchain.measure import measure_host

        measured = measure_host(load_target("host"))
        print(format_json(describe_target(measured)) if as_json else target_text(measured).rstrip())
    elif schema is not None:
        from tilewright.frontend.mapping.file import MappingFile

        model = TargetFile if choice("--schema", schema, ("target", "mapping")) == "target" else MappingFile
        print(format_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **model.model_json_schema()}))
    elif names:
        from tilewright.frontend.study import target_from

        given = target_from(names)
        print(format_json(describe_target(load_target(given))) if as_json else printable(target_text(given).rstrip()))
    elif as_json:
        print(format_json([describe_target(load_target(builtin)) for builtin in builtin_names()]))
    else:
        width = max(map(len, builtin_names()))
        for target in sorted(map(load_target, builtin_names()), key=lambda target: target.toolchain is None):
            print(f"{target.name:<{width}}  {target.description}{'' if target.toolchain else ' Simulated only.'}")
        for family, members in FAMILIES.items():
            print(f"{family:<{width}}  One library for {', '.join(members)}, which chooses at run time.")
