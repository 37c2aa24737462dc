"""Where checkpoints are kept: a directory, or whatever an fsspec URL names."""

import os
import re

from torchdist.checkpoint.storage.base import Storage
from torchdist.checkpoint.storage.local import LocalStorage
from torchdist.checkpoint.storage.remote import RemoteStorage, is_scheme

__all__ = ["Storage", "storage_at"]

_URL = re.compile(r"\s*((?:\w+::)*)([a-zA-Z][\w+.-]+):(//?)(.*?)\s*", re.DOTALL)


def storage_at(directory: str | os.PathLike[str], patience: float) -> Storage:
    """It is not touched yet. Raises ValueError for an unknown scheme, ImportError for a missing back end."""
    text = os.fspath(directory)
    if (url := _URL.fullmatch(text)) is None:
        return LocalStorage(text, patience)
    layers, scheme, slashes, rest = url[1], url[2].lower(), url[3], url[4]
    if scheme in ("file", "local"):
        return LocalStorage("/" * (slashes == "/") + rest, patience)
    if slashes == "/" and not is_scheme(scheme):  # pathlib leaves one slash of a URL's two
        return LocalStorage(text, patience)
    return RemoteStorage(f"{layers}{scheme}://{rest.rstrip('/')}", patience)
