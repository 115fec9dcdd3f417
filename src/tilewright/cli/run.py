"""`tilewright run`."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path
from typing import Annotated

from typer import Option

from tilewright.cli.options import InputFiles, Json, ModelOptions, check_destinations, with_options
from tilewright.core.diagnostics import TilewrightError


@with_options
def command(
    options: ModelOptions,
    files: InputFiles = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz.")] = None,
    as_json: Json = False,
) -> None:
    """Build a model and run it on your inputs."""
    import numpy as np

    from tilewright.core.dtypes import format_shape
    from tilewright.report.terminal import format_json, format_table
    from tilewright.toolchain.files import write_atomically

    check_destinations([output], [*options.sources, *(files or ())])
    samples, arrangement = options.samples(files or ())
    model = options.compile(samples[0])
    if not files and (needed := [port.name for port in model.interface.inputs]):
        remedy = "Pass --input FILE.npz. `validate` and `bench` can make up random inputs."
        raise TilewrightError(f"there are no values for {', '.join(map(repr, needed))}", remedy=remedy)
    runs = [model.run(sample) for sample in samples]
    results = runs[0]
    if arrangement != "one":
        if any(run[name].shape != results[name].shape for run in runs for name in results):
            raise TilewrightError("the samples give outputs of different sizes", remedy="Run them one at a time.")
        joined = {name for name, array in results.items() if arrangement == "joined" and array.ndim}
        results = {
            name: (np.concatenate if name in joined else np.stack)([run[name] for run in runs]) for name in results
        }
    if output:
        # Not numpy.savez, whose own keywords an output may be named after.
        with zipfile.ZipFile(contents := io.BytesIO(), "w") as archive:
            for name, array in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
        write_atomically(Path(output), contents.getvalue())
    if as_json:
        described = {name: {"dtype": str(x.dtype), "shape": list(x.shape)} for name, x in results.items()}
        values = {name: {} if output else {"values": x.tolist()} for name, x in results.items()}
        print(format_json({"outputs": {name: described[name] | values[name] for name in results}}))
        return
    rows = [
        (
            name,
            str(x.dtype),
            format_shape(x.shape),
            " ".join(f"{v:.5g}" for v in x.reshape(-1)[:4].tolist()) + " ..." * (x.size > 4),
        )
        for name, x in results.items()
    ]
    print(format_table(("output", "type", "shape", "values"), rows))
