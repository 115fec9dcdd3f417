"""The designs of a sweep: each target with each combination of the settings. They are made only when asked for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tilewright.api.studies import machine_for
from tilewright.api.sweep.points import DOCS, Point
from tilewright.api.sweep.settings import Variants
from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.study import Study

MAX_POINTS = 100_000

Design = tuple[int, ...]
"""Which target, and then which value of each setting."""


class Designs:
    """`studies` has each target's workloads by name, and `point` makes a point of a name, settings and a study."""

    def __init__(
        self,
        studies: Mapping[str | None, Mapping[str, Study]],
        settings: Mapping[str, list[str]],
        point: Callable[[str, dict[str, str], Study], Point],
        max_area: float | None = None,
    ) -> None:
        self._studies, self._point, self.max_area = studies, point, max_area
        self._sources, self.settings = list(studies), settings
        self._variants = {(x, name): Variants(y.target, x) for x, own in studies.items() for name, y in own.items()}
        self._points: dict[Design, list[Point]] = {}
        self.shape = len(studies), *map(len, settings.values())
        self.count = math.prod(self.shape)
        origin = (0,) * len(self.shape)
        lines = (
            (x, *origin[1:p], v, *origin[p + 1 :])
            for x in range(len(studies))
            for p in range(1, len(origin))
            for v in range(self.shape[p])
        )
        corners = ((x, *origin[1:]) for x in range(len(studies)))
        self.sample = [point for design in dict.fromkeys((*corners, *lines)) for point in self.points(design)]
        """Every value of every setting is in one of these, so they show a mistake before any work is done."""
        for each in self.sample if max_area is not None else ():
            if machine_for(each.study.target, each.threads).area is None:
                remedy = "Give its levels and its arithmetic an 'area', or add Timeloop's ART file."
                raise TilewrightError(f"{each.study.target.name} has no figures for area", "--max-area", remedy, DOCS)

    def points(self, design: Design) -> list[Point]:
        """One for each workload."""
        if design not in self._points:
            source = self._sources[design[0]]
            chosen = {name: values[p] for (name, values), p in zip(self.settings.items(), design[1:], strict=True)}
            shown = {"target": source, **chosen} if source and len(self._sources) > 1 else chosen
            self._points[design] = [
                self._point(name, shown, replace(study, target=self._variants[source, name].target(chosen)))
                for name, study in self._studies[source].items()
            ]
        return self._points[design]

    def area(self, design: Design) -> float:
        return max(machine_for(point.study.target, point.threads).area or 0 for point in self.points(design))

    def fits(self, design: Design) -> bool:
        return self.max_area is None or self.area(design) <= self.max_area * (1 + 1e-12)

    def every(self) -> Iterator[Design]:
        if self.count > MAX_POINTS:
            remedy = "Vary less, or search among them with --budget."
            raise TilewrightError(f"the sweep is over the limit of {MAX_POINTS:,} points", "--vary", remedy, DOCS)
        return itertools.product(*map(range, self.shape))

    def too_large(self, smallest: Design) -> TilewrightError:
        what = f"no design was found within {self.max_area:g} mm2. The smallest takes {self.area(smallest):.4g} mm2"
        return TilewrightError(what, "--max-area", "Allow more, or add smaller values to --vary.", DOCS)
