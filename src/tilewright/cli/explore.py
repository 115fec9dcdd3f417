"""`tilewright explore`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from tilewright.cli.options import Json, with_options
from tilewright.cli.studies import Effort, FromScratch, Fusion, ObjectiveName, StudyOptions
from tilewright.core.choices import choice
from tilewright.core.diagnostics import TilewrightError, notice, printable

MAX_JOBS = 256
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
    jobs: Annotated[int | None, Option(metavar="N", help="Local processes. By default, one for each core.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster instead.")] = None,
    as_json: Json = False,
) -> None:
    """Map workloads onto targets and their variants, and show the Pareto front."""
    from tilewright.api.studies import OBJECTIVES, check_search_options, check_threads, goal_for
    from tilewright.api.sweep.folder import PLOT, TABLE
    from tilewright.api.sweep.points import Point, load_studies, parse_settings, variants
    from tilewright.api.sweep.run import run_sweep
    from tilewright.hardware.load import load_target
    from tilewright.report.terminal import format_json, format_table

    aim = None if objective is None else choice("--objective", objective, OBJECTIVES)
    settings = parse_settings(vary or ())
    if jobs is not None and scheduler is not None:
        raise TilewrightError("a cluster has its own number of workers", "--jobs", "Give --jobs or --scheduler.")
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise TilewrightError(f"{jobs} is not from 1 up to the limit of {MAX_JOBS}", "--jobs")
    sources: list[str | None] = [*dict.fromkeys(options.targets or ())] or [None]
    points = [
        Point(
            name,
            {"target": source, **chosen} if source and len(sources) > 1 else chosen,
            replace(study, target=target),
            goal_for(study, aim, options.rule, effort),
            options.threads,
            fusion,
        )
        for source in sources
        for name, study in load_studies(options.files, source, options.pins, not from_scratch).items()
        for chosen, target in variants(study.target, source, settings)
    ]
    check_threads([point.study.target for point in points], options.threads)
    # The objective also chooses an axis of the front.
    check_search_options([point.study for point in points], None, fusion)
    folder, wanted = Path(output), None if axes is None else axes.split(",")
    rows, front = run_sweep(points, folder, wanted, jobs or load_target("host").cores, scheduler)
    failed = [row for row in rows if row["error"]]
    if len(failed) == len(rows):
        raise TilewrightError(f"every point failed, the first because {failed[0]['error']}", folder / TABLE)
    if failed:
        notice(f"{len(failed)} of {len(rows)} points failed. {folder / TABLE} has the reasons.")
    if as_json:
        print(format_json({"format_version": 1, "axes": front, "points": rows}))
        return
    energy = ["energy_pj"] if all(row["energy_pj"] for row in rows if not row["error"]) else []
    columns = list(dict.fromkeys(["workload", *points[0].settings, *front, "cycles", *energy, "bottleneck"]))
    best, done = [row for row in rows if row["pareto"]], [row for row in rows if not row["error"]]
    shown = done if len(done) <= MOST_SHOWN else best
    cells = [[*(_cell(row[name]) for name in columns), "*" if row["pareto"] else ""] for row in shown]
    table = format_table([*columns, "front"], cells, range(1, len(columns) - 1))
    title = f"Predicted. The Pareto front of {front[0]} and {front[1]} has {len(best)} of {len(rows)} points."
    print(printable(f"{title}\n{table}\nWritten to {folder / TABLE} and {folder / PLOT}"))


def _cell(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
