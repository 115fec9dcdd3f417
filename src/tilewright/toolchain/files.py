"""Writes results so that a failure leaves nothing half done, and nothing of the user's is destroyed."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

from tilewright.core.contents import Contents, file_contents, write_contents
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.toolchain.manifest import MANIFEST, Change, Manifest, is_edited, plan_change, read_manifest

_DRAFT = ".tilewright-draft-"
_LOCK = ".tilewright-lock"


def write_files(folder: Path, files: Mapping[str, Contents]) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_contents(folder / name, contents)


def write_atomically(path: Path, contents: str | bytes) -> None:
    """A link is followed. A device or a pipe, such as /dev/null, is written to and never replaced."""
    contents = contents.encode(errors="replace") if isinstance(contents, str) else contents
    real = Path(os.path.realpath(path))
    draft = real.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(contents)
            return
        if (replaces := real.exists()) and not os.access(real, os.W_OK):
            raise TilewrightError("is write-protected", path, "Choose another name, or delete the file first.")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if replaces else 0o666), "wb") as file:
            file.write(contents)
        if replaces:
            _copy_permissions(real, draft)
        draft.replace(real)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _copy_permissions(old: Path, new: Path) -> None:
    """Opens `new` to those who could use `old`, and to no one else."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode) & 0o777
    for owners in ((status.st_uid, -1), (-1, status.st_gid)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):  # Only root can give a file away.
            os.chown(new, *owners)
    if new.stat().st_gid != status.st_gid:
        mode &= 0o707 | (mode & 0o007) << 3
    with contextlib.suppress(OSError):  # Some file systems have no modes or access lists.
        new.chmod(mode)
        if hasattr(os, "getxattr"):
            os.setxattr(new, "system.posix_acl_access", os.getxattr(old, "system.posix_acl_access"))


def unwritable(path: Path, error: OSError) -> TilewrightError:
    return TilewrightError(f"cannot be written: {error.strerror}", path, "Check the folder and its free space.")


def place_for_edited(path: Path) -> Path:
    """A free name under which to keep a file of ours that the user has changed."""
    places = (path.with_name(f"{path.name}.edited{number or ''}") for number in itertools.count())
    return next(place for place in places if not os.path.lexists(place))


def report_edited(path: Path, place: Path) -> None:
    notice(f"{path} was changed after it was generated. That version is now {place}.")


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps our other processes and threads out of it. A failure removes what was made here."""
    from filelock import FileLock

    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK):
            try:
                yield
            finally:
                # Whoever waits then locks a new file. Windows refuses this, and there the release removes the file.
                with contextlib.suppress(OSError):
                    (folder / _LOCK).unlink()
    except BaseException:
        with contextlib.suppress(OSError):
            for path in missing:
                path.rmdir()
        raise


def write_project(folder: Path, files: Mapping[str, Contents], programs: Collection[str] = ()) -> None:
    """Replaces an earlier output of the same name, and keeps every other file. `programs` become executable."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise TilewrightError("is a file, not a folder", folder, "Choose another output folder.")
    try:
        with locked_folder(folder):
            old = read_manifest(folder)
            change = plan_change(folder, old, files)
            _check_free(folder, change.files, old.digests)
            for abandoned in folder.glob(f"{_DRAFT}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder) as draft:
                edited = _apply(folder, Path(draft), old, change, programs)
    except OSError as error:
        raise unwritable(folder, error) from None
    for name, place in edited.items():
        report_edited(folder / name, place)


def _check_free(folder: Path, files: Collection[str], ours: Collection[str]) -> None:
    in_the_way = sorted(
        {path for path in files if os.path.lexists(folder / path) and path not in ours}
        | {str(up) for path in files for up in PurePosixPath(path).parents if (folder / up).is_file()}
    )
    if in_the_way:
        what = f"holds {', '.join(in_the_way)}, which Tilewright did not write and will not replace"
        raise TilewrightError(what, folder, "Choose another output folder, or move those files.")


def _apply(folder: Path, draft: Path, old: Manifest, change: Change, programs: Collection[str]) -> dict[str, Path]:
    """Touches only the files that differ, so that a build does no needless work. Gives where edited files are kept."""
    new = {
        path: contents
        for path, contents in change.files.items()
        if path not in old.digests or file_contents(folder / path) != contents
    }
    leaving = sorted(path for path in old.digests if path in new or path not in change.manifest.digests)
    edited = {
        path: place_for_edited(folder / path)
        for path in leaving
        if is_edited(folder, old, path) and change.origins.get(path) != path
    }
    # A killed process moves nothing back. So no old file of the model is left once a new one is in, and meanwhile the
    # manifest lists both kinds, for the next compile to replace.
    meanwhile = Manifest(
        change.manifest.digests | dict.fromkeys([*leaving, *new], "") | {path: old.digests[path] for path in edited},
        change.manifest.models,
    )
    write_files(draft / "new", new | {MANIFEST: change.manifest.encode(), "meanwhile": meanwhile.encode()})
    for path in (*new, MANIFEST):
        if (origin := folder / (path if path in old.digests else change.origins.get(path, path))).is_file():
            _copy_permissions(origin, draft / "new" / path)
        elif path in programs:
            mode = (draft / "new" / path).stat().st_mode
            (draft / "new" / path).chmod(mode | (mode & 0o444) >> 2)
    carried = [path for path in new if path not in old.digests and path in change.origins]
    moves = [(draft / "new" / path, folder / path) for path in carried]
    moves += [(folder / path, edited.get(path, draft / "old" / path)) for path in leaving]
    moves += [(draft / "new" / path, folder / path) for path in new if path not in carried]
    if moves or change.manifest.encode() != old.encode():
        _move_all(moves, folder / MANIFEST, draft)
    return edited


def _move_all(moves: list[tuple[Path, Path]], manifest: Path, draft: Path) -> None:
    """If this is interrupted, it moves the files back."""
    if manifest.is_file():
        shutil.copy2(manifest, draft / MANIFEST)
    done = []
    try:
        (draft / "new" / "meanwhile").replace(manifest)
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            done.append((source, target))
            shutil.move(source, target)
        (draft / "new" / MANIFEST).replace(manifest)
    except BaseException:
        with contextlib.suppress(OSError):
            for source, target in reversed(done):
                if not source.exists():
                    shutil.move(target, source)
            if (draft / MANIFEST).exists():
                (draft / MANIFEST).replace(manifest)
            else:
                manifest.unlink()
        raise
