"""`tilewright picture`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from tilewright.cli.dependences import read_nest
from tilewright.cli.files import check_destinations, write
from tilewright.cli.options import SourceOptions, with_options
from tilewright.cli.values import assignments


@with_options
def command(
    options: SourceOptions,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.svg", help="Where to write the picture.")],
    schedule: Annotated[str, Option(metavar="auto|none|STEPS", help="Such as 'tile(i=4, j=8)'.")] = "auto",
    axes: Annotated[str, Option(metavar="OUTER,INNER", help="The two loops to draw.")] = "",
    at: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="Hold another loop or an integer at a value.")
    ] = None,
    target: Annotated[str, Option(metavar="NAME|FILE", help="For the automatic schedule.")] = "host",
    threads: Annotated[int, Option(metavar="N", min=1, max=1024, help="For the automatic schedule.")] = 1,
) -> None:
    """Draw a loop nest's iterations, dependences and tiles."""
    check_destinations([output], [*options.sources, target])
    fixed, loops = assignments("--at", at, "k=3", int), axes.replace(",", " ").split()
    write(output, read_nest(options).picture(schedule, loops, fixed, target, threads))
