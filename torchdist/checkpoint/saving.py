"""One save, from the copy that stalls the loop to the rename that makes it count.

No rank waits for another: the last to finish its file commits the checkpoint. So one that all have
written is kept, whatever happens to the job afterwards.
"""

import shutil
import threading
import time
from collections.abc import Callable
from typing import Any

from torchdist.checkpoint import manifest
from torchdist.checkpoint.folder import Entry, Folder
from torchdist.checkpoint.shares import Share
from torchdist.checkpoint.tensorfile import Stage
from torchdist.collectives.communicator import Communicator
from torchdist.errors import CheckpointError, quote


class Save:
    """This rank's part of one save, which a thread writes."""

    def __init__(
        self,
        folder: Folder,
        entry: Entry,
        share: Share,
        stage: Stage,
        comm: Communicator,
        rotate: Callable[[], None],
    ) -> None:
        self._folder, self._entry, self._comm, self._rotate = folder, entry, comm, rotate
        self.fault: str | None = None
        stage.fill(share.tensors)
        facts = {
            "steps": entry.steps,
            "name": entry.name,
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        }
        receipt = {"facts": facts, "items": share.items, "tensors": share.index}
        self._thread = threading.Thread(
            target=self._attempt, args=(lambda: self._write(stage, receipt),), name="torchdist-save"
        )
        self._thread.start()

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self.fault = f"rank {self._comm.rank}: {quote(error)}"

    def _write(self, stage: Stage, receipt: dict[str, Any]) -> None:
        rank = self._comm.rank
        receipt["file"] = stage.write(self._folder.partial(self._entry) / manifest.file_name(rank))
        if self._folder.hand_in(self._entry, rank, self._comm.size, receipt):
            self._commit()

    def _commit(self) -> None:
        self._folder.commit(self._entry, self._comm.size)
        self._rotate()

    def _error(self, fault: str) -> CheckpointError:
        return CheckpointError(
            f"Saving step {self._entry.steps} in {self._folder.path} failed ({fault}). The earlier "
            "checkpoints are whole. Make room or mend the disk, and save again."
        )

    def finish_alone(self) -> None:
        self._thread.join()
        if self.fault is not None:
            raise self._error(self.fault)

    def finish(self) -> None:
        """On every rank: return once the checkpoint is safe, or raise why it is not."""
        self._thread.join()
        comm, partial = self._comm, self._folder.partial(self._entry)
        fault = next(filter(None, comm.gather_values(self.fault, "checkpointer.wait()")), None)
        if comm.rank == 0:
            if fault is None and partial.exists():  # a network file system hid the last receipt
                self._attempt(self._commit)
                fault = self.fault
            shutil.rmtree(partial, ignore_errors=True)
        if (fault := comm.broadcast_value(fault, "checkpointer.wait()")) is not None:
            raise self._error(fault)
