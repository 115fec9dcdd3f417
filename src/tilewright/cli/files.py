"""The files that a command reads and writes. No command overwrites one of its own inputs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tilewright.api.sources import Kind, kind_of
from tilewright.core.diagnostics import TilewrightError

FilePath = str | os.PathLike[str]


def files_read(sources: Iterable[FilePath | None]) -> Iterator[FilePath]:
    """A source may be written NAME=FILE or FILE:function, be a folder, or have its weights in other files."""
    from tilewright.api.declared import external_files
    from tilewright.samples.files import sample_files

    for text in map(str, filter(None, sources)):
        after_names = (text[sign.end() :] for sign in re.finditer("=", text))
        for path in filter(os.path.exists, (text, *after_names, text.rpartition(":")[0])):
            yield from sample_files(Path(path))
            if os.path.isfile(path) and kind_of(path, otherwise=Kind.WORKLOAD) is Kind.ONNX:
                yield from filter(os.path.exists, [*external_files(path), Path(path).with_suffix(".tuning.json")])


def check_destinations(destinations: Iterable[FilePath | None], sources: Sequence[FilePath | None]) -> None:
    """Comes before the long work, and keeps a command from overwriting a file that it reads."""
    taken = set()
    for path in (x for x in destinations if x is not None):
        if os.path.isdir(path or ".") or not os.path.isdir(os.path.dirname(path) or "."):
            raise TilewrightError("is not a file in an existing folder", path, "Give the name of the file to write.")
        if os.path.exists(path) and any(os.path.samefile(path, source) for source in files_read(sources)):
            raise TilewrightError("this is one of the inputs, or a part of one", path, "Give the output another name.")
        if os.path.realpath(path) in taken:
            raise TilewrightError("this is named for two outputs", path, "Choose another name for one.")
        taken.add(os.path.realpath(path))


def write(path: FilePath, contents: str | bytes) -> None:
    from tilewright.toolchain.files import write_atomically

    write_atomically(Path(path), contents)
