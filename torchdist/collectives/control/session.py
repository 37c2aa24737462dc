"""Joining a job of several processes, and leaving it with a reason."""

import dataclasses
import json
import math
import os
import secrets
import select
import socket
import sys
import time
from collections.abc import Callable
from types import TracebackType

import torch.distributed as dist

from torchdist.cluster import Cluster
from torchdist.collectives.control import job as jobs
from torchdist.collectives.control import stores
from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.links import DEFAULT_SILENCE_LIMIT, Link, MonitorLink, RankLink
from torchdist.collectives.control.monitor import Monitor
from torchdist.collectives.control.wire import Connection, Message
from torchdist.errors import quote

_MONITOR_KEY = "torchdist/monitor"
_LINGER_SECONDS = 5.0


def silence_limit() -> float:
    text = os.environ.get("TORCHDIST_SILENCE_LIMIT", "").strip() or str(DEFAULT_SILENCE_LIMIT)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 1:
        raise ValueError(f"TORCHDIST_SILENCE_LIMIT={text!r} must be a number of seconds, at least 1.")
    return seconds


def _listen(loopback: bool, port: int = 0) -> socket.socket:
    if not loopback and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("127.0.0.1" if loopback else "", port), backlog=4096)


class Session:
    """This process's membership of the job. While it is open, it is the current job."""

    def __init__(self, cluster: Cluster, timeout: float, store: dist.Store | None = None) -> None:
        self._timeout, self._silence_limit = timeout, silence_limit()
        self._deadline = time.monotonic() + timeout
        self._monitor: Monitor | None = None
        self._link: Link
        self.closed = False
        store = store or stores.open_store(cluster, timeout)
        self.job = self._host(cluster, store) if cluster.rank == 0 else self._call(cluster, store)
        jobs.switch(self.job)
        self._link.start()
        os.register_at_fork(after_in_child=self._disown)
        self._next_hook = sys.excepthook
        sys.excepthook = self._on_uncaught

    def _host(self, cluster: Cluster, store: dist.Store) -> jobs.Job:
        process, token = jobs.this_process(0, cluster.node_rank), secrets.token_hex(16)
        listener = _listen(loopback=cluster.on_one_host or cluster.host in ("127.0.0.1", "localhost"))
        self._monitor = Monitor(cluster.world_size)
        self._link = MonitorLink(self._monitor, listener, token, self._silence_limit)
        host = "127.0.0.1" if listener.getsockname()[0] == "127.0.0.1" else cluster.host or process.host
        notice = {"address": [host, listener.getsockname()[1]], "token": token, "process": vars(process)}
        store.set(_MONITOR_KEY, json.dumps(notice))
        return jobs.Job.hosting(self._monitor, process, store, self._timeout)

    def _call(self, cluster: Cluster, store: dist.Store) -> jobs.Job:
        """The store may still name the monitor of an earlier attempt, so read it until one answers."""
        process, trouble = jobs.this_process(cluster.rank, cluster.node_rank), "it never announced itself"
        while time.monotonic() < self._deadline:
            try:
                if store.check([_MONITOR_KEY]):
                    text = store.get(_MONITOR_KEY)
                    notice = json.loads(text)
                    connection, early = self._greet(notice, process, lambda: store.get(_MONITOR_KEY) == text)  # noqa: B023
                    break
            except (OSError, dist.DistError) as error:
                trouble = quote(error)
            time.sleep(0.02)
        else:
            raise stores.no_chief(self._timeout, f"({trouble})")
        job = jobs.Job(process, Process(**notice["process"]), store, self._timeout, connection.send)
        self._link = RankLink(connection, job.chief, job.receive, self._silence_limit)
        for message in early:
            if message["type"] == "abort":
                job.receive(message)
        return job

    def _greet(
        self, notice: Message, process: Process, still_current: Callable[[], bool]
    ) -> tuple[Connection, list[Message]]:
        connection = Connection(socket.create_connection(tuple(notice["address"]), min(self._timeout, 5)))
        try:
            process = dataclasses.replace(process, address=connection.socket.getsockname()[0])
            connection.send({"type": "hello", "token": notice["token"], "process": vars(process)})
            poller = select.poll()
            poller.register(connection.socket, select.POLLIN)
            while time.monotonic() < self._deadline:
                if not poller.poll(200) and not still_current():
                    break
                messages = connection.receive()
                if any(message["type"] == "welcome" for message in messages):
                    return connection, messages
            raise TimeoutError("it does not answer")
        except BaseException:
            connection.close()
            raise

    def _disown(self) -> None:
        if not self.closed:
            self.closed = True
            self._link.drop_sockets()

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._next_hook(kind, error, traceback)
        if not hasattr(sys, "ps1") and not sys.flags.interactive:  # at a prompt the process lives on
            self.close(error)

    def close(self, error: BaseException | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        if isinstance(error, SystemExit) and not error.code:
            error = None
        healthy = error is None and not self.job.troubled
        how = f"raised {quote(error)}" if error else "finished without making this call"
        self.job.leave(how, finished=error is None)
        try:
            if self._monitor is not None:
                self._linger(self._monitor, _LINGER_SECONDS if healthy else 0.0)
        finally:
            self._link.stop()
            jobs.switch(None)
            if sys.excepthook == self._on_uncaught:
                sys.excepthook = self._next_hook

    def _linger(self, monitor: Monitor, seconds: float) -> None:
        """Keep the monitor up while the others complete their last calls, or run groups of their own."""
        start = time.monotonic()
        while len(monitor.departures.keys() | monitor.silent.keys()) < monitor.world_size:
            if time.monotonic() - start >= (
                self._timeout if seconds and monitor.serves_others() else seconds
            ):
                return
            time.sleep(0.01)
