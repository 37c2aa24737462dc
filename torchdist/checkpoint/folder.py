"""A directory of checkpoints. Nothing in it is ever renamed.

A checkpoint is written in place, and its manifest last. While it is written or deleted, a mark lies beside
it. So a folder with no whole manifest is unfinished if it has a mark, and damaged if it has none.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from torchdist.callsite import warn
from torchdist.checkpoint import manifest
from torchdist.checkpoint.manifest import Checkpoint
from torchdist.checkpoint.reading import Damaged
from torchdist.checkpoint.storage import Storage
from torchdist.checkpoint.storage.base import Contents
from torchdist.errors import CheckpointError, CheckpointMismatchError

T = TypeVar("T")

_NAME = r"\w[\w.=+-]{0,99}"
_ENTRY = re.compile(rf"([0-9]{{6,}})-step-([0-9]+)(?:-({_NAME}))?")
_MARK = re.compile(r"\.unfinished-([0-9]{6,})")
_FORMAT_1_LEFTOVER = re.compile(rf"\.(?:partial|old)-{_ENTRY.pattern}")


class Entry(NamedTuple):
    """What a checkpoint's folder is called."""

    serial: int  # counts the saves in this directory, so a step that is saved again comes later
    steps: int
    name: str | None

    def __str__(self) -> str:
        return f"{self.serial:06d}-step-{self.steps}{'' if self.name is None else '-' + self.name}"


def entries_among(names: Iterable[str]) -> list[Entry]:
    """Newest first."""
    found = [
        Entry(int(each[1]), int(each[2]), each[3]) for each in filter(None, map(_ENTRY.fullmatch, names))
    ]
    return sorted(found, key=lambda entry: -entry.serial)


def check_name(name: object) -> None:
    if name is not None and not (
        isinstance(name, str) and re.fullmatch(_NAME, name) and len(name.encode()) < 200
    ):
        raise ValueError(
            "A checkpoint's name is up to 100 letters, digits and _ . = + -, such as 'best'; not "
            f"{name!r:.120}."
        )


def _mark(serial: int) -> str:
    return f".unfinished-{serial:06d}"


def _marked(names: Iterable[str]) -> set[int]:
    return {int(each[1]) for each in filter(None, map(_MARK.fullmatch, names))}


class Folder:
    """Lists, commits and deletes the checkpoints in one directory."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._frozen_files: dict[Entry, set[str]] = {}

    def __str__(self) -> str:
        return str(self.storage)

    # Reading

    def open(self, entry: Entry) -> Checkpoint:
        return Checkpoint(self.storage, str(entry))

    def _has_manifest(self, entry: Entry) -> bool:
        try:
            with contextlib.suppress(CheckpointMismatchError):  # a newer release's
                self.open(entry)
        except Damaged:
            return False
        return True

    def entries(self, names: list[str] | None = None) -> list[Entry]:
        """The finished ones, newest first. `names` is the directory's listing, if that is at hand."""
        names = self.storage.names() if names is None else names
        marked = _marked(names)
        return [
            each for each in entries_among(names) if each.serial not in marked or self._has_manifest(each)
        ]

    def abandoned(self, entries: list[Entry]) -> list[int]:
        """The serials that the run had gone back past, by the first of these manifests that can be read."""
        for entry in entries:
            with contextlib.suppress(CheckpointError):
                return list(self.open(entry).manifest.get("abandoned", []))
        return []

    def first_whole(self, entries: Iterable[Entry], attempt: Callable[[Entry], T], report: bool = True) -> T:
        """What `attempt` makes of the first entry for which it does not raise Damaged."""
        faults = []
        for entry in entries:
            try:
                result = attempt(entry)
            except Damaged as fault:
                faults.append(f"{entry}: {fault}")
                continue
            if faults and report:
                warn(f"{self} holds damaged checkpoints ({'; '.join(faults)}). Using {entry} instead.")
            return result
        raise CheckpointError(
            f"Every checkpoint in {self} that would do is damaged ({'; '.join(faults)}). Put one back from a "
            f"copy, or move them away, with the folder {manifest.FROZEN} if there is one, to start afresh."
        )

    # For the directory's owner

    def last_serial(self) -> int:
        names = self.storage.names()
        frozen = self._frozen_serials().values() if manifest.FROZEN in names else ()
        return max([0, *_marked(names), *frozen, *(entry.serial for entry in entries_among(names))])

    def _frozen_serials(self) -> dict[str, int]:
        names = {f"{manifest.FROZEN}/{name}": name for name in self.storage.names(manifest.FROZEN)}
        return {
            path: int(name.partition("-")[0]) for path, name in names.items() if manifest.is_frozen_file(path)
        }

    def mark(self, serial: int) -> None:
        self.storage.note(_mark(serial))

    def unmark(self, serial: int) -> None:
        self.storage.remove(_mark(serial))

    def commit(self, entry: Entry, text: str) -> None:
        self.storage.write(f"{entry}/{manifest.MANIFEST}", Contents([text.encode()]))
        self.unmark(entry.serial)

    def discard(self, entry: Entry) -> None:
        self.mark(entry.serial)
        self.storage.remove(f"{entry}/{manifest.MANIFEST}")
        self.storage.remove_folder(str(entry))
        if str(entry) not in self.storage.names():  # or else it is tried again at the next sweep
            self.unmark(entry.serial)

    def sweep(self, last: int) -> None:
        """Delete what saves up to that serial have left unfinished, and frozen weights that none needs."""
        names = self.storage.names()
        finished, marked = self.entries(names), _marked(names)
        for name in filter(_FORMAT_1_LEFTOVER.fullmatch, names):
            self.storage.remove_folder(name)
        for entry in entries_among(names):
            if entry not in finished and entry.serial <= last:
                marked.discard(entry.serial)
                self.discard(entry)
        for serial in marked:
            if serial <= last:
                self.unmark(serial)
        if manifest.FROZEN in names:
            self._sweep_frozen(names, finished, last)

    def _sweep_frozen(self, names: list[str], finished: list[Entry], last: int) -> None:
        needed, unreadable = set(), 0
        for entry in finished:
            try:
                if entry not in self._frozen_files:
                    self._frozen_files[entry] = set(
                        filter(manifest.is_frozen_file, self.open(entry).manifest["files"])
                    )
                needed |= self._frozen_files[entry]
            except CheckpointError:  # it may be mended, and may need any file that is as old
                unreadable = max(unreadable, entry.serial)
        spare = {path for path, serial in self._frozen_serials().items() if unreadable < serial <= last}
        spare -= needed
        for name in names if spare else ():
            if name[0] != "." and name != manifest.FROZEN and not _ENTRY.fullmatch(name):
                with contextlib.suppress(CheckpointError, OSError):  # it may be one that a user has renamed
                    spare -= set(Checkpoint(self.storage, name).manifest["files"])
        for path in spare:
            self.storage.remove(path)
