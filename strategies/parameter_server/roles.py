"""Starts this process as a server, as the host of central storage, or as a worker's caller."""

import contextlib
import threading
from typing import Any

import torch
import torch.distributed as dist

from torchdist.cluster import Cluster, restarts, tokens
from torchdist.collectives.control import stores
from torchdist.strategies.parameter_server.rpc import addresses
from torchdist.strategies.parameter_server.rpc.base import Caller, Listener, Sender
from torchdist.strategies.parameter_server.rpc.zeromq import ZmqCaller
from torchdist.strategies.parameter_server.scheduling import without_preempting
from torchdist.strategies.parameter_server.server import loop
from torchdist.strategies.parameter_server.server.journal import Journal
from torchdist.strategies.parameter_server.server.state import ServerState

CPU = torch.device("cpu")


def central_device() -> torch.device:
    """Of variables where there are no servers: beside the only GPU, or else fair to all of them."""
    return torch.device("cuda", 0) if torch.cuda.is_available() and torch.cuda.device_count() == 1 else CPU


class Role:
    """Makes this task's end of the connection: a server's, or a worker's."""

    def __init__(self, cluster: Cluster, settings: dict[str, Any], timeout: float) -> None:
        self._cluster, self._settings, self._timeout = cluster, settings, timeout
        self._by_torch = settings.get("rpc") == "torch"
        has_token = "token" in settings and not tokens.is_launchers(settings["token"])
        if self._by_torch and (not cluster.servers or "snapshot_dir" in settings or has_token):
            raise ValueError(
                "rpc='torch' needs servers, and has no use for snapshot_dir or a token: it neither lets a "
                "task back in nor checks who calls. Use rpc='zmq'."
            )
        self._keys = None if self._by_torch else addresses.keys_for(cluster, settings)
        self.store: dist.Store | None = None  # where the servers say where they are
        if cluster.world_size == 1 and not cluster.servers:
            self.store = dist.HashStore()
        elif not addresses.is_listed(cluster) and "join" not in settings:
            self.store = stores.open_store(cluster, timeout)
        self.find = addresses.finder(cluster, self.store, self._keys)
        self._central: tuple[loop.Server, threading.Thread] | None = None

    def announce_restarts(self, processes: int) -> None:
        if self.store is not None:
            restarts.announce(self.store, self._cluster.role == "ps", 0 if self._by_torch else processes)

    def announce_joined(self) -> None:
        if self.store is not None and not stores.is_the_chiefs(self._cluster):
            restarts.note_served(self.store, self._cluster.rank, True)

    def _server(self, index: int, device: torch.device) -> loop.Server:
        state, directory = ServerState(device), self._settings.get("snapshot_dir")
        journal = Journal(directory, index, max(1, len(self._cluster.servers)), state) if directory else None
        return loop.Server(index, state, journal, self._timeout)

    def _listening(self, index: int) -> contextlib.AbstractContextManager[Listener]:
        cluster = self._cluster
        if not self._by_torch:
            return addresses.listening(cluster, index, self._keys, self.store)
        from torchdist.strategies.parameter_server.rpc.torch_rpc import TorchListener

        replicas = self._settings.get("replicas_per_worker", 1) if cluster.launcher == "tf_config" else 1
        return contextlib.closing(
            TorchListener(
                cluster, cluster.world_size * replicas, addresses.is_on_one_host(cluster), self._timeout
            )
        )

    def serve(self) -> None:
        loop.reuse_memory()
        server = self._server(self._cluster.rank, CPU)
        self.announce_restarts(int("snapshot_dir" in self._settings))
        with without_preempting(), self._listening(self._cluster.rank) as listener:
            server.serve(listener)

    def _host_central_storage(self) -> None:
        server, stack = self._server(0, central_device()), contextlib.ExitStack()
        listener = stack.enter_context(self._listening(0))

        def serve() -> None:
            with stack:
                server.serve(listener)

        self._central = server, threading.Thread(target=serve, name="torchdist-storage", daemon=True)
        self._central[1].start()

    def call(self, incarnation: str, rank: int) -> Caller:
        cluster = self._cluster
        if self._by_torch:
            from torchdist.strategies.parameter_server.rpc.torch_rpc import TorchCaller

            return TorchCaller.start(cluster, addresses.is_on_one_host(cluster), self._timeout)
        if not cluster.servers and cluster.rank == 0 and "join" not in self._settings:
            self._host_central_storage()
        return ZmqCaller(self.find, self._keys, Sender(rank, incarnation), self._timeout)

    def close(self, waits: bool) -> None:
        """Central storage lasts until the other workers are done with it, unless the chief has failed."""
        if self._central is not None:
            server, thread = self._central
            server.stopping |= not waits
            thread.join()
