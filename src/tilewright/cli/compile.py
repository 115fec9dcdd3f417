"""`tilewright compile`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from tilewright.cli.options import Json, ModelOptions, with_options
from tilewright.core.diagnostics import TilewrightError
from tilewright.report.terminal import format_json


@with_options
def command(
    options: ModelOptions,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The folder for the C++ project.")],
    emit: Annotated[str, Option(metavar="cpp|asm|bin", help="Go on to assembly, or to a program too.")] = "cpp",
    as_json: Json = False,
) -> None:
    """Write a model as a C++ project, and on request as assembly and a program."""
    from tilewright.report.overview import format_overview

    model = options.compile()
    is_built = emit.lower() != "cpp" or options.tune is not None or options.tuning is not None
    if options.cxx and not is_built and "flash_bytes" not in model.report:
        remedy = "Add --emit asm or --emit bin, or set CXX for CMake."
        raise TilewrightError("nothing is built, so no compiler is used", "--cxx", remedy)
    model.save(output, emit.lower())
    print(format_json(model.report) if as_json else f"{format_overview(model.report)}\nWritten to {output}")
