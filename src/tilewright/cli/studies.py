"""The options that `simulate`, `map` and `explore` share, and how their results are printed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tilewright.cli.files import check_destinations, write
from tilewright.cli.options import Defines, IncludeDirs, PinOptions, Repeated
from tilewright.cli.values import assignments
from tilewright.core.choices import choice
from tilewright.core.diagnostics import TilewrightError

if TYPE_CHECKING:
    from tilewright.api.studies import Pins
    from tilewright.frontend.study import Study
    from tilewright.plan.mapping import CostedMapping

Explain = Annotated[bool, Option("--explain", help="Show how each count comes about.")]
Html = Annotated[str | None, Option(metavar="FILE", help="Also write the result as a web page.")]
ObjectiveName = Annotated[
    str | None,
    Option(
        "--objective",
        metavar="latency|energy|edp",
        help="edp is the product of the two. By default, that of a mapper section, or else latency.",
    ),
]
Effort = Annotated[float, Option(metavar="X", help="Search X times as long.")]
Fusion = Annotated[bool, Option("--fusion/--no-fusion", help="Whether statements may be fused.")]
FromScratch = Annotated[bool, Option("--from-scratch", help="Ignore any mapping in the files.")]


@dataclass(frozen=True)
class StudyOptions(PinOptions):
    files: Annotated[
        list[str],
        Argument(
            metavar="FILE...",
            help="A model (.onnx, file.py:function, file.c), and our, Timeloop's or TileFlow's files.",
        ),
    ]
    targets: Annotated[
        Repeated, Option("--target", metavar="NAME|FILE", help="See `tilewright targets`. `explore` compares several.")
    ] = None
    threads: Annotated[int, Option(metavar="N", help="The cores of a processor that may be used.")] = 1
    counting: Annotated[
        str | None, Option(metavar="exact|timeloop", help="By default, that of the files' own tool.")
    ] = None
    shape: Annotated[Repeated, Option(metavar="NAME=1x3x224x224", help="Pin an input's shape.")] = None
    dim: Annotated[Repeated, Option(metavar="NAME=N", help="Set a dimension or a macro.")] = None
    const: Annotated[Repeated, Option(metavar="NAME=VALUE", help="Freeze an input to a value.")] = None
    dtype: Annotated[Repeated, Option(metavar="NAME=TYPE", help="An argument's type in a loop nest.")] = None
    quantize: Annotated[str | None, Option(metavar="int8|fx8|fx16|fx32", help="Map a model in integers.")] = None
    calibration: Annotated[str | None, Option(metavar="FILE", help="Samples for --quantize.")] = None
    samples: Annotated[str | None, Option(metavar="FILE", help="Inputs on which to measure a model's densities.")] = (
        None
    )
    density: Annotated[Repeated, Option(metavar="NAME=SHARE", help="The share of a tensor that is not 0.")] = None
    define: Defines = None
    include: IncludeDirs = None

    @property
    def target(self) -> str | None:
        if len(set(self.targets or ())) > 1:
            raise TilewrightError("is given twice", "--target", "To compare targets, use `tilewright explore`.")
        return self.targets[0] if self.targets else None

    @property
    def pins(self) -> Pins:
        from tilewright.api.studies import Pins

        pins = Pins(self.shapes, self.dims, self.consts, self.dtypes, self.quantize, self.calibration)
        densities = assignments("--density", self.density, "weights=0.25", str)
        return replace(pins, samples=self.samples, densities=densities, **self.preprocessor)

    @property
    def rule(self) -> Any:
        return None if self.counting is None else choice("--counting", self.counting, ("exact", "timeloop"))

    def study(self, destinations: Sequence[str | None], with_mapping: bool = True) -> Study:
        """Reads the files, once it is known that the command's `destinations` are none of them."""
        from tilewright.api.studies import check_threads, load_study

        check_destinations(destinations, [*self.files, self.target, self.calibration, self.samples])
        study = load_study(self.files, self.target, self.pins, with_mapping)
        check_threads([study.target], self.threads)
        return study


def report_of(study: Study, mapped: CostedMapping, explain: bool, html: str | None, **more: Any) -> dict[str, Any]:
    from tilewright.choose.mapper.bounds import lower_bound
    from tilewright.report.simulation import describe_simulation

    bound = lower_bound(study.workload, mapped.simulation.machine)
    report = describe_simulation(study.workload.name, mapped.simulation, bound, explain) | more
    if html is not None:
        from tilewright.report.html import render_page
        from tilewright.tree.printer import format_function

        write(html, render_page(report, {}, {"mapping": format_function(mapped.function)}))
    return report
