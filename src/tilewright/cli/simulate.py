"""`tilewright simulate`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from tilewright.cli.options import Json, with_options
from tilewright.cli.studies import Explain, Html, StudyOptions, report_of
from tilewright.core.diagnostics import TilewrightError, notice, printable
from tilewright.report.terminal import format_json


@with_options
def command(
    options: StudyOptions,
    explain: Explain = False,
    tree: Annotated[bool, Option("--tree", help="Also print the loops that are costed.")] = False,
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Predict the traffic, cycles and energy of a given mapping."""
    from tilewright.api.studies import goal_for, machine_for, solve
    from tilewright.kernel.mapping import has_unknowns
    from tilewright.report.simulation import format_simulation
    from tilewright.tree.printer import format_function

    study = options.study([html])
    if study.mapping is None:
        raise TilewrightError("none of the files has a mapping", remedy="Add one, or find one with `tilewright map`.")
    if has_unknowns(study.mapping):
        notice("The mapping has unknown factors. They get the values that take the fewest cycles.")
    mapped = solve(study, machine_for(study.target, options.threads), goal_for(study, "latency", counting=options.rule))
    loops = {"tree": format_function(mapped.function)} if tree or explain else {}
    report = report_of(study, mapped, explain, html, **loops)
    print(format_json(report) if as_json else printable("\n\n".join([*loops.values(), format_simulation(report)])))
