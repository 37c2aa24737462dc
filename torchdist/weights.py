"""A checkpoint's model, for a process that needs nothing else."""

import functools
import os
from collections import OrderedDict
from typing import Any

from torchdist import values
from torchdist.checkpoint import choosing, folder
from torchdist.checkpoint.storage import storage_at
from torchdist.checkpoint.training import default_timeout
from torchdist.embedding.growing.state import sorted_by_key
from torchdist.errors import CheckpointError, CheckpointMismatchError
from torchdist.regions import Stored


def _read(place: folder.Folder, item: str, entry: folder.Entry) -> dict[str, Any]:
    checkpoint = place.open(entry)
    checkpoint.verify()
    if checkpoint.kind(item) not in ("module", "object"):
        modules = [name for name in checkpoint.manifest["items"] if checkpoint.kind(name) == "module"]
        raise CheckpointMismatchError(
            f"{checkpoint.path} holds no {item!r}. Its modules are: {', '.join(modules) or 'none'}. Name one "
            "with item=, or --item."
        )
    read = functools.cache(Stored.read)  # tied weights stay tied
    return OrderedDict(
        (key, read(value) if isinstance(value, Stored) else values.read_all(value))
        for key, value in checkpoint.state(item).items()
    )


def load_weights(
    directory: str | os.PathLike[str],
    name: str | None = None,
    *,
    item: str = "model",
    step: int | None = None,
) -> dict[str, Any]:
    """Return the newest checkpoint's model as a whole `state_dict` on the CPU. It needs no strategy.

        model.load_state_dict(td.load_weights("runs/a", "best"))

    `directory` may be an fsspec URL. `name` or `step` picks a checkpoint, and `item` is the model's keyword
    in the `Checkpointer`. Raises FileNotFoundError if there is no such checkpoint, and `CheckpointError` if
    all are damaged.
    """
    choosing.check(name, step)
    place = folder.Folder(storage_at(directory, default_timeout()))
    while True:
        listed = place.entries()
        if not (entries := choosing.matching(listed, name, step)):
            raise FileNotFoundError(choosing.absence(place, listed, name, step))
        try:
            return sorted_by_key(place.first_whole(entries, functools.partial(_read, place, item)))
        except CheckpointError:
            if place.entries() == listed:  # otherwise a running job has rotated them meanwhile
                raise
