"""`tilewright map`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from tilewright.cli.files import write
from tilewright.cli.options import Json, with_options
from tilewright.cli.studies import Effort, Explain, FromScratch, Fusion, Html, ObjectiveName, StudyOptions, report_of
from tilewright.core.choices import choice
from tilewright.core.diagnostics import notice, printable
from tilewright.report.terminal import format_json

LONGEST_SHOWN = 80
"""Lines of a mapping that is also saved."""


@with_options
def command(
    options: StudyOptions,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="Save the mapping here.")] = None,
    objective: ObjectiveName = None,
    effort: Effort = 1,
    fusion: Fusion = True,
    from_scratch: FromScratch = False,
    explain: Explain = False,
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Search for the best mapping of a workload onto a target."""
    from tilewright.api.studies import OBJECTIVES, check_search_options, goal_for, machine_for, needs_search, solve
    from tilewright.frontend.mapping.file import describe_mapping, format_mapping
    from tilewright.hardware.load import builtin_names, load_target
    from tilewright.report.simulation import format_simulation

    aim = None if objective is None else choice("--objective", objective, OBJECTIVES)
    study = options.study([output, html], not from_scratch)
    check_search_options([study], aim, fusion)
    if not needs_search(study):
        notice("The files give a whole mapping, so it is only costed. Pass --from-scratch to search for a better one.")
    goal = goal_for(study, aim, options.rule, effort)
    mapped = solve(study, machine_for(study.target, options.threads), goal, fusion)
    name = study.target.name
    builtin = name if name in builtin_names() and load_target(name) == study.target else None
    text = format_mapping(mapped.mapping, builtin, study.workload_section)
    found = {"objective": goal.objective, "candidates": mapped.candidates, "mapping": describe_mapping(mapped.mapping)}
    report = report_of(study, mapped, explain, html, **found)
    if output is not None:
        write(output, text)
    if as_json:
        print(format_json(report))
        return
    parts = [text.strip()] if output is None or text.count("\n") <= LONGEST_SHOWN else []
    last = f"The best of {mapped.candidates:,} candidates for {goal.objective}." if mapped.candidates else ""
    last += f" Written to {output}" if output is not None else ""
    print(printable("\n\n".join(filter(None, [*parts, format_simulation(report), last.strip()]))))
