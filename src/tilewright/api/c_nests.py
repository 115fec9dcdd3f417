"""A C file as the source of a compiled model: its arguments, and the original code as a reference."""

from __future__ import annotations

import ctypes
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.api.nest_arguments import NestArguments
from tilewright.api.sources import split_function
from tilewright.codegen.c_dialect import C
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Shape
from tilewright.core.sizes import Dimension, size
from tilewright.frontend.c.clang import descendants, parts, place, read_c
from tilewright.frontend.c.fixed import FixedNest, fixed_nest, region_of
from tilewright.frontend.c.regions import Region
from tilewright.toolchain.compilers import find_compiler
from tilewright.tree.nodes import Function


def load_c(source: Any, defines: Mapping[str, object] | None, include_dirs: Sequence[Any] | None) -> Region:
    path, name = split_function(source)
    return region_of(read_c(path, defines, include_dirs or ()), name)


def c_function(
    source: Any,
    inputs: Mapping[str, Any] | None,
    consts: Mapping[str, Any] | None,
    defines: Mapping[str, object] | None,
    include_dirs: Sequence[Any] | None,
    shapes: Mapping[str, Shape] | None = None,
) -> Function:
    """The tree of `file.c` or `file.c:function`, for the commands that only analyse it."""
    return fixed_nest(load_c(source, defines, include_dirs), inputs or {}, consts or {}, shapes or {}).function


def c_sizes(dims: Mapping[str, Any], typical: Mapping[str, int]) -> tuple[dict[str, int], dict[str, Dimension]]:
    """The integers that `dims` pins, and those that it gives a range."""
    ranged = {}
    for name, pin in dims.items():
        low, high, *rest = (*pin, None, None)[: max(len(pin), 2)] if isinstance(pin, tuple) else (pin, pin)
        if rest or type(low) is not int or type(high) is not int or not 0 <= low <= typical.get(name, high) <= high:
            remedy = "Give a size, or a range that is not negative and holds the typical size."
            raise TilewrightError(f"{pin!r:.60} is not a size for {name!r}", "--dim", remedy)
        if low < high:
            ranged[name] = Dimension(name, low, high, typical.get(name))
    for name in typical.keys() - ranged.keys():
        raise TilewrightError(f"{name!r} has no range", "--typical", "Give it one with --dim.")
    return {name: int(np.min(pin)) for name, pin in dims.items() if name not in ranged}, ranged


class CArguments(NestArguments):
    """C converts a scalar to its parameter's type, so only the overlap of arrays is left to check."""

    def __init__(self, nest: FixedNest) -> None:
        self.fixed, self.scalar_types, self._dtypes = nest, {}, {}

    def reference(self) -> Any:
        """Builds the region as it was written, without optimization, and gives a function that runs it."""
        nest, region = self.fixed, self.fixed.translation.region
        with tempfile.TemporaryDirectory(prefix="tilewright-c-") as folder:
            Path(folder, "reference.c").write_bytes(region.source.text + _wrapper(nest))
            beside = f"-I{os.path.dirname(os.path.abspath(region.source.path))}"
            flags = ["-O1", "-w", "-Wno-everything", "-ffp-contract=off", "-fwrapv", "-shared", "-fPIC", "-Wl,-z,lazy"]
            command = [*flags, *region.source.flags, beside, "reference.c", "-o", "reference.so", "-lm"]
            find_compiler().for_c().run(command, Path(folder))
            try:
                library = ctypes.CDLL(str(Path(folder, "reference.so")), getattr(os, "RTLD_LAZY", 0))
            except OSError as error:
                raise TilewrightError(f"cannot be loaded as a reference: {error}", region.source.path) from None

        def run(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
            arrays = {
                x.name: np.array(inputs.get(x.name, 0), x.dtype.numpy, order="C") for x in nest.function.parameters
            }
            extents = {
                x: n for y in nest.function.parameters for x, n in zip(y.shape, arrays[y.name].shape, strict=False)
            }
            given = [*arrays.values(), *(np.array(extents[size(x)], np.int64) for x in nest.sizes)]
            library.tw_reference((ctypes.c_void_p * len(given))(*(array.ctypes.data for array in given)))
            return arrays

        return run


def _wrapper(nest: FixedNest) -> bytes:
    """A function that declares the region's variables from an array of pointers, and holds the region's own text."""
    translation, region = nest.translation, nest.translation.region
    places = {x.name: f"tw_arguments[{n}]" for n, x in enumerate(nest.function.parameters)}
    known = {name: repr(+value) for name, value in nest.pins.items()}
    known |= {x.label: f"*(long long*)tw_arguments[{n}]" for n, x in enumerate(nest.sizes, len(places))}
    updated = {variable: name for name, variable in translation.updated.items()}
    before, after = [], []
    for key, variable in translation.notes.variables.items():
        kind, text, given = variable.type.spelled, variable.text, places.get(updated.get(variable, variable.name))
        if key in region.declared:
            continue
        if variable.type.extents:
            shape = next((x.shape for x in nest.function.parameters if x.name == variable.name), ())
            rows = "".join(f"[{n}]" for n in shape[1:]) if variable.type.extents[1:] else ""
            before.append(f"{kind} (*{text}){rows} = {given or 0};")
        else:
            value = f"*({kind}*){given}" if given else known.get(text, "0")
            before.append(f"{kind} {text} = {value};")
            after += [f"*({kind}*){given} = {text};"] if given and variable in updated else []
    result = translation.result
    kind = C().type(result.dtype) if result else "void"
    stored = f"*({kind}*){places[result.name]} = " if result else ""
    sizes = [f"const int {name} = {value};" for name, value in known.items() if isinstance(nest.pins.get(name, 0), int)]
    head = f"\n\nstatic {kind} tw_region(void** tw_arguments) {{\n{' '.join(sizes)}\n".encode()
    head += _own_declarations(region) + f"\n{{\n{' '.join(before)}\n{{\n".encode()
    tail = f"\n}}\n{' '.join(after)}\n}}\n}}\n"
    tail += f"void tw_reference(void** tw_arguments) {{ {stored}tw_region(tw_arguments); }}\n"
    return head + region.text + tail.encode()


def _own_declarations(region: Region) -> bytes:
    """The text that declares, ahead of a marked region, the variables that only the region uses."""
    own = {declaration["id"] for declaration in region.statements[0]["inner"]}
    found = (
        x for x in descendants(region.function) if x.get("kind") == "DeclStmt" and own & {y["id"] for y in parts(x)}
    )
    return b"\n".join(region.source.text[place(x)["offset"] : place(x, "end")["offset"] + 1] for x in found)
