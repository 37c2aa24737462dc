"""How the ranks find the monitor: rank 0 leaves a notice in the store, and the others call and greet it."""

import contextlib
import dataclasses
import hmac
import json
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from torchdist import clock
from torchdist.cluster import Cluster, tokens
from torchdist.cluster.description import is_loopback
from torchdist.collectives.control import stores
from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.job import this_process
from torchdist.collectives.control.monitor import Monitor
from torchdist.collectives.control.monitor_link import MonitorLink
from torchdist.collectives.control.wire import Connection, Message
from torchdist.errors import from_record, quote

_NOTICE = "torchdist/monitor"
_RIVAL_SECONDS = 2.0  # for another rank 0 to answer
_POLL_SECONDS, _REDIAL_SECONDS = 0.02, 1.0  # between looks at the store: on one connection, and on new ones


def _token(nonce: str) -> str:
    """Any user of the host can read the store, but not the secret that our own launchers hand out."""
    return hmac.new(tokens.launchers(os.environ).encode(), nonce.encode(), "sha256").hexdigest()


class Rendezvous:
    """One process's way into the job."""

    def __init__(self, cluster: Cluster, store: dist.Store | None, timeout: float, deadline: float) -> None:
        """Without a `store` it connects for each look, so that the ranks never all hold a socket."""
        self._cluster, self._kept, self._timeout, self._deadline = cluster, store, timeout, deadline
        self._pause = _REDIAL_SECONDS if store is None else _POLL_SECONDS
        self.process = this_process(cluster.rank, cluster.node_rank)
        self._nonce = secrets.token_hex(16)
        self._closed = threading.Event()
        self._doorman: threading.Thread | None = None

    @property
    def token(self) -> str:
        return _token(self._nonce)

    def _store(self) -> dist.Store:
        return self._kept or stores.connect(self._cluster, self._timeout, self._deadline)

    def _read(self, key: str) -> str:
        """Empty if it is not set. torch's client would wait for ever for a frozen host."""
        store, seconds = self._store(), max(1.0, self._deadline - time.monotonic())
        return clock.within(seconds, lambda: store.get(key).decode() if store.check([key]) else "")

    # Rank 0

    def announce(self, link: MonitorLink, monitor: Monitor) -> None:
        """Raises `CollectiveMismatchError` if another process is rank 0 already."""
        cluster = self._cluster
        loopback = cluster.on_one_host or is_loopback(cluster.host)
        address = "127.0.0.1" if loopback else cluster.host or self.process.host, link.listen(loopback)
        notice = json.dumps({"address": address, "nonce": self._nonce, "process": vars(self.process)})
        before = ""
        while (before := self._store().compare_set(_NOTICE, before, notice).decode()) != notice:
            if (earlier := json.loads(before))["process"] != vars(self.process):
                with contextlib.suppress(OSError):  # it was left by an earlier attempt
                    self._greet(earlier, time.monotonic() + _RIVAL_SECONDS, lambda: True)[0].close()
        if loopback and not cluster.on_one_host:
            self._doorman = threading.Thread(
                target=self._open_when_asked, args=(link, monitor), name="torchdist-doorman", daemon=True
            )
            self._doorman.start()

    def _open_when_asked(self, link: MonitorLink, monitor: Monitor) -> None:
        """Some launchers tell rank 0 alone that it is at localhost. It listens there until a rank asks."""
        with contextlib.suppress(OSError, dist.DistError):
            while not monitor.is_complete and not self._closed.wait(_POLL_SECONDS):
                if self._read(f"{_NOTICE}/{self._nonce}/asked"):
                    self._store().set(f"{_NOTICE}/{self._nonce}/port", str(link.listen(loopback=False)))
                    return

    def close(self) -> None:
        self._closed.set()
        if self._doorman is not None:
            self._doorman.join()

    # The other ranks

    def call(self, is_announced: bool) -> tuple[Connection, Process, list[Message]]:
        """The connection, the chief, and its first messages. A chief that `is_announced` is tried once."""
        trouble = "it never announced itself"
        while time.monotonic() < self._deadline:  # the store may still name an earlier attempt's monitor
            try:
                if text := self._read(_NOTICE):
                    notice = json.loads(text)
                    connection, early = self._greet(
                        notice, self._deadline, lambda: self._read(_NOTICE) == text
                    )
                    self._nonce, self._kept = notice["nonce"], None
                    return connection, Process(**notice["process"]), early
            except (OSError, dist.DistError) as error:
                trouble = quote(error)
            if is_announced:
                break
            time.sleep(self._pause)
        raise stores.no_chief(self._timeout, f"({trouble})")

    def _address(self, notice: Message) -> tuple[str, int]:
        (host, port), known_as = notice["address"], self._cluster.host
        if known_as is None or is_loopback(known_as) or notice["process"]["machine"] == self.process.machine:
            return host, port
        if is_loopback(host):
            self._store().add(f"{_NOTICE}/{notice['nonce']}/asked", 1)  # `set` would not wait for the store
            if not (port := self._read(f"{_NOTICE}/{notice['nonce']}/port")):
                raise ConnectionError("it listens on loopback only, as if all ranks were on its host")
            host = known_as
        return host, int(port)

    def _greet(
        self, notice: Message, deadline: float, is_current: Callable[[], bool]
    ) -> tuple[Connection, list[Message]]:
        seconds = min(max(deadline - time.monotonic(), 0.1), 5)
        connection = Connection(socket.create_connection(self._address(notice), seconds))
        try:
            process = dataclasses.replace(self.process, address=connection.socket.getsockname()[0])
            facts = {"process": vars(process), "world_size": self._cluster.world_size}
            connection.send({"type": "hello", "token": _token(notice["nonce"]), **facts})
            poller = select.poll()
            poller.register(connection.socket, select.POLLIN)
            while time.monotonic() < deadline and (poller.poll(max(200, 1000 * self._pause)) or is_current()):
                for message in (messages := connection.receive()):
                    if message["type"] == "refused":
                        raise from_record(message["error"])
                    if message["type"] == "welcome":
                        return connection, messages
            raise TimeoutError("it does not answer")
        except BaseException:
            connection.close()
            raise
