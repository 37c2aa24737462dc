"""Which checkpoint a user means, and what to tell one who finds none."""

import logging
import re
from pathlib import Path

from torchdist.arguments import is_integer
from torchdist.callsite import warn
from torchdist.checkpoint import folder, manifest
from torchdist.checkpoint.folder import Entry, Folder
from torchdist.errors import CheckpointError

_FOREIGN = re.compile(r".*\.(pth?|ckpt|safetensors|distcp)|pytorch_model.*\.bin|checkpoint-[0-9]+")
_LOOKED_INTO = 20  # of a directory's entries

logger = logging.getLogger("torchdist")


def check(name: object, step: object) -> None:
    folder.check_name(name)
    if step is not None and not is_integer(step):
        raise ValueError(f"step must be a whole number or None, not {step!r:.40}.")


def matching(entries: list[Entry], name: str | None, step: int | None) -> list[Entry]:
    """A name is the one that it was saved under, or its folder's."""
    return [each for each in entries if name in (None, each.name, str(each)) and step in (None, each.steps)]


def absence(place: Folder, entries: list[Entry], name: str | None, step: int | None) -> str:
    """Says that there is no such checkpoint, and what there is instead."""
    which = f" named {name!r}" * (name is not None) + f" of step {step}" * (step is not None)
    words = f"{place} holds no checkpoint{which}."
    if not entries:
        return f"{words} {_hint(place)}".strip()
    names = ", ".join(sorted({each.name for each in entries if each.name})) or "none"
    steps = ", ".join(map(str, sorted({each.steps for each in entries})[-20:]))
    return f"{words} The names there are: {names}. The steps are: {steps}."


def _holds_checkpoints(place: Folder, name: str) -> bool:
    try:
        return bool(folder.entries_among(place.storage.names(name)))
    except (NotADirectoryError, PermissionError):
        return False


def _is_one_checkpoint(names: list[str]) -> bool:
    return manifest.MANIFEST in names and manifest.file_name(0) in names


def _hint(place: Folder) -> str:
    """Signs that the user meant another directory."""
    names = sorted(name for name in place.storage.names() if name[0] != ".")
    if _is_one_checkpoint(names):
        return "It is one itself: give the directory above it, and choose this one by its step."
    if inner := [name for name in names[:_LOOKED_INTO] if _holds_checkpoints(place, name)]:
        return f"These directories in it do: {', '.join(inner)}."
    if foreign := list(filter(_FOREIGN.fullmatch, names)):
        return f"It holds {foreign[0]}, which is not torchdist's format. Load it with what wrote it."
    if place.storage.is_remote and any((stray := Path(str(place))).glob("*-step-*")):
        return f"An earlier release took this URL for the folder {stray.absolute()}. Upload what that holds."
    return ""


def report_fresh_start(place: Folder, entries: list[Entry], name: str | None, step: int | None) -> None:
    """A run never starts from scratch without a word, nor at all where that cannot be meant."""
    words = absence(place, entries, name, step)
    if step is not None or _is_one_checkpoint(place.storage.names()):
        raise CheckpointError(words)
    if words.endswith("holds no checkpoint."):
        logger.warning("torchdist: %s Starting from scratch.", words)
    else:
        warn(f"{words} Nothing was restored.")
