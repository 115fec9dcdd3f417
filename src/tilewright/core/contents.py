"""The contents of a file that we write. A large one is made piece by piece, so that it is never in memory whole."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

Piece = bytes | memoryview

_READ_BYTES = 1 << 22


class Streamed:
    """`size` bytes, which each call of `pieces` makes anew. `fingerprint` may be given if it is known already."""

    def __init__(self, size: int, pieces: Callable[[], Iterable[Piece]], fingerprint: str = "") -> None:
        self.size, self.pieces, self._fingerprint = size, pieces, fingerprint

    def __len__(self) -> int:
        return self.size

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._fingerprint or Fingerprint(self.size, self.pieces()).text

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Streamed | bytes) and len(other) == self.size and fingerprint(other) == self.fingerprint
        )

    def __hash__(self) -> int:
        return hash(self.fingerprint)


Contents = bytes | Streamed


class Fingerprint:
    """The SHA-256 of a file's size and its bytes, which manifests hold."""

    def __init__(self, size: int, pieces: Iterable[Piece]) -> None:
        self.state = hashlib.sha256(size.to_bytes(8, "little"))
        for piece in pieces:
            self.state.update(piece)
            del piece  # or it would stay in memory while the next is made

    @property
    def text(self) -> str:
        return self.state.hexdigest()[:40]


def fingerprint(contents: Contents) -> str:
    return contents.fingerprint if isinstance(contents, Streamed) else Fingerprint(len(contents), [contents]).text


def file_contents(path: Path) -> Streamed:
    def pieces() -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(_READ_BYTES), b"")

    return Streamed(path.stat().st_size, pieces)


def write_contents(path: Path, contents: Contents) -> None:
    with path.open("wb") as file:
        file.writelines(contents.pieces() if isinstance(contents, Streamed) else [contents])
