"""`tilewright run`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

from tilewright.cli.files import check_destinations, write
from tilewright.cli.options import InputFiles, Json, ModelOptions, with_options
from tilewright.report.terminal import format_json, format_table

if TYPE_CHECKING:
    from tilewright.core.dtypes import Array

SHOWN_VALUES = 4


@with_options
def command(
    options: ModelOptions,
    files: InputFiles = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="Save as .npz, or one output as .npy, .csv or .pb.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**64 - 1, metavar="N", help="Decides a model's random numbers.")] = 0,
    as_json: Json = False,
) -> None:
    """Build a model and run it on your inputs."""
    from tilewright.api.batches import run_all
    from tilewright.api.outputs import check_format, encode_outputs
    from tilewright.core.dtypes import format_shape

    check_destinations([output], [*options.sources, *(files or ())])
    if output:
        check_format(output)
    runs = options.runs(files or ())
    model = options.compile(runs.samples[0])
    results = run_all(model, options.model, runs, options.consts, seed)
    if output:
        write(output, encode_outputs(output, results))
    if as_json:
        described = {name: {"dtype": str(x.dtype), "shape": list(x.shape)} for name, x in results.items()}
        values = {name: {} if output else {"values": x.tolist()} for name, x in results.items()}
        print(format_json({"outputs": {name: described[name] | values[name] for name in results}}))
        return
    rows = [(name, str(x.dtype), format_shape(x.shape), _first_values(x)) for name, x in results.items()]
    print(format_table(("output", "type", "shape", "values"), rows))


def _first_values(array: Array) -> str:
    shown = [f"{x:.5g}" if isinstance(x, float) else repr(x) for x in array.reshape(-1)[:SHOWN_VALUES].tolist()]
    return " ".join([*shown, "..."] if array.size > SHOWN_VALUES else shown)
