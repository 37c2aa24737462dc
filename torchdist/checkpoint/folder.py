"""A directory of checkpoints. Each appears and disappears by one rename."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torchdist.callsite import warn
from torchdist.checkpoint import manifest
from torchdist.errors import CheckpointError

T = TypeVar("T")

_NAME = r"\w[\w.=+-]{0,99}"
_ENTRY = re.compile(rf"(\.partial-|\.old-)?([0-9]{{6,}})-step-([0-9]+)(?:-({_NAME}))?")
_CLAIM = "claim"


class Entry(NamedTuple):
    """What a checkpoint's directory is called."""

    serial: int  # counts the saves in this directory, so a step that is saved again comes later
    steps: int
    name: str | None

    def __str__(self) -> str:
        return f"{self.serial:06d}-step-{self.steps}{'' if self.name is None else '-' + self.name}"


def check_name(name: object) -> None:
    if name is not None and not (
        isinstance(name, str) and re.fullmatch(_NAME, name) and len(name.encode()) < 200
    ):
        raise ValueError(
            "A checkpoint's name is up to 100 letters, digits and _ . = + -, such as 'best'; not "
            f"{name!r:.120}."
        )


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def first_whole(folder: Path, entries: list[Entry], attempt: Callable[[Entry], T], report: bool = True) -> T:
    """What `attempt` makes of the first entry for which it does not raise Damaged."""
    faults = []
    for entry in entries:
        try:
            result = attempt(entry)
        except manifest.Damaged as fault:
            faults.append(f"{entry}: {fault}")
            continue
        if faults and report:
            warn(f"{folder} holds damaged checkpoints ({'; '.join(faults)}). Using {entry} instead.")
        return result
    raise CheckpointError(
        f"Every checkpoint in {folder} is damaged ({'; '.join(faults)}). Put one back from a copy, or move "
        "them away to start afresh."
    )


class Folder:
    """Lists, begins, commits and rotates the checkpoints in one directory."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()

    def _scan(self) -> list[tuple[Entry, str]]:
        """Newest first, each with the prefix that marks it as unfinished or discarded."""
        try:
            matches = filter(None, map(_ENTRY.fullmatch, os.listdir(self.path)))
        except FileNotFoundError:
            return []
        found = [(Entry(int(match[2]), int(match[3]), match[4]), match[1] or "") for match in matches]
        return sorted(found, key=lambda pair: -pair[0].serial)

    def entries(self) -> list[Entry]:
        return [entry for entry, prefix in self._scan() if not prefix]

    def partial(self, entry: Entry) -> Path:
        return self.path / f".partial-{entry}"

    def begin(self, steps: int, name: str | None) -> Entry:
        scanned = self._scan()
        for entry, prefix in scanned:
            if prefix:  # from a run that was killed, and perhaps why the disk is full
                shutil.rmtree(self.path / f"{prefix}{entry}", ignore_errors=True)
        entry = Entry(scanned[0][0].serial + 1 if scanned else 1, steps, name)
        self.partial(entry).mkdir(parents=True)
        if not scanned:
            sync_directory(self.path.parent)
        return entry

    def hand_in(self, entry: Entry, rank: int, ranks: int, receipt: dict[str, Any]) -> bool:
        """Say what this rank wrote. True for the one rank that finds every receipt there, and must commit."""
        partial = self.partial(entry)
        _publish(partial / f"{rank}.receipt", json.dumps(receipt))
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            if sum(name.endswith(".receipt") for name in os.listdir(partial)) == ranks:
                (partial / _CLAIM).touch(exist_ok=False)
                return True
        return False

    def commit(self, entry: Entry, ranks: int) -> None:
        partial, final = self.partial(entry), self.path / str(entry)
        receipts = [f"{rank}.receipt" for rank in range(ranks)]
        _publish(
            partial / manifest.MANIFEST,
            manifest.compose([json.loads((partial / name).read_bytes()) for name in receipts]),
        )
        sync_directory(partial)
        partial.rename(final)
        sync_directory(self.path)
        for name in (*receipts, _CLAIM):
            (final / name).unlink(missing_ok=True)

    def rotate(self, newest: Entry, keep: int | None, since: int, damaged: Collection[Entry]) -> None:
        """Drop what `newest` replaces. Unnamed ones from before the serial `since` are another run's."""
        alike = [each for each in self.entries() if each.name == newest.name and each.serial <= newest.serial]
        if newest.name is None:
            alike = [each for each in alike if each.serial >= since and each not in damaged and keep]
        for entry in alike[1 if newest.name else keep :]:
            old = self.path / f".old-{entry}"
            (self.path / str(entry)).rename(old)
            shutil.rmtree(old, ignore_errors=True)
