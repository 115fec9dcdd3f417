"""`tilewright explore`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from tilewright.cli.options import Json, with_options
from tilewright.cli.studies import Effort, FromScratch, Fusion, ObjectiveName, StudyOptions
from tilewright.cli.values import quantity
from tilewright.core.choices import choice
from tilewright.core.diagnostics import TilewrightError, notice, printable
from tilewright.report.terminal import format_json, format_table

MAX_JOBS = 256
MAX_BUDGET = 5000
MOST_SHOWN = 24
"""Points. Of more, only the front is printed."""


@with_options
def command(
    options: StudyOptions,
    vary: Annotated[
        list[str] | None, Option(metavar="LEVEL.KEY=A,B", help="A key of the target, and the values to try.")
    ] = None,
    output: Annotated[
        str, Option("--output", "-o", metavar="DIR", help="For the results. Run again to resume.")
    ] = "sweep",
    objective: ObjectiveName = None,
    effort: Effort = 1,
    fusion: Fusion = True,
    from_scratch: FromScratch = False,
    axes: Annotated[str | None, Option(metavar="X,Y", help="The two columns of the Pareto front.")] = None,
    budget: Annotated[int | None, Option(metavar="N", help="Search for the best design, and map only N.")] = None,
    max_area: Annotated[str | None, Option(metavar="AREA", help="Leave out larger designs, as in 5mm2.")] = None,
    jobs: Annotated[int | None, Option(metavar="N", help="Local processes. By default, one for each core.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster instead.")] = None,
    as_json: Json = False,
) -> None:
    """Map workloads onto targets and their variants, and show the Pareto front."""
    from tilewright.api.studies import OBJECTIVES, check_search_options, check_threads, goal_for
    from tilewright.api.sweep.designs import Designs
    from tilewright.api.sweep.folder import PAGE, PLOT, TABLE
    from tilewright.api.sweep.points import MEASURES, Point, load_studies
    from tilewright.api.sweep.run import run_sweep
    from tilewright.api.sweep.settings import parse_settings
    from tilewright.api.values import whole_number
    from tilewright.hardware.cores import usable_cores
    from tilewright.hardware.units import parse_area

    aim = None if objective is None else choice("--objective", objective, OBJECTIVES)
    settings = parse_settings(vary or ())
    if jobs is not None and scheduler is not None:
        raise TilewrightError("a cluster has its own number of workers", "--jobs", "Give --jobs or --scheduler.")
    jobs = usable_cores() if jobs is None else whole_number("--jobs", jobs, 1, MAX_JOBS)
    budget = None if budget is None else whole_number("--budget", budget, 1, MAX_BUDGET)
    sources: list[str | None] = [*dict.fromkeys(options.targets or ())] or [None]
    designs = Designs(
        {source: load_studies(options.files, source, options.pins, not from_scratch) for source in sources},
        settings,
        lambda name, chosen, study: Point(
            name, chosen, study, goal_for(study, aim, options.rule, effort), options.threads, fusion
        ),
        quantity("--max-area", max_area, parse_area),
    )
    points = designs.sample
    check_threads([point.study.target for point in points], options.threads)
    # The objective also chooses an axis of the front.
    check_search_options([point.study for point in points], None, fusion)
    folder, wanted = Path(output), None if axes is None else axes.split(",")
    rows, front = run_sweep(designs, folder, wanted, jobs, scheduler, budget)
    failed = [row for row in rows if row["error"]]
    if len(failed) == len(rows):
        raise TilewrightError(f"every point failed, the first because {failed[0]['error']}", folder / TABLE)
    if failed:
        notice(f"{len(failed)} of {len(rows)} points failed. {folder / TABLE} has the reasons.")
    if as_json:
        print(format_json({"format_version": 1, "axes": front, "points": rows}))
        return
    known = [name for name in ("energy_pj", "area_mm2") if all(row[name] for row in rows if not row["error"])]
    columns = list(dict.fromkeys(["workload", *points[0].settings, *front, "cycles", *known, "bottleneck"]))
    best, done = [row for row in rows if row["pareto"]], [row for row in rows if not row["error"]]
    shown = done if len(done) <= MOST_SHOWN else best
    cells = [[*(_cell(row[name]) for name in columns), "*" if row["pareto"] else ""] for row in shown]
    table = format_table([*columns, "front"], cells, range(1, len(columns) - 1))
    title = f"Predicted. The Pareto front of {front[0]} and {front[1]} has {len(best)} of {len(rows)} points."
    lines, measure = [title, table], MEASURES[points[0].goal.objective]
    for name in dict.fromkeys(row["workload"] for row in done) if points[0].settings else ():
        least = min((row for row in done if row["workload"] == name), key=lambda row: row[measure])
        lines.append(f"The least {measure} for {name}: {' '.join(f'{x}={least[x]}' for x in points[0].settings)}")
    print(printable("\n".join([*lines, f"Written to {folder / PAGE}, {folder / TABLE} and {folder / PLOT}"])))


def _cell(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
