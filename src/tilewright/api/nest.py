"""`tw.LoopNest`: a look at a nest's statements, dependences and schedules, without compiling it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.api.c_nests import c_function
from tilewright.api.sources import Kind, kind_of, refuse_inapplicable
from tilewright.api.values import by_name
from tilewright.choose.nest import nest_steps, with_steps
from tilewright.choose.polyhedral.slices import take_slice
from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.nest import import_nest, load_nest
from tilewright.hardware.load import load_target
from tilewright.report.iteration_space import draw_slice
from tilewright.report.terminal import format_table
from tilewright.steps.polyhedral.dependences import direct_dependences
from tilewright.steps.polyhedral.directed import keeps_statements
from tilewright.steps.polyhedral.model import statements_of
from tilewright.steps.reschedule import Reschedule
from tilewright.steps.schedule import Automatic, Schedule
from tilewright.tree.polyhedra import limited_effort


class LoopNest:
    """Takes a function, `file.py:function` or a C file, with the other arguments as for `tw.compile`.

    Printing it lists its statements and their dependences.
    """

    def __init__(
        self,
        source: Any,
        inputs: Mapping[str, Any] | None = None,
        consts: Mapping[str, Any] | None = None,
        *,
        defines: Mapping[str, object] | None = None,
        include_dirs: Sequence[str] = (),
    ) -> None:
        inputs, consts = by_name("inputs", inputs), by_name("consts", consts)
        refuse_inapplicable(kind_of(source, Kind.NEST), {"defines": defines, "include_dirs": include_dirs})
        if kind_of(source) is Kind.C:
            self._function = c_function(source, inputs, consts, defines, include_dirs)
            return
        source = load_nest(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
        self._function = import_nest(source, inputs, consts)

    def statements(self) -> list[dict[str, Any]]:
        """The `label`, source `line`, enclosing `loops` and `text` of each."""
        return [
            {
                "label": statement.node.label,
                "line": statement.node.origin[0].line,
                "loops": list(statement.space.variables),
                "text": statement.text,
            }
            for statement in statements_of(self._function)
        ]

    def dependences(self) -> list[dict[str, Any]]:
        """The `kind`, `array`, `source` and `sink` of each direct dependence, and its `distances` in `loops`."""
        with limited_effort(f"finding the dependences of {self._function.name}"):
            found = [(x, x.distances()) for x in direct_dependences(statements_of(self._function))]
        return [
            {
                "kind": dependence.kind,
                "array": dependence.array,
                "source": dependence.source.node.label,
                "sink": dependence.sink.node.label,
                "loops": list(dependence.loops),
                "distances": [list(distance) for distance in distances],
            }
            for dependence, distances in found
        ]

    def picture(
        self,
        schedule: Schedule | str = "auto",
        axes: Sequence[str] = (),
        at: Mapping[str, int] | None = None,
        target: Any = "host",
        threads: int = 1,
    ) -> str:
        """SVG of the iterations of the two loops `axes`, before and after `schedule`.

        `at` holds other loops and run-time integers at a value, and for an axis says where the picture starts.
        """
        if not isinstance(at, Mapping | None) or not all(type(x) is int for x in (threads, *(at or {}).values())):
            raise TilewrightError("threads, and the values in `at`, must be whole numbers")
        given = nest_steps(schedule, self._function)
        steps = [x for x in given if keeps_statements(x) or isinstance(x, Automatic | Reschedule)]
        scheduled = with_steps(self._function, load_target(target), max(threads, 1), steps).function
        view = take_slice(self._function, scheduled, axes, at or {})
        return draw_slice(view, self._function.name, ".".join(map(str, steps)) or "none")

    def __str__(self) -> str:
        def vector(entries: Sequence[object]) -> str:
            return f"({', '.join(map(str, entries))})"

        statements = [(x["label"], str(x["line"]), vector(x["loops"]), x["text"]) for x in self.statements()]
        dependences = [
            (x["kind"], x["array"], x["source"], x["sink"], vector(x["loops"]), " ".join(map(vector, x["distances"])))
            for x in self.dependences()
        ]
        header = ("dependence", "on", "from", "to", "loops", "distances")
        lower = format_table(header, dependences) if dependences else "No iteration depends on another."
        return f"{format_table(('statement', 'line', 'loops', 'computes'), statements)}\n\n{lower}"
