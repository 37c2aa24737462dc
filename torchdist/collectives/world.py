"""All the processes of the job, connected once and shared by the strategies that are open."""

import contextlib
import fcntl
import ipaddress
import itertools
import os
import socket
import struct
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from torchdist.cluster import Cluster
from torchdist.collectives.calls import Operation
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.control import job as jobs
from torchdist.collectives.control.session import Session
from torchdist.collectives.control.window import Window
from torchdist.collectives.peers import PeerCommunicator
from torchdist.collectives.places import Kinship
from torchdist.collectives.transports.base import off_thread, settings_for_torch
from torchdist.collectives.transports.selection import Transports

_SIOCGIFADDR = 0x8915
_lone_numbers = itertools.count()


def _interface_of(address: str) -> str | None:
    if ":" in address:
        with contextlib.suppress(OSError):
            digits = ipaddress.ip_address(address).packed.hex()
            rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
            return next((row[-1] for row in rows if row[0] == digits), None)
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None


def _default_groups_settings(address: str) -> dict[str, str]:
    """Those that the user has not chosen."""
    settings = {
        # Left alone, gloo binds to what the host name resolves to, which is often loopback or nothing.
        "GLOO_SOCKET_IFNAME": _interface_of(address),
        # Or an NCCL error in one of our groups has this one's monitor abort the process, minutes later.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    }
    return {name: value for name, value in settings.items() if value and name not in os.environ}


class World:
    """This process's connection to the job. It lasts until the last strategy that uses it has closed."""

    _open: "World | None" = None

    def __init__(self, cluster: Cluster, timeout: float, store: dist.Store | None = None) -> None:
        self.cluster = cluster
        self._users = 0
        self._pid = os.getpid()
        self._owns_default_group = False
        self._session = Session(cluster, timeout, store) if cluster.world_size > 1 else None
        self._window = Window(jobs.current())
        self._numbers = itertools.count() if self._session else _lone_numbers
        self.hosts = [0]  # by rank; equal for ranks that share a host
        if self._session is not None:
            try:
                operation = Operation("get_strategy()", b"", lambda _, transports: transports.hosts)
                self.hosts = self.communicator("gloo", timeout).call(operation)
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

    @property
    def local_rank(self) -> int:
        cluster = self.cluster
        if cluster.local_world_size is not None or cluster.local_rank:
            return cluster.local_rank
        return self.hosts[: cluster.rank].count(self.hosts[cluster.rank])

    def communicator(self, transport: str, timeout: float) -> PeerCommunicator:
        """Of all ranks. It is the first of a new family."""
        key = f"world {next(self._numbers)}" if self._session else f"alone {self._pid} {next(self._numbers)}"
        size, rank = self.cluster.world_size, self.cluster.rank
        return PeerCommunicator(f"torchdist {key}", size, rank, transport, timeout, Kinship(key, None, {}))

    def start_default_group(self, ranks: Communicator, signature: str, backend: str, timeout: float) -> None:
        """Make torch.distributed's default group, for other libraries, unless the user has."""

        def start(_: object, transports: Transports) -> None:
            if dist.is_initialized():
                return
            store = dist.PrefixStore("default", transports.store) if self._session else dist.HashStore()
            patience = timedelta(seconds=max(timeout, 60))
            with settings_for_torch(_default_groups_settings(transports.address)):
                off_thread(
                    lambda: dist.init_process_group(
                        backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=patience
                    ),
                    transports.watchdog,
                )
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
