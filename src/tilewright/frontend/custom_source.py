"""Reads the C++ file of a custom operator, with the headers beside it, as one text for the generated source."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"(.*)$', re.MULTILINE)
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.MULTILINE)


def read_source(path: Path, including: tuple[Path, ...] = ()) -> str:
    """An `#include "FILE"` that is found from the file's own folder is replaced by the text of FILE.

    The generated project then builds wherever it is put. Other includes are left to the C++ compiler.
    """
    including = (*including, path.resolve())

    def included(match: re.Match[str]) -> str:
        header = path.parent / match[1]
        if not header.is_file():
            return match[0]
        # A header that includes itself, directly or not, has a guard that makes the second time empty.
        return ("" if header.resolve() in including else read_source(header, including)) + f"\n{match[2]}"

    written = path.read_text(encoding="utf-8-sig")
    text, is_once = _ONCE.subn("", written)
    text = _INCLUDE.sub(included, text)
    if not is_once:
        return text
    guard = f"TW_ONCE_{hashlib.sha256(written.encode()).hexdigest()[:16].upper()}"
    return f"#ifndef {guard}\n#define {guard}\n{text}\n#endif\n"
