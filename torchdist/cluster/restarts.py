"""How a job tells its launcher, through their store, which of its tasks can be restarted alone."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

_KEYS = {False: "torchdist/restart/worker", True: "torchdist/restart/server"}


def announce(store: dist.Store, is_server: bool, processes: int) -> None:
    """A task of this role is that many consecutive ranks. 0 if the job cannot go on after losing one."""
    store.set(_KEYS[is_server], str(processes))


def is_known(store: dist.Store) -> bool:
    """Whether the workers have got as far as saying."""
    return store.check([_KEYS[False]])


def read(store: dist.Store, rank: int, is_server: bool) -> range:
    """The ranks to restart when this one dies. A task that has not spoken yet has nothing to lose."""
    size = int(store.get(_KEYS[is_server])) if store.check([_KEYS[is_server]]) else 1
    return range(rank - rank % size, rank - rank % size + size) if size else range(0)


def note_served(store: dist.Store, rank: int, is_served: bool) -> None:
    """Whether this worker has reached the servers since it was last started."""
    store.set(f"torchdist/served/{rank}", "1" * is_served)


def is_served(store: dist.Store, rank: int) -> bool:
    """Of a worker that was noted."""
    return bool(store.get(f"torchdist/served/{rank}"))


# With min_replicas

_RUN = "torchdist/run"


class Run(NamedTuple):
    """What the ranks on the launcher's host have said of their `checkpointer.run`."""

    is_on: bool = False  # if so, the job can do without any one of them
    location: str = ""  # at which a replacement can join
    lost: Sequence[int] = ()  # pids that the job has gone on without


def read_run(store: dist.Store) -> Run:
    return Run(*json.loads(store.get(_RUN))) if store.check([_RUN]) else Run()


def was_admitted(store: dist.Store, pid: int) -> bool:
    return store.check([f"{_RUN}/{pid}"])


def is_outlived(store: dist.Store, pid: int) -> bool:
    """Whether the job goes on, or has gone on, without that process."""
    run = read_run(store)
    return run.is_on or pid in run.lost or store.check([f"{_RUN}/{pid}/left"])


class LauncherNotes:
    """A rank's end of that. Under any other launcher than ours it has no store, and does nothing."""

    def __init__(self, store: dist.Store | None) -> None:
        self._store, self._lost = store, list[int]()

    def _write(self, run: Run) -> None:
        if self._store is not None:
            self._store.set(f"{_RUN}/{os.getpid()}", "")
            self._store.set(_RUN, json.dumps(run))
            self._store.check([_RUN])  # `set` does not wait for the store

    def note_running(self, location: str, lost: list[int]) -> None:
        self._lost = lost
        self._write(Run(True, location, lost))

    def note_left(self) -> None:
        if self._store is not None:
            self._store.set(key := f"{_RUN}/{os.getpid()}/left", "")
            self._store.check([key])

    def note_over(self) -> None:
        self._write(Run(lost=self._lost))
