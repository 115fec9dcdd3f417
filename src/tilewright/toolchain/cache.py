"""The build cache. An entry is named by the hash of all that went into it, and appears whole or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from tilewright.core.diagnostics import TilewrightError

SIZE_LIMIT = 4 << 30
"""Beyond this many bytes, the entries that were used longest ago are removed."""
PRUNE_INTERVAL = 600
ABANDONED_AFTER = 86_400


def cache_folder() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE"):
        return Path(chosen).absolute()
    return _user_caches() / "tilewright"


def _user_caches() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()


def zig_cache_folder() -> Path:
    """Zig's own, or a part of ours where the home folder is read-only, as in many containers."""
    usual = _user_caches() / "zig"
    with contextlib.suppress(OSError):
        usual.mkdir(parents=True, exist_ok=True)
    return usual if os.access(usual, os.W_OK) else cache_folder() / "zig"


def digest(parts: Iterable[str | bytes]) -> str:
    state = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()[:40]


def cached(key: str, suffix: str, build: Callable[[Path], Path]) -> Path:
    """The entry for `key`. If there is none, `build` makes its file in an empty folder."""
    folder = cache_folder() / "builds"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The size is part of an entry, so a file that a crash or a full disk cut short is built again.
        entry, size = folder / f"{key}{suffix}", folder / f"{key}.size"
        with contextlib.suppress(OSError):
            if size.read_text() == str(entry.stat().st_size):
                os.utime(entry)
                return entry
        with tempfile.TemporaryDirectory(prefix="draft-", dir=folder) as draft:
            built = build(Path(draft))
            if not built.is_file():
                remedy = "Check --cxx, or the compiler in the target file."
                raise TilewrightError(f"the compiler reported success, but did not write {built.name}", remedy=remedy)
            size.write_text(str(built.stat().st_size))
            built.replace(entry)
    except OSError as error:
        remedy = "Free some space, or set TILEWRIGHT_CACHE to another folder."
        raise TilewrightError(f"the build cache cannot be written: {error.strerror}", folder, remedy) from None
    with contextlib.suppress(OSError):
        _prune(folder, entry)
    return entry


def _prune(folder: Path, newest: Path) -> None:
    stamp = folder / "pruned"
    if stamp.exists() and time.time() - stamp.stat().st_mtime < PRUNE_INTERVAL and newest.stat().st_size < 1 << 24:
        return
    stamp.touch()
    kept = 0
    for path, status in sorted(((path, path.stat()) for path in folder.iterdir()), key=lambda x: -x[1].st_mtime):
        if path.is_dir() and time.time() - status.st_mtime > ABANDONED_AFTER:
            shutil.rmtree(path, ignore_errors=True)
        elif path.is_file() and path.suffix not in (".size", ""):
            kept += status.st_size
            if kept > SIZE_LIMIT and path != newest:
                path.unlink()
                path.with_suffix(".size").unlink(missing_ok=True)
