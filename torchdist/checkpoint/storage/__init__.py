"""Where checkpoints are kept: a directory, or whatever an fsspec URL names."""

import os
import re

from torchdist.checkpoint.storage.base import Storage
from torchdist.checkpoint.storage.local import LocalStorage
from torchdist.checkpoint.storage.remote import RemoteStorage, is_scheme

__all__ = ["Storage", "storage_at"]

_URL = re.compile(r"\s*((?:\w+::)*)([a-zA-Z][\w+.-]+):(//?)(.*?)\s*", re.DOTALL)


def _refuse_buried_url(path: str) -> None:
    """`Path(url).absolute()` makes a local path of a URL. One that exists may hold a user's checkpoints."""
    for buried in re.finditer(r"/(\w+):/", path):
        if is_scheme(buried[1].lower()) and not os.path.exists(path):
            raise ValueError(
                f"The checkpoints' directory is a local path with {buried[1]}:/ inside it, as abspath() or "
                f"resolve() makes of a URL. Pass the URL itself, as in '{buried[1]}://bucket/run'."
            )


def storage_at(directory: str | os.PathLike[str], patience: float) -> Storage:
    """It is not touched yet. Raises ValueError for an unknown scheme, ImportError for a missing back end."""
    text = os.fspath(directory)
    if (url := _URL.fullmatch(text)) is None:
        _refuse_buried_url(text)
        return LocalStorage(text, patience)
    layers, scheme, slashes, rest = url[1], url[2].lower(), url[3], url[4]
    if scheme in ("file", "local"):
        return LocalStorage("/" * (slashes == "/") + rest, patience)
    if slashes == "/" and not is_scheme(scheme):  # pathlib leaves one slash of a URL's two
        return LocalStorage(text, patience)
    layers = re.sub(r"(simple|file|block)?cached?::", "", layers)  # a cache would hide another job's writes
    return RemoteStorage(f"{layers}{scheme}://{rest.rstrip('/')}", patience)
