"""`tilewright cmake`."""

from __future__ import annotations

from pathlib import Path

import tilewright
from tilewright.cli.files import files_read
from tilewright.cli.options import ModelOptions, with_options
from tilewright.core.diagnostics import TilewrightError


@with_options
def command(options: ModelOptions) -> None:
    """Print the rules that tilewright_add_model includes in a CMake build."""
    from tilewright.codegen.cmake import Library, rules_ahead_of_compiling

    request = options.request()
    how = request.options
    if how.target.gpu:
        remedy = "Run `tilewright compile`, and include its output with add_subdirectory."
        raise TilewrightError("tilewright_add_model does not build for a GPU", "--target", remedy)
    library = Library(request.name, how.targets, how.float_mode == "exact", how.threads > 1, bool(how.external_weights))
    reads = dict.fromkeys(Path(path).absolute().as_posix() for path in files_read(options.sources))
    # The version is there so that an upgrade generates the model again.
    print(f"# Written by Tilewright {tilewright.__version__}.\n{rules_ahead_of_compiling(library, reads)}", end="")
