"""Writes results so that a failure leaves nothing half done, and nothing of the user's is destroyed."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.toolchain.cache import ABANDONED_AFTER, digest

MANIFEST = ".tilewright.json"
"""Lists the files that we wrote into an output folder. A later compile replaces those and no others."""
_DRAFT = ".tilewright-draft-"


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def write_atomically(path: Path, contents: bytes) -> None:
    """A link is followed. A device or a pipe, such as /dev/null, is written to and never replaced."""
    real = Path(os.path.realpath(path))
    draft = real.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(contents)
        else:
            draft.write_bytes(contents)
            draft.replace(real)
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _unwritable(path: Path, error: OSError) -> TilewrightError:
    return TilewrightError(f"cannot be written: {error.strerror}", path, "Check the folder and its free space.")


def _manifest(digests: Mapping[str, str]) -> bytes:
    return (json.dumps({"format_version": 1, "files": dict(sorted(digests.items()))}, indent=2) + "\n").encode()


def _our_files(folder: Path) -> dict[str, str]:
    """Each with the digest of what we wrote, or an empty one if a compile was killed as it replaced them."""
    try:
        listed = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["files"]
        digests = listed if isinstance(listed, dict) else dict.fromkeys(listed, "")
        root = folder.resolve()
        paths = {PurePosixPath(name): known for name, known in digests.items()}
        return {str(x): paths[x] for x in paths if (root / x).parent.resolve().is_relative_to(root) and x.name != ".."}
    except (OSError, ValueError, KeyError, TypeError, RuntimeError):
        return {}


def _check_free(folder: Path, files: Mapping[str, bytes], ours: Mapping[str, str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise TilewrightError("is a file, not a folder", folder, "Choose another output folder.")
    in_the_way = sorted(
        {name for name in files if os.path.lexists(folder / name) and (name not in ours or (folder / name).is_dir())}
        | {str(up) for name in files for up in PurePosixPath(name).parents if (folder / up).is_file()}
    )
    if in_the_way:
        what = f"holds {', '.join(in_the_way)}, which Tilewright did not write and will not replace"
        raise TilewrightError(what, folder, "Choose another output folder, or move those files.")


def _edited(folder: Path, ours: Mapping[str, str]) -> dict[str, Path]:
    """Where to keep each file of ours that the user has changed since."""
    kept = {}
    for name, known in ours.items():
        if known and (folder / name).is_file() and digest([(folder / name).read_bytes()]) != known:
            places = (folder / f"{name}.edited{number or ''}" for number in itertools.count())
            kept[name] = next(place for place in places if not os.path.lexists(place))
    return kept


def write_project(folder: Path, files: Mapping[str, bytes], programs: Iterable[str] = ()) -> None:
    """Replaces an earlier output of ours in `folder`, and keeps every other file. `programs` become executable."""
    try:
        ours = _our_files(folder)
        _check_free(folder, files, ours)
        edited = _edited(folder, ours)
        home = next(parent for parent in (folder.absolute(), *folder.absolute().parents) if parent.exists())
        _remove_abandoned_drafts(home)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=home) as temporary:
            draft = Path(temporary) / "new"
            write_files(draft, {**files, MANIFEST: _manifest({name: digest([x]) for name, x in files.items()})})
            for path in (draft / name for name in programs if name in files):
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)
            if folder.exists():
                _swap(folder, draft, list(files), ours, edited)
            else:
                folder.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(folder)
    except OSError as error:
        raise _unwritable(folder, error) from None
    for name, place in edited.items():
        notice(f"{folder / name} was changed after it was generated. That version is now {place}.")


def _remove_abandoned_drafts(home: Path) -> None:
    for path in home.glob(f"{_DRAFT}*"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_AFTER:
                shutil.rmtree(path)


def _swap(folder: Path, draft: Path, new: list[str], old: Mapping[str, str], edited: Mapping[str, Path]) -> None:
    """Moves the old files out and the new ones in. If that is interrupted, it moves them back.

    A killed process moves nothing back. So no old file is left once a new one is in, and meanwhile the manifest lists
    both kinds, for the next compile to replace.
    """
    attic, manifest = draft.with_name("old"), folder / MANIFEST
    meanwhile = {**dict.fromkeys([*old, *new], ""), **{name: old[name] for name in edited}}
    write_files(attic, {"meanwhile.json": _manifest(meanwhile)})
    if manifest.is_file():
        shutil.copy2(manifest, attic / MANIFEST)
    moves = [(folder / name, edited.get(name, attic / name)) for name in sorted(old) if (folder / name).is_file()]
    moves += [(draft / name, folder / name) for name in new]
    done = []
    try:
        (attic / "meanwhile.json").replace(manifest)
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            done.append((source, target))
            shutil.move(source, target)
        (draft / MANIFEST).replace(manifest)
    except BaseException:
        with contextlib.suppress(OSError):
            for source, target in reversed(done):
                if not source.exists():
                    shutil.move(target, source)
            if (attic / MANIFEST).exists():
                (attic / MANIFEST).replace(manifest)
            else:
                manifest.unlink()
        raise
