"""The build cache. An entry is named by the hash of all that went into it, and appears whole or not at all.

Entries hold a model's weights and are loaded as code, so only their owner can read or write them.
"""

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
    import platformdirs

    return Path(os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_path("tilewright")).absolute()


def zig_cache_folder() -> Path:
    """Zig's own cache, or a part of ours where the home folder is read-only, as in many containers."""
    import platformdirs

    usual = platformdirs.user_cache_path("zig").absolute()
    with contextlib.suppress(OSError):
        usual.mkdir(parents=True, exist_ok=True)
    return usual if os.access(usual, os.W_OK) else _private_folder("zig")


def _user() -> int:
    """Windows gives every file the owner 0, and keeps a user's cache folder private by its access list."""
    return os.geteuid() if hasattr(os, "geteuid") else 0


def _private_folder(name: str) -> Path:
    """A folder in the cache that belongs to this user alone. Users who share a cache have one each."""
    root, user = cache_folder(), _user()
    root.mkdir(0o700, parents=True, exist_ok=True)
    for folder in (root / name, root / f"{name}-{user}"):
        folder.mkdir(0o700, exist_ok=True)
        status = folder.stat()
        if status.st_uid == user:
            if status.st_mode & 0o077:
                folder.chmod(0o700)
            return folder
    raise TilewrightError("the build cache belongs to another user", root, "Set TILEWRIGHT_CACHE to a folder of yours.")


def digest(parts: Iterable[str | bytes]) -> str:
    state = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()[:40]


def cached(key: str, suffix: str, build: Callable[[Path], Path]) -> Path:
    """The entry for `key`. If there is none, `build` makes its file in an empty folder."""
    try:
        entry = _private_folder("builds") / f"{digest([key, suffix])}{suffix}"
        if _is_whole(entry):
            return entry
        from filelock import FileLock

        # A second process that wants the same entry waits for the first, instead of building it too.
        with FileLock(entry.with_suffix(".lock"), mode=0o600):
            if not _is_whole(entry):
                _build(entry, build)
    except OSError as error:
        remedy = "Free some space, or set TILEWRIGHT_CACHE to another folder."
        raise TilewrightError(f"the build cache cannot be written: {error.strerror}", cache_folder(), remedy) from None
    with contextlib.suppress(OSError):
        _prune(entry.parent, entry)
    return entry


def _is_whole(entry: Path) -> bool:
    """The size is part of an entry, so a file that a crash or a full disk cut short is built again."""
    with contextlib.suppress(OSError):
        status = entry.stat()
        if status.st_uid == _user() and entry.with_suffix(".size").read_bytes() == b"%d" % status.st_size:
            os.utime(entry)
            return True
    return False


def _build(entry: Path, build: Callable[[Path], Path]) -> None:
    with tempfile.TemporaryDirectory(prefix="draft-", dir=entry.parent) as draft:
        built = build(Path(draft))
        if not built.is_file():
            remedy = "Check --cxx, or the compiler in the target file."
            raise TilewrightError(f"the compiler reported success, but did not write {built.name}", remedy=remedy)
        status = built.stat()
        built.chmod(status.st_mode & 0o700)
        entry.with_suffix(".size").write_text(str(status.st_size))
        built.replace(entry)


def _prune(folder: Path, newest: Path) -> None:
    stamp = folder / "pruned"
    if stamp.exists() and time.time() - stamp.stat().st_mtime < PRUNE_INTERVAL and newest.stat().st_size < 1 << 24:
        return
    stamp.touch()
    kept = 0
    for path, status in sorted(((path, path.stat()) for path in folder.iterdir()), key=lambda x: -x[1].st_mtime):
        if path.is_dir() and time.time() - status.st_mtime > ABANDONED_AFTER:
            shutil.rmtree(path, ignore_errors=True)
        elif path.suffix == ".lock" and time.time() - status.st_mtime > ABANDONED_AFTER:
            path.unlink()
        elif path.is_file() and path.suffix not in (".size", ".lock", ""):
            kept += status.st_size
            if kept > SIZE_LIMIT and path != newest:
                path.unlink()
                path.with_suffix(".size").unlink(missing_ok=True)
