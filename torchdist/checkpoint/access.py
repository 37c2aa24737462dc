"""Finds out before training, and not at the first save, whether every rank can use the directory."""

import contextlib
import errno
import secrets
import time
from collections.abc import Callable
from typing import Any

from torchdist import clock
from torchdist.checkpoint import folder
from torchdist.checkpoint.storage import Storage
from torchdist.collectives.communicator import Communicator
from torchdist.errors import CheckpointError, name_ranks, quote

CERTAIN_SECONDS = 2.0  # where nothing is cached: in a bucket, or on the hosts' own disks
_CACHED_SECONDS = 65.0  # NFS and gcsfuse cache what a directory holds for up to a minute

Together = Callable[[Callable[[], Any]], Any]  # runs it on every rank, and raises on all if it fails on one


def _try_writing(storage: Storage, name: str) -> tuple[bool, str | None]:
    """Whether it was written, and why it never will be."""
    try:
        if name.endswith("-0"):  # the chief also deletes
            storage.note(f"{name}-spare")
            storage.remove(f"{name}-spare")
        storage.note(name)
    except TimeoutError:
        raise
    except OSError as error:
        # A killed save may be what fills the disk, and the next one clears it away.
        return False, None if error.errno in (errno.ENOSPC, errno.EDQUOT) else quote(error)
    return True, None


def probe(storage: Storage, comm: Communicator, call: str, together: Together, writes: bool) -> str | None:
    """Raise if the ranks do not share the directory. Returns why some rank cannot write there, if so."""
    listed = together(storage.names)
    token, newest = comm.broadcast_value(
        [secrets.token_hex(8), list(map(str, folder.entries_among(listed)[:1]))], call
    )
    marks = [f".probe-{token}-{rank}" for rank in range(comm.size)]
    is_written, fault = together(lambda: _try_writing(storage, marks[comm.rank]) if writes else (False, None))
    try:
        written, faults, disks = zip(
            *comm.gather_values([is_written, fault, storage.private_disk()], call), strict=True
        )
        if comm.size > 1:
            is_certain = storage.is_remote or (all(disks) and len(set(disks)) > 1)
            seconds = CERTAIN_SECONDS if is_certain else _CACHED_SECONDS
            # Without marks, as in a job that only reads, the newest checkpoint serves.
            wanted = [mark for mark, there in zip(marks, written, strict=True) if there] or newest
            _await_visible(storage, comm, call, together, wanted, seconds)
    finally:
        if is_written:
            with contextlib.suppress(OSError):
                storage.remove(marks[comm.rank])
    return next(
        (f"rank {rank} cannot write to {storage} ({each})" for rank, each in enumerate(faults) if each), None
    )


def _await_visible(
    storage: Storage, comm: Communicator, call: str, together: Together, wanted: list[str], seconds: float
) -> None:
    deadline = clock.now() + seconds
    while True:
        names = set(together(storage.names))
        own = [names.issuperset(wanted), names.issuperset(wanted[:1]), clock.now() > deadline]
        sees_all, sees_first, is_late = zip(*comm.gather_values(own, call), strict=True)
        if all(sees_all):
            return
        if is_late[0]:
            blind = [
                rank for rank, sees in enumerate(sees_all if all(sees_first) else sees_first) if not sees
            ]
            raise CheckpointError(
                f"The directory {storage} is not shared: {name_ranks(blind)} cannot see what the others "
                "have there. Give every rank the same directory, on a file system or in a bucket that all "
                "hosts share."
            )
        time.sleep(0.1)
