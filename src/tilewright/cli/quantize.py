"""`tilewright quantize`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tilewright.api.sources import Kind, refuse_inapplicable
from tilewright.cli.files import check_destinations, write
from tilewright.cli.options import CalibrationMethod, IntegerIo, Json, MinSnr, Precisions, SourceOptions, with_options
from tilewright.cli.values import assignments
from tilewright.core.diagnostics import TilewrightError, without_notices
from tilewright.report.terminal import format_json, format_table

if TYPE_CHECKING:
    from tilewright.frontend.onnx.reader import Source
    from tilewright.graph.nodes import Graph

FORMAT_VERSION = 1


@with_options
def command(
    options: SourceOptions,
    calibration: Annotated[str, Option(metavar="FILE", help="Samples: an .npz file, or a folder of .npy files.")],
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The QDQ model to write.")],
    calibration_method: CalibrationMethod = None,
    precision: Precisions = None,
    min_snr: MinSnr = None,
    integer_io: IntegerIo = False,
    report: Annotated[str | None, Option(metavar="FILE", help="Also save the error report, as JSON.")] = None,
    as_json: Json = False,
) -> None:
    """Write a model as a standard int8 QDQ model, and report the error."""
    from tilewright.frontend.custom import custom_importers
    from tilewright.frontend.limits import MAX_FILE_BYTES, over_limit
    from tilewright.frontend.onnx.importer import import_model
    from tilewright.pipeline import optimize
    from tilewright.qdq.export import export_qdq
    from tilewright.qdq.ports import to_integer_ports
    from tilewright.quantize.options import QuantizeOptions

    refuse_inapplicable(options.kind, {"quantize": "int8"})
    if options.kind is Kind.TFLITE:
        remedy = "Quantize a float .tflite file as you compile it: `compile --quantize int8 --calibration FILE`."
        raise TilewrightError("`quantize` writes ONNX, so it takes only an ONNX model", options.model, remedy)
    overrides = assignments("--precision", precision, "conv1=fx16", str)
    chosen = QuantizeOptions.checked("int8", calibration_method, overrides, min_snr)
    check_destinations([output, report], [*options.sources, calibration])

    def load(source: Source) -> Graph:
        # The user's file is imported first, and its notices are not repeated for each variant of it.
        with contextlib.nullcontext() if source is options.model else without_notices():
            custom = custom_importers(options.operators)
            return import_model(source, shapes=options.shapes, dims=options.dims, consts=options.consts, custom=custom)

    model, errors = export_qdq(options.model, chosen, calibration, load, optimize)
    errors["integer_io"] = to_integer_ports(model) if integer_io else []
    if (size := model.ByteSize()) > MAX_FILE_BYTES:
        raise over_limit(f"a quantized model of {size:,} bytes", MAX_FILE_BYTES, "bytes")
    text = format_json({"format_version": FORMAT_VERSION, **errors})
    write(output, model.SerializeToString())
    if report is not None:
        write(report, f"{text}\n")
    print(text if as_json else _format_errors(errors))


def _format_errors(errors: Mapping[str, Any]) -> str:
    rows = [
        (x["name"], x["format"], f"{x['snr_db']:.1f}", f"{x['rounding_snr_db']:.1f}", f"{x['saturated']:.3%}")
        for x in errors["layers"]
    ]
    lines = [format_table(("layer", "format", "SNR dB", "rounding alone", "saturated"), rows, (2, 3, 4)), ""]
    if errors["worst"]:
        lines += ["The worst rounding is after:", *(f"  {name!r}" for name in errors["worst"])]
    lines += [f"Left {name!r} in float, since one scale would lose its small values" for name in errors["unrounded"]]
    lines += [f"Widened {name!r} to {precision}" for name, precision in errors["widened"].items()]
    for output in errors["outputs"]:
        parts = output.get("parts", ())
        lines.append(f"Output {output['name']!r}: {output['snr_db']:.1f} dB{' in its worst part' if parts else ''}")
        for part in parts:
            lines.append(f"  {part['elements']:,} of its values, up to {part['largest']:.3g}: {part['snr_db']:.1f} dB")
    lines += [
        f"{x['name']!r} is {x['dtype']}: value = (integer - zero point) * scale, "
        f"with zero point {x['zero_point']} and scale {x['scale']:.9g}"
        for x in errors["integer_io"]
    ]
    lines.append(
        f"Measured on {errors['measured_samples']} of the {errors['calibration_samples']} calibration samples."
    )
    return "\n".join(lines)
