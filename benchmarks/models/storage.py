"""Where model files come from and where they are kept. None of them is in the repository."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx

# Raise this when a builder changes what it writes, so that stale files are not reused.
VERSION = 1


class Unavailable(Exception):
    """A model cannot be had on this machine. The message says what is missing."""


def cache_folder() -> Path:
    """The folder of built models: `$TILEWRIGHT_MODELS`, or one in the user's cache."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("TILEWRIGHT_MODELS") or user_cache / "tilewright-models") / f"v{VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached(name: str, build: Callable[[], onnx.ModelProto]) -> Path:
    """The file of a model, built on first use. It appears whole or not at all, so processes can share the cache."""
    path = cache_folder() / f"{name}.onnx"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch) / path.name
            onnx.save(build(), partial)
            partial.replace(path)
    return path


def data_file(name: str, folder: str = "models") -> Path:
    """A file in a folder of the outside data."""
    default = Path(__file__).resolve().parents[3] / "shared" / "data"
    path = Path(os.environ.get("TILEWRIGHT_DATA") or default) / folder / name
    if not path.is_file():
        raise Unavailable(f"{path} is missing; set TILEWRIGHT_DATA to the folder that holds {folder}/{name}")
    return path


def hub_file(repository: str, name: str) -> Path:
    """A file from the Hugging Face hub, downloaded once."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(known := try_to_load_from_cache(repository, name), str):
        return Path(known)
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        raise Unavailable(f"cannot download {name} of {repository} from the Hugging Face hub: {error}") from error
