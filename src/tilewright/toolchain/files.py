"""Writes results so that a failure leaves nothing half done, and nothing of the user's is destroyed."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from tilewright.core.diagnostics import TilewrightError

MANIFEST = ".tilewright.json"
"""Lists the files that we wrote into an output folder. A later compile replaces those and no others."""


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def write_atomically(path: Path, contents: bytes) -> None:
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        draft.write_bytes(contents)
        draft.replace(path)
    except OSError as error:
        raise TilewrightError(
            f"cannot be written: {error.strerror}", path, "Check the folder and its free space."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _our_files(folder: Path) -> set[str]:
    try:
        listed = json.loads((folder / MANIFEST).read_text())["files"]
        paths = [PurePosixPath(name) for name in listed]
    except (OSError, ValueError, KeyError, TypeError):
        return set()
    root = folder.resolve()
    return {str(path) for path in paths if (root / path).parent.resolve().is_relative_to(root) and path.name != ".."}


def _check_free(folder: Path, files: Mapping[str, bytes], ours: set[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise TilewrightError("is a file, not a folder", folder, "Choose another output folder.")
    in_the_way = sorted(
        {name for name in files if os.path.lexists(folder / name) and (name not in ours or (folder / name).is_dir())}
        | {str(up) for name in files for up in PurePosixPath(name).parents if (folder / up).is_file()}
    )
    if in_the_way:
        what = f"holds {', '.join(in_the_way)}, which Tilewright did not write and will not replace"
        raise TilewrightError(what, folder, "Choose another output folder, or move those files.")


def write_project(folder: Path, files: Mapping[str, bytes], programs: Iterable[str] = ()) -> None:
    """Replaces an earlier output of ours in `folder`, and keeps every other file. `programs` become executable."""
    manifest = {MANIFEST: (json.dumps({"format_version": 1, "files": sorted(files)}, indent=2) + "\n").encode()}
    try:
        ours = _our_files(folder)
        _check_free(folder, files, ours)
        home = next(parent for parent in (folder.absolute(), *folder.absolute().parents) if parent.exists())
        with tempfile.TemporaryDirectory(prefix=".tilewright-", dir=home) as temporary:
            draft = Path(temporary) / "new"
            write_files(draft, {**files, **manifest})
            for path in (draft / name for name in programs if name in files):
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)
            if folder.exists():
                _swap(folder, draft, Path(temporary) / "old", [*files, MANIFEST], ours | {MANIFEST})
            else:
                folder.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(folder)
    except OSError as error:
        raise TilewrightError(
            f"cannot be written: {error.strerror}", folder, "Check the folder and its free space."
        ) from None


def _swap(folder: Path, draft: Path, attic: Path, new: list[str], old: set[str]) -> None:
    """Moves the old files out and the new ones in. If that is interrupted, it moves them back."""
    moves = [(folder / name, attic / name) for name in sorted(old) if (folder / name).is_file()]
    moves += [(draft / name, folder / name) for name in reversed(new)]
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            done.append((source, target))
            shutil.move(source, target)
    except BaseException:
        for source, target in reversed(done):
            with contextlib.suppress(OSError):
                if not source.exists():
                    shutil.move(target, source)
        raise
