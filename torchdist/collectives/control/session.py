"""Joining a job of several processes, and leaving it with a reason."""

import os
import resource
import sys
import time
import weakref
from types import TracebackType

import torch.distributed as dist

from torchdist.cluster import Cluster
from torchdist.collectives.control import job as jobs
from torchdist.collectives.control import line, liveness, stores
from torchdist.collectives.control.links import Link
from torchdist.collectives.control.monitor import Monitor
from torchdist.collectives.control.monitor_link import MonitorLink
from torchdist.collectives.control.rank_link import RankLink
from torchdist.collectives.control.rendezvous import Rendezvous
from torchdist.errors import quote

_LINGER_SECONDS = 5.0
_DESCRIPTORS_A_RANK = (
    8  # at worst: gloo's groups connect every pair of ranks for CPU tables and sharded weights
)


def _allow_descriptors(more: int) -> None:
    """The usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := 512 + more):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


class Session:
    """This process's membership of the job. While it is open, it is the current job."""

    def __init__(
        self, cluster: Cluster, timeout: float, store: dist.Store | None = None, patience: float | None = None
    ) -> None:
        """With `patience`, the chief is known to be listening, and has that long to answer."""
        liveness.silence_limit()  # a bad one is refused before any wait
        self._timeout, deadline = timeout, time.monotonic() + (patience or timeout)
        self._monitor: Monitor | None = None
        self.link: Link
        self.closed = False
        _allow_descriptors(_DESCRIPTORS_A_RANK * cluster.world_size)
        is_large = line.is_large(cluster.world_size)
        if store is None and (cluster.rank == 0 or not is_large or dist.is_initialized()):
            store = stores.open_store(cluster, timeout)
        self._rendezvous, jobs_store = (
            Rendezvous(cluster, store, timeout, deadline),
            None if is_large else store,
        )
        if cluster.rank == 0:
            self.job = self._host(cluster.world_size, jobs_store)
        else:
            self.job = self._call(cluster.world_size, jobs_store, is_announced=patience is not None)
        jobs.switch(self.job)
        self.link.start()
        _open.add(self)
        self._next_hook = sys.excepthook
        sys.excepthook = self._on_uncaught

    def _host(self, world_size: int, store: dist.Store | None) -> jobs.Job:
        self._monitor = Monitor(world_size)
        job = jobs.Job.hosting(self._monitor, self._rendezvous.process, store, self._timeout)
        self.link = link = MonitorLink(
            self._monitor, job.process.machine, self._rendezvous.token, self._timeout
        )
        try:
            self._rendezvous.announce(link, self._monitor)
        except BaseException:
            link.drop_sockets()
            raise
        return job

    def _call(self, world_size: int, store: dist.Store | None, is_announced: bool) -> jobs.Job:
        rendezvous = self._rendezvous
        connection, chief, early = rendezvous.call(is_announced)
        process = rendezvous.process
        self.link = link = RankLink(
            connection, process.rank, world_size, chief, rendezvous.token, self._timeout
        )
        job = jobs.Job(process, chief, store, self._timeout, link.line.send)
        link.deliver_to(job.receive, early)
        return job

    def disown(self) -> None:
        if not self.closed:
            self.closed = True
            self.link.drop_sockets()

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._next_hook(kind, error, traceback)
        if not hasattr(sys, "ps1") and not sys.flags.interactive:  # at a prompt the process lives on
            self.close(error)

    def close(self, error: BaseException | None = None, how: str | None = None) -> None:
        """`how` gives the peers another reason than an error, and ends their waits as one does."""
        if self.closed:
            return
        self.closed = True
        if isinstance(error, SystemExit) and not error.code:
            error = None
        finished = error is None and how is None
        # The last call's verdict, as of a save before exiting with 75, may still be going down the tree.
        is_orderly = (finished or isinstance(error, SystemExit)) and not self.job.troubled
        self.job.leave(
            how or (f"raised {quote(error)}" if error else "finished without making this call"), finished
        )
        try:
            if self._monitor is not None and is_orderly:
                self._linger(self._monitor, self._timeout if finished else _LINGER_SECONDS)
        finally:
            self._rendezvous.close()
            self.link.stop()
            jobs.switch(None)
            if sys.excepthook == self._on_uncaught:
                sys.excepthook = self._next_hook

    def _linger(self, monitor: Monitor, longest: float) -> None:
        """Keep the monitor up while the others complete their last calls, or run groups of their own."""
        start = time.monotonic()
        while len(monitor.departures.keys() | monitor.silent.keys()) < monitor.world_size:
            is_needed = monitor.serves_others() or line.is_large(monitor.world_size)  # or for its store
            if time.monotonic() - start >= (longest if is_needed else _LINGER_SECONDS):
                return
            time.sleep(0.01)


_open: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _disown_all() -> None:
    for session in list(_open):
        session.disown()


os.register_at_fork(after_in_child=_disown_all)
