"""`tilewright dependences`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.api.sources import Kind
from tilewright.cli.options import Json, SourceOptions, with_options
from tilewright.core.diagnostics import TilewrightError
from tilewright.report.terminal import format_json

if TYPE_CHECKING:
    from tilewright.api.nest import LoopNest


def read_nest(options: SourceOptions) -> LoopNest:
    from tilewright.api.nest import LoopNest
    from tilewright.frontend.nest import example_inputs

    if options.kind is Kind.C:
        examples = example_inputs(options.shapes, dict.fromkeys(options.shapes, "float64"))
        return LoopNest(options.model, examples, options.consts, **options.preprocessor)
    if options.kind is not Kind.NEST:
        raise TilewrightError("is not a loop nest", options.model, "Name it as file.py:function, or give a C file.")
    return LoopNest(options.model, example_inputs(options.shapes, options.dtypes), options.consts)


@with_options
def command(options: SourceOptions, as_json: Json = False) -> None:
    """List a loop nest's statements and dependences."""
    nest = read_nest(options)
    if as_json:
        print(format_json({"format_version": 1, "statements": nest.statements(), "dependences": nest.dependences()}))
    else:
        print(nest)
