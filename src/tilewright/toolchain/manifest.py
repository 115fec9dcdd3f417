"""The record of what we wrote into an output folder, and how a compile changes that folder."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tilewright.core.contents import Contents, file_contents, fingerprint
from tilewright.toolchain import sharing

MANIFEST = ".tilewright.json"


@dataclass(slots=True)
class Manifest:
    """The files that we wrote into a folder. A later compile replaces those and no others."""

    digests: dict[str, str] = field(default_factory=dict)
    """The digest of what we wrote to each file, or an empty one if a compile was killed as it replaced the file."""
    models: dict[str, list[str]] = field(default_factory=dict)
    """The files that each model needs."""

    def encode(self) -> bytes:
        models = {name: sorted(set(paths)) for name, paths in self.models.items()}
        document = {"format_version": 1, "files": self.digests, "models": models}
        return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()


@dataclass(slots=True)
class Change:
    manifest: Manifest
    """The manifest after the change."""
    files: dict[str, Contents] = field(default_factory=dict)
    """What to write."""
    origins: dict[str, str] = field(default_factory=dict)
    """For each file that takes over from one under another name, that name."""


def read_manifest(folder: Path) -> Manifest:
    """Leaves out the files that are gone, and any path that leads out of the folder."""
    try:
        document, root = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig")), folder.resolve()
        listed = document["files"]
        digests = {
            path: str(known)
            for path, known in listed.items()
            if (root / path).parent.resolve().is_relative_to(root) and (root / path).is_file()
        }
        models = document.get("models", {sharing.name_of(listed): listed})
        present = {name: [path for path in paths if path in digests] for name, paths in models.items()}
        return Manifest(digests, {name: paths for name, paths in present.items() if f"_{name}".isidentifier()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError):
        return Manifest()


def plan_change(folder: Path, old: Manifest, files: Mapping[str, Contents]) -> Change:
    """`files` are one model's project, which replaces an earlier one of the same name."""
    change, model = Change(Manifest()), sharing.name_of(files)
    for other, paths in old.models.items():
        # A model whose own files have all been deleted has left the folder.
        if other != model and any(path.startswith((f"{other}.", f"{other}_weights.")) for path in paths):
            sharing.check_distinct(folder, model, files, other, paths)
            _keep_model(folder, old, other, files, change)
    if others := dict(change.manifest.models):
        files = sharing.shared_files(model, files, [x for x, paths in others.items() if sharing.can_be_built(x, paths)])
        change.origins |= {
            sharing.own_path(model, path): path for path in old.models.get(model, ()) if sharing.is_common(path)
        }
    change.files |= files
    change.manifest.digests |= {path: fingerprint(contents) for path, contents in files.items()}
    change.manifest.models[model] = [path for path in files if not (others and sharing.is_common(path))]
    return change


def _keep_model(folder: Path, old: Manifest, other: str, files: Mapping[str, Contents], change: Change) -> None:
    """Moves what another model needs out of the way of `files`."""
    kept = change.manifest.models[other] = []

    def carry(path: str, new_path: str, contents: bytes) -> None:
        change.files[new_path], change.origins[new_path] = contents, path
        # An edit goes along with the file, whose digest then goes on telling that it was edited.
        change.manifest.digests[new_path] = old.digests[path] if is_edited(folder, old, path) else fingerprint(contents)
        kept.append(new_path)

    library = [path for path in old.models[other] if str(PurePosixPath(path).parent) + "/" == sharing.LIBRARY]
    other_version = any(path in files and old.digests[path] not in ("", fingerprint(files[path])) for path in library)
    for path in old.models[other]:
        if sharing.is_common(path):
            carry(path, sharing.own_path(other, path), sharing.own_copy(other, path, (folder / path).read_bytes()))
        elif other_version and path in library:
            carry(path, f"{sharing.LIBRARY}{other}/{PurePosixPath(path).name}", (folder / path).read_bytes())
        elif other_version and sharing.is_source(other, path):
            carry(path, path, sharing.with_own_library(other, (folder / path).read_bytes()))
        else:
            change.manifest.digests[path] = old.digests[path]
            kept.append(path)


def is_edited(folder: Path, manifest: Manifest, path: str) -> bool:
    return manifest.digests[path] not in ("", fingerprint(file_contents(folder / path)))
