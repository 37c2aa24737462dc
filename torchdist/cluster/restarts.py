"""How a job tells its launcher, through their store, which of its tasks can be restarted alone."""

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
