"""One save, from the copy that stalls the loop to the manifest that makes it count.

Each rank's thread writes its files, and mails the chief a receipt. The chief's then writes the manifest. So
no host has to see another's files, and no rank's training waits for another's disk.
"""

import contextlib
import json
import logging
import os
import threading
import traceback
from typing import Any, Protocol

from torchdist import clock, exiting
from torchdist.checkpoint import manifest, ownership, tensorfile
from torchdist.checkpoint.folder import Entry, Folder
from torchdist.checkpoint.storage.base import Contents
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.control import job as jobs
from torchdist.errors import CheckpointError, quote

logger = logging.getLogger("torchdist")

_unreported: list["Save"] = []


class Committer(Protocol):
    """The chief's part in ending a save."""

    def commit(self, entry: Entry, receipts: list[dict[str, Any]]) -> None: ...
    def abandon(self, entry: Entry) -> None: ...


class Save:
    """This rank's part of one save, which a thread writes."""

    def __init__(
        self, folder: Folder, entry: Entry, topic: str, comm: Communicator, committer: Committer
    ) -> None:
        self._folder, self._entry, self._topic = folder, entry, topic
        self._comm, self._committer = comm, committer
        self._job = jobs.current() if comm.size > 1 else None
        self._thread: threading.Thread | None = None
        self._indexes: list[bytes] | None = None
        self.name = entry.name
        self.fault: str | None = None
        self.receipt: dict[str, Any] = {}

    def start(self, files: dict[str, Contents], receipt: dict[str, Any], indexes: list[bytes] | None) -> None:
        """In a large job a host's first rank has all its `indexes` of tensors, and the others none."""
        self.receipt, self._indexes = receipt, indexes
        self._thread = threading.Thread(target=self._run, args=(files,), name="torchdist-save")
        self._thread.start()
        _unreported.append(self)

    def give_up(self, error: BaseException) -> None:
        """In place of `start`, so that the chief does not wait for this rank."""
        self._note(error)
        self._hand_in()

    def _note(self, error: BaseException) -> None:
        words = str(error).rstrip(".") if isinstance(error, CheckpointError) else quote(error)
        self.fault = self.fault or f"rank {self._comm.rank}: {words}"

    def _for_the_chief(self) -> dict[str, Any]:
        if self._indexes is None:
            return self.receipt
        return {**self.receipt, "tensors": manifest.combine(map(json.loads, self._indexes))}

    def _hand_in(self) -> None:
        if self._job is not None and self._comm.rank != 0:
            self._job.post(
                self._topic,
                json.dumps({"fault": self.fault} if self.fault else self._for_the_chief()).encode(),
            )

    def _run(self, files: dict[str, Contents]) -> None:
        start, is_stalled = clock.now(), False
        try:
            while files:
                name, contents = files.popitem()
                self.receipt["files"][name] = tensorfile.describe(contents)
                self._folder.storage.write(
                    name if manifest.is_frozen_file(name) else f"{self._entry}/{name}", contents
                )
        except Exception as error:
            is_stalled = isinstance(error, TimeoutError)
            self._note(error)
        self._hand_in()
        if self._comm.rank == 0 and not is_stalled:
            try:
                self._conclude(self._folder.storage.patience + clock.now() - start)
            except Exception as error:
                self._note(error)

    def _conclude(self, seconds: float) -> None:
        receipts = [self._for_the_chief()]
        if self._job is not None and self._job.mailbox is not None:
            seconds += self._job.timeout / 10  # so that a rank whose own disk has stalled says so first
            receipts += map(
                json.loads, self._job.mailbox.collect(self._topic, range(1, self._comm.size), seconds)
            )
        self.fault = self.fault or next((each["fault"] for each in receipts if "fault" in each), None)
        if self.fault is None:
            self._committer.commit(self._entry, receipts)
            logger.info("Saved step %d in %s/%s", self._entry.steps, self._folder, self._entry)
        elif "TimeoutError" not in self.fault:
            with contextlib.suppress(OSError):
                self._committer.abandon(self._entry)

    @property
    def is_under_way(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def join(self) -> None:
        assert self._thread is not None
        self._thread.join()

    def _report(self, fault: str | None) -> None:
        with contextlib.suppress(ValueError):
            _unreported.remove(self)
        if fault is not None:
            raise CheckpointError(
                f"Saving step {self._entry.steps} in {self._folder} failed ({fault}). The earlier "
                "checkpoints are whole. Make room or mend the storage, and save again."
            )

    def finish_alone(self) -> None:
        """Raise if this rank has failed and nobody was told yet. The chief knows of every rank."""
        self.join()
        self._report(self.fault if self in _unreported else None)

    def finish(self) -> None:
        """On every rank: return once the checkpoint is safe, or raise why it is not."""
        self.join()
        self._report(next(filter(None, self._comm.gather_values(self.fault, "checkpointer.wait()")), None))


def finish_and_release() -> None:
    """Let the saves under way end, and leave their directories free for other processes."""
    for save in list(_unreported):
        save.join()
    ownership.release_all()


def _finish_at_exit() -> None:
    has_failed = False
    for save in list(_unreported):
        try:
            save.finish_alone()
        except CheckpointError as error:
            has_failed = True
            traceback.print_exception(error, limit=0)
    ownership.release_all()
    if has_failed:
        exiting.fail()


exiting.before_exit(_finish_at_exit)
os.register_at_fork(after_in_child=_unreported.clear)
