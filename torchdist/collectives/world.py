"""All the processes of the job, connected once and shared by the strategies that are open."""

import contextlib
import itertools
import os
import sys
from datetime import timedelta

import torch.distributed as dist

from torchdist import activity, environment
from torchdist.cluster import Cluster
from torchdist.collectives.calls import Operation
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.control import job as jobs
from torchdist.collectives.control import line
from torchdist.collectives.control.interfaces import interface_of
from torchdist.collectives.control.session import Session
from torchdist.collectives.control.window import Window
from torchdist.collectives.numbering import numbers_in
from torchdist.collectives.peers import PeerCommunicator
from torchdist.collectives.places import Kinship
from torchdist.collectives.transports.base import off_thread, settings_for_torch
from torchdist.collectives.transports.selection import Transports

_lone_numbers = itertools.count()


def _default_groups_settings(address: str, size: int) -> dict[str, str]:
    """Those that the user has not chosen."""
    settings = {
        # Left alone, gloo binds to what the host name resolves to, which is often loopback or nothing.
        "GLOO_SOCKET_IFNAME": interface_of(address),
        # Or an NCCL error in one of our groups has this one's monitor abort the process, minutes later.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        # Or gloo connects every pair of ranks at once, though nothing may ever use this group.
        "TORCH_GLOO_LAZY_INIT": "1" * line.is_large(size),
    }
    return environment.unchosen({name: value for name, value in settings.items() if value})


@activity.shown_as("meeting the chief", activity.WAITING)
def _meet(cluster: Cluster, timeout: float, store: dist.Store | None) -> Session:
    """Meanwhile `torchdist status` shows this rank by itself."""
    with contextlib.closing(Window(f"{cluster.host} {cluster.port}", cluster.rank, cluster.world_size)):
        return Session(cluster, timeout, store)


class World:
    """This process's connection to the job. It lasts until the last strategy that uses it has closed."""

    _open: "World | None" = None

    def __init__(self, cluster: Cluster, timeout: float, store: dist.Store | None = None) -> None:
        self.cluster, self._timeout = cluster, timeout
        self._users = 0
        self._pid = os.getpid()
        self._owns_default_group = False
        self._session = _meet(cluster, timeout, store) if cluster.world_size > 1 else None
        self._window = Window.onto(jobs.current(), cluster.world_size)
        self._numbers = itertools.count() if self._session else _lone_numbers
        self.hosts = [0]  # by rank; equal for ranks that share a host
        self.address = "127.0.0.1"  # where the other ranks reach this one
        if self._session is not None:
            try:
                self.survey(self.communicator("gloo", timeout), "get_strategy()")
            except BaseException as error:
                self._window.close()
                self._session.close(error)
                raise

    @classmethod
    def join(cls, cluster: Cluster, timeout: float, store: dist.Store | None = None) -> "World":
        """Connect, or share the open connection. Pair each call with a `leave`."""
        world = cls._open if cluster.world_size > 1 else None
        if world is None:
            world = cls(cluster, timeout, store)
            cls._open = world if cluster.world_size > 1 else cls._open
        world._users += 1
        return world

    def survey(self, ranks: Communicator, name: str) -> None:
        """Find out where the ranks are."""
        operation = Operation(name, b"", lambda _, transports: (transports.hosts, transports.address))
        self.hosts, self.address = ranks.call(operation)

    @property
    def is_shared(self) -> bool:
        return self._users > 1

    @property
    def job(self) -> jobs.Job | None:
        return None if self._session is None else self._session.job

    @property
    def has_lapsed(self) -> bool:
        return self._session is not None and self._session.link.has_lapsed

    def hide(self) -> None:
        """From `torchdist status`."""
        self._window.close()

    def limit_silence(self, seconds: float) -> None:
        if self._session is not None:
            self._session.link.limit_silence(seconds)

    def disconnect(self, how: str) -> None:
        """Leave these ranks, but not the job. The default group goes too, whoever made it."""
        self._window.job = None
        session, self._session = self._session, None
        if session is not None:
            session.close(how=how)
        if dist.is_initialized() and dist.get_backend() == "gloo":
            dist.destroy_process_group()
        elif dist.is_initialized():  # NCCL would wait for the peers, and has no public way not to
            dist.distributed_c10d._abort_process_group()
        dist.distributed_c10d._world.group_count = 0  # it names groups, and a start that failed has counted

    def reconnect(self, cluster: Cluster, store: dist.Store, term: int, patience: float) -> None:
        self._session = Session(cluster, self._timeout, store, patience)
        self.cluster, self._numbers = cluster, numbers_in(term)
        self._window.close()
        self._window = Window.onto(self._session.job, cluster.world_size)

    @property
    def local_rank(self) -> int:
        cluster = self.cluster
        if cluster.local_world_size is not None or cluster.local_rank:
            return cluster.local_rank
        return self.hosts[: cluster.rank].count(self.hosts[cluster.rank])

    def seat(self) -> tuple[str, int, int, Kinship]:
        """The key, size, rank and kinship of a new communicator of all ranks, the first of its family."""
        key = f"world {next(self._numbers)}" if self._session else f"alone {self._pid} {next(self._numbers)}"
        return f"torchdist {key}", self.cluster.world_size, self.cluster.rank, Kinship(key, None, {})

    def communicator(self, transport: str, timeout: float) -> PeerCommunicator:
        key, size, rank, kinship = self.seat()
        return PeerCommunicator(key, size, rank, transport, timeout, kinship)

    def start_default_group(self, ranks: Communicator, signature: str, backend: str, timeout: float) -> None:
        """Make torch.distributed's default group, for other libraries, unless the user has."""

        def start(_: object, transports: Transports) -> None:
            if dist.is_initialized():
                return
            store = dist.PrefixStore("default", transports.store) if self._session else dist.HashStore()
            patience, hook = timedelta(seconds=max(timeout, 60)), sys.excepthook
            with settings_for_torch(_default_groups_settings(transports.address, ranks.size)):
                off_thread(
                    lambda: dist.init_process_group(
                        backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=patience
                    ),
                    transports.watchdog,
                )
            if self._owns_default_group:  # or tracebacks would gain another "[rank0]:" each time
                sys.excepthook = hook
            self._owns_default_group = True

        ranks.call(Operation(signature, b"", start))

    def leave(self, error: BaseException | None = None) -> None:
        self._users -= 1
        if self._users:
            return
        if World._open is self:
            World._open = None
        self._window.close()
        healthy = self._session is None or (error is None and not self._session.job.troubled)
        if self._session is not None:
            self._session.close(error)
        # Shutting NCCL down waits for the peers, which after a failure may never come.
        if self._owns_default_group and dist.is_initialized() and (healthy or dist.get_backend() == "gloo"):
            dist.destroy_process_group()
