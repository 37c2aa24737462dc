"""The chief's dealings with the directory: owning it, committing each save, and rotating."""

import contextlib
from typing import Any

from torchdist.callsite import warn
from torchdist.checkpoint import manifest
from torchdist.checkpoint.folder import Entry, Folder
from torchdist.checkpoint.ownership import Ownership
from torchdist.checkpoint.rotation import Rotation
from torchdist.errors import CheckpointError, quote


class Writer:
    """One checkpointer's hold on its directory. Only the chief's is used."""

    def __init__(self, folder: Folder, keep: int | None) -> None:
        self._folder, self._rotation = folder, Rotation(keep)
        self.seen: set[Entry] | None = None  # what the directory held at the restore, and this run's since
        self._ownership: Ownership | None = None
        self._claiming: Ownership | None = None
        self._strangers: list[Entry] = []
        self.chiefs: set[Entry] = set()  # on another rank: those that this run has begun

    def claim(self) -> bool:
        """Become the directory's owner. False while that is still being settled: ask again."""
        held = self._ownership
        if held is not None and not held.is_over:
            if self._folder.storage.is_remote or not held.was_emptied():
                return True
            held.release()
        self._claiming = Ownership.of(self._folder)
        if not self._claiming.claim():
            return False
        self._ownership, self._claiming = self._claiming, None
        found = self._folder.entries()
        if self.chiefs:  # this rank is the chief's successor
            self._rotation.own = (self._rotation.own | self.chiefs) & set(found)
            self.seen, self.chiefs = {*(self.seen or ()), *self.chiefs}, set()
        self._strangers = [entry for entry in found if entry not in (self.seen or ())]
        return True

    @property
    def is_owner(self) -> bool:
        return self._ownership is not None and not self._ownership.is_over

    def release(self) -> None:
        if self._ownership is not None:
            self._ownership.release()

    def go_on_from(
        self, restored: Entry, found: list[Entry], abandoned: list[int], damaged: set[Entry]
    ) -> None:
        self.seen, self._strangers = set(found), []
        self._rotation.adopt(found, restored, abandoned, damaged)

    def frozen_files(self) -> list[str] | None:
        """Those that are there. None in a bucket, where asking would stall the loop: `commit` checks."""
        return None if self._folder.storage.is_remote else self._list_frozen()

    def _list_frozen(self) -> list[str]:
        return [f"{manifest.FROZEN}/{name}" for name in self._folder.storage.names(manifest.FROZEN)]

    def begin(self, steps: int, name: str | None) -> Entry:
        assert self._ownership is not None
        if any(entry.name in (None, name) for entry in self._strangers):
            self._strangers = []
            since = "and restore() was not called" if self.seen is None else "written since this one began"
            warn(
                f"{self._folder} holds another run's checkpoints, {since}. They are kept, but this run's now "
                "count as the newest. Give each run its own directory, or call restore() to go on from them."
            )
        return Entry(self._ownership.take_serial(), steps, name)

    def commit(self, entry: Entry, receipts: list[dict[str, Any]]) -> None:
        assert self._ownership is not None
        try:
            self._ownership.confirm()
            receipts[0]["facts"]["abandoned"] = sorted(self._rotation.abandoned)
            text = manifest.compose(receipts)
            self._check_present(
                {name for each in receipts for name in each["files"] if manifest.is_frozen_file(name)}
            )
        except CheckpointError:
            with contextlib.suppress(OSError):
                self._folder.discard(entry)
            raise
        self._folder.commit(entry, text)
        self.seen = {*(self.seen or ()), entry}
        replaced = self._rotation.add(entry)
        try:
            self._ownership.reserve()
            for older in replaced:
                self._folder.discard(older)
            self._folder.sweep(entry.serial)
        except OSError as error:
            warn(f"{entry} is saved, but older ones in {self._folder} could not be deleted ({quote(error)}).")

    def _check_present(self, files: set[str]) -> None:
        if files and self._folder.storage.is_remote and (missing := files - set(self._list_frozen())):
            raise CheckpointError(f"{min(missing)}, which held frozen weights, has been deleted")

    def abandon(self, entry: Entry) -> None:
        """Every rank has stopped writing it. It may be why the disk is full."""
        assert self._ownership is not None
        self._folder.discard(entry)
        if not self._ownership.is_over:
            self._folder.sweep(entry.serial)
