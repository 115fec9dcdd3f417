"""The files of a generated project."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import NamedTuple

from tilewright.codegen.cmake import Library, cmake_lists
from tilewright.codegen.denormals import without_denormal_weights
from tilewright.codegen.dispatch import dispatch_for
from tilewright.codegen.interface import UNNAMED_CHECK, Interface, print_header
from tilewright.codegen.source import FIRST_CHECK_STATUS, Source, print_chooser, print_source
from tilewright.codegen.spelling import comment, cpp_type
from tilewright.codegen.weights import WeightsFile, checking_unit, linking_unit
from tilewright.core.contents import Contents
from tilewright.core.diagnostics import TilewrightError, progress
from tilewright.core.sizes import is_fixed
from tilewright.hardware.target import Target, Toolchain
from tilewright.tree.nodes import CORES, Extern, Node, Program, Tile
from tilewright.tree.traversal import walk

BAD_SIZE, STATE_FULL, WRONG_PROCESSOR = -2, -3, -4
LONG_SOURCE = 40_000
"""Characters of C++ from which a build takes long enough to be announced."""

_ONLY_FOR = {"hvx.h": "hexagon"}
"""Headers that the library includes if it finds them, with the architecture that has a use for each."""

_NO_FAST_MATH = """
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "-ffast-math and -Ofast change the results. Add -fno-fast-math for this file."
#endif
"""


@dataclass(frozen=True, slots=True)
class Project:
    interface: Interface
    source: Source
    files: dict[str, Contents]
    """By relative path."""
    units: tuple[str, ...]
    """The files to compile into the library."""
    flags: tuple[str, ...]
    """What the code needs from any compiler, besides the target's instructions."""
    has_users_code: bool
    """Whether the source holds the C++ of a custom operator, which may include any file."""
    target_units: Mapping[str, Target] = field(default_factory=dict)
    """In a library for several targets, the unit with each one's layers."""

    @property
    def threaded(self) -> bool:
        return self.interface.threaded

    @property
    def has_probes(self) -> bool:
        return "probe.h" in self.source.headers

    @property
    def is_random(self) -> bool:
        return "random.h" in self.source.headers

    @property
    def weights(self) -> WeightsFile | None:
        found = self.files.get(f"{self.interface.name}_weights.bin")
        return found if isinstance(found, WeightsFile) else None

    @property
    def weights_bytes(self) -> int:
        return len(self.weights or b"")

    @property
    def build_files(self) -> dict[str, Contents]:
        """The files that a compiler reads."""
        is_linked = not self.interface.external_weights
        return {path: contents for path, contents in self.files.items() if is_linked or contents is not self.weights}

    def announce_build(self) -> None:
        if len(self.source.text) > LONG_SOURCE:
            progress(f"Compiling {self.source.text.count(chr(10)):,} lines of C++")

    def check_status(self, status: int) -> None:
        """Raises what the status of a run means, unless it is success."""
        if status >= FIRST_CHECK_STATUS:
            message = self.source.checks[status - FIRST_CHECK_STATUS]
            raise TilewrightError(message, remedy="Check the values of the inputs.")
        if status == WRONG_PROCESSOR:
            what = f"the processor lacks instructions that code for {self.interface.dispatch.targets[-1]} uses"
            raise TilewrightError(what, remedy="Choose another --target, or add one.", docs="docs/shipping.md")
        if status == STATE_FULL:
            raise TilewrightError("the state is full", remedy="Reset the session.")
        if status == BAD_SIZE:
            raise TilewrightError("the model refused the sizes of its inputs")
        if status < 0:
            remedy = "Take the folders of other generated projects off the compiler's include path."
            raise TilewrightError("the model was built with the weights file of another compile", remedy=remedy)
        if status:
            raise TilewrightError("the model refused its arguments: a null or misaligned pointer, or an overlap")


@functools.cache
def _library_header(name: str) -> bytes:
    return (resources.files(__package__) / "include" / "tilewright" / name).read_bytes()


def library_headers(names: Iterable[str], architecture: str = "") -> dict[str, bytes]:
    """The named headers of the compute library, with those that they include."""
    found: dict[str, bytes] = {}
    pending = list(names)
    while pending:
        path = f"tilewright/{(name := pending.pop())}"
        if path not in found and _ONLY_FOR.get(name, architecture) == architecture:
            found[path] = _library_header(name)
            pending += re.findall(r'#include "(\w+\.h)"', found[path].decode())
    return dict(sorted(found.items()))


class Part(NamedTuple):
    """What one target adds to a library."""

    program: Program
    interface: Interface
    """With the workspace that this program needs."""
    target: Target


def generate_project(interface: Interface, parts: Sequence[Part], probes: bool = False, stamp: bytes = b"") -> Project:
    """`parts` have the best target first, and all have the same constants. `stamp` is as for `WeightsFile`."""
    name, program, targets = interface.name, parts[0].program, [part.target for part in parts]
    dispatch, sources = dispatch_for(targets), list[Source]()
    for position, part in enumerate(parts):
        own = replace(
            part.interface,
            has_weights=bool(program.constants),
            external_weights=interface.external_weights,
            threaded=_is_threaded(part.program),
            dispatch=replace(dispatch, own=position),
        )
        sources.append(print_source(part.program, own, probes, sources[-1].checks if sources else ()))
    threaded = any(_is_threaded(part.program) for part in parts)
    interface = replace(interface, has_weights=bool(program.constants), threaded=threaded, dispatch=dispatch)
    has_floats = any(buffer.dtype.is_float for function in program.functions for buffer in function.parameters)
    layers = [source.text + _NO_FAST_MATH if has_floats else source.text for source in sources]
    check = f"has_weights_for_{hashlib.sha256(''.join(layers).encode()).hexdigest()[:16]}"
    layers = [text.replace(UNNAMED_CHECK, check) for text in layers]
    headers = frozenset().union(*(source.headers for source in sources))
    source = replace(sources[0], text=layers[0], headers=headers, checks=sources[-1].checks)
    units = {f"{name}.cpp": print_chooser(interface)} if dispatch.is_several else {}
    units.update(zip(dispatch.units(name), layers, strict=True))
    architecture = (targets[0].toolchain or Toolchain()).architecture
    needed = [*headers, "weights_file.h" if interface.external_weights else "context.h"]
    files = dict[str, Contents](library_headers(needed, architecture))
    if program.constants:
        weights = files[f"{name}_weights.bin"] = WeightsFile(without_denormal_weights(program), stamp)
        unit = checking_unit if interface.external_weights else linking_unit
        units[f"{name}_weights.cpp"] = unit(name, interface.namespace, weights, check)
    library = Library(name, tuple(targets), interface.exact, threaded, interface.external_weights)
    texts = {
        **units,
        f"{name}.h": print_header(interface, list(enumerate(source.checks, FIRST_CHECK_STATUS))),
        "main.cpp": _example(interface),
        "CMakeLists.txt": cmake_lists(library, bool(program.constants)),
    }
    files.update({path: text.encode() for path, text in texts.items()})
    has_users_code = any(isinstance(node, Extern) and node.routine.source for node in _nodes(program))
    apart = library.layer_units if dispatch.is_several else {}
    return Project(interface, source, files, tuple(units), library.flags, has_users_code, apart)


def _nodes(program: Program) -> Iterator[Node]:
    return (node for function in (*program.functions, program.entry) for node in walk(function.body))


def _is_threaded(program: Program) -> bool:
    return any(loop.binding == CORES for node in _nodes(program) if isinstance(node, Tile) for loop in node.loops)


def _example(interface: Interface) -> str:
    macro = interface.macro
    arrays = [(f"input_{n}", port) for n, port in enumerate(interface.inputs)]
    results = [(f"output_{n}", port) for n, port in enumerate(interface.outputs)]
    lines = comment(
        f"Runs {interface.name} once and prints the start of each output.\n"
        "Arguments name a file of raw little-endian values for each input. Inputs without one are zero."
    )
    if interface.external_weights:
        lines += comment(f"The environment variable {macro}_WEIGHTS names the weights file, if it has been moved.")
        lines += ["#include <stdio.h>", "#include <stdlib.h>", "", f'#include "{interface.name}.h"']
        lines += [
            '#include "tilewright/weights_file.h"',
            "",
            "#ifndef WEIGHTS_FOLDER",
            '#define WEIGHTS_FOLDER "."',
            "#endif",
        ]
    else:
        lines += ["#include <stdio.h>", "", f'#include "{interface.name}.h"']
    lines += ["", "namespace {", ""]
    lines.append(f"::{interface.namespace}::Workspace workspace;")
    lines += [f"::{interface.namespace}::State state;"] if interface.state else []
    lines += [f"{cpp_type(x.dtype)} {name}[{max(1, x.bytes // x.dtype.size)}];" for name, x in arrays + results]
    if arrays:
        lines += [
            "",
            "bool read_file(const char* path, void* data, size_t bytes) {",
            '  FILE* file = fopen(path, "rb");',
            "  const bool whole = file && fread(data, 1, bytes, file) == bytes && fgetc(file) == EOF;",
            "  if (file) fclose(file);",
            '  if (!whole) fprintf(stderr, "%s: expected a file of %zu bytes\\n", path, bytes);',
            "  return whole;",
            "}",
        ]
    lines += ["", "}  // namespace", "", f"int main({'int argc, char** argv' if arrays else ''}) {{"]
    if interface.sizes:
        usual = ", ".join(str(dimension.typical) for dimension in interface.sizes.dimensions)
        lines.append(
            f"  const ::{interface.namespace}::Sizes sizes{{{usual}}};  // {', '.join(interface.sizes.fields.values())}"
        )
    for n, (name, port) in enumerate(arrays):
        length = (
            f"{macro}_INPUT_{n}_BYTES" if is_fixed(port.shape) else interface.sizes.product(port.dtype.size, port.shape)
        )
        lines.append(f"  if (argc > {n + 1} && !read_file(argv[{n + 1}], {name}, {length})) return 2;")
    names = [name for name, _ in arrays] + ["sizes"] * bool(interface.sizes) + [name for name, _ in results]
    names += ["&state"] if interface.state else []
    arguments = ", ".join([*names, "context" if interface.external_weights else "&workspace"])
    if interface.external_weights:
        lines += [
            "  tw_context context{};",
            "  context.workspace = &workspace;",
            f'  const char* weights = getenv("{macro}_WEIGHTS");',
            f'  if (!weights) weights = WEIGHTS_FOLDER "/" {macro}_WEIGHTS_FILE;',
            "  if (tw_open_weights(&context, weights) != 0) {",
            "    perror(weights);",
            "    return 2;",
            "  }",
        ]
    lacking = '    if (status == TW_WRONG_PROCESSOR) fprintf(stderr, "this processor lacks the instructions\\n");'
    wrong = '    if (status == TW_WRONG_WEIGHTS) fprintf(stderr, "%s is cut short, or of another build\\n", weights);'
    lines += [
        f"  if (const int status = ::{interface.namespace}::run({arguments})) {{",
        '    fprintf(stderr, "the run failed with status %d\\n", status);',
        *([wrong] if interface.external_weights else []),
        *([lacking] if interface.dispatch else []),
        "    return 1;",
        "  }",
    ]
    for n, (name, port) in enumerate(results):
        shown = min(10, port.bytes // port.dtype.size)
        lines += [f'  printf("output {n}:");']
        lines += [
            f'  for (int i = 0; i < {shown}; ++i) printf(" %g", static_cast<double>({name}[i]));',
            '  printf("\\n");',
        ]
    return "\n".join([*lines, "  return 0;", "}"]) + "\n"
