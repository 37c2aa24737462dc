"""Calls over torch.distributed.rpc, which neither authenticates a peer nor lets a lost one back in."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import rpc

from torchdist import environment, trees
from torchdist.cluster import Cluster
from torchdist.collectives.waiting import Wakeup
from torchdist.errors import quote
from torchdist.strategies.parameter_server.rpc.base import Request, Sender, server_lost

_PING_SECONDS = 1.0
_requests: deque[Request] = deque()
_arrival = Wakeup()


def _start(cluster: Cluster, ranks: int, on_one_host: bool, timeout: float) -> None:
    """Every task of the job meets here."""
    if not rpc.is_available():
        raise ValueError("This build of torch has no torch.distributed.rpc. Use rpc='zmq'.")
    is_server = cluster.role == "ps"
    loopback = {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"} if on_one_host else {}
    host = f"[{cluster.host}]" if ":" in str(cluster.host) else cluster.host
    with environment.setting(environment.unchosen(loopback)):
        rpc.init_rpc(
            f"{'ps' if is_server else 'worker'}{cluster.rank}",
            rank=cluster.rank + ranks * is_server,
            world_size=ranks + len(cluster.servers),
            rpc_backend_options=rpc.TensorPipeRpcBackendOptions(
                init_method=f"tcp://{host}:{cluster.port}", rpc_timeout=timeout
            ),
        )


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def _deliver(sender: str, message: Any) -> torch.futures.Future[Any]:
    future: torch.futures.Future[Any] = torch.futures.Future()

    def reply(message: Any, stays: bool = False) -> None:
        future.set_result(trees.map_tensors(torch.clone, message))

    _requests.append(Request(sender, message, reply))
    _arrival.ring()
    return future


class TorchListener:
    """A `Listener` on torch's RPC agent, which pings workers to see if they are there."""

    def __init__(self, cluster: Cluster, ranks: int, on_one_host: bool, timeout: float) -> None:
        _start(cluster, ranks, on_one_host, timeout)
        self._pings: dict[int, tuple[float, Any]] = {}
        self._lost: set[int] = set()

    def receive(self, seconds: float) -> Request | None:
        if not _requests:
            _arrival.wait(seconds)
        return _requests.popleft() if _requests else None

    def has_pulse(self, worker: Sender) -> bool:
        return self.is_connected(worker)

    def is_connected(self, worker: Sender) -> bool:
        rank = worker.rank
        sent, ping = self._pings.get(rank, (0.0, None))
        if (
            rank not in self._lost
            and time.monotonic() > sent + _PING_SECONDS
            and (ping is None or ping.done())
        ):
            try:
                if ping is not None:
                    ping.wait()
                self._pings[rank] = time.monotonic(), rpc.rpc_async(f"worker{rank}", os.getpid)
            except RuntimeError:
                self._lost.add(rank)
        return rank not in self._lost

    def close(self) -> None:
        rpc.shutdown(graceful=False)  # the graceful kind waits for ever for a lost peer


class TorchCaller:
    """A `Caller` on torch's RPC agent."""

    def __init__(self, name: str, is_twin: bool = False) -> None:
        self._name, self._is_twin = name, is_twin

    @classmethod
    def start(cls, cluster: Cluster, on_one_host: bool, timeout: float) -> "TorchCaller":
        _start(cluster, cluster.world_size, on_one_host, timeout)
        return cls(str(cluster.rank))

    def twin(self) -> "TorchCaller":
        return TorchCaller(f"{self._name}'s twin", True)

    def exchange(
        self, messages: dict[int, Any], seconds: float, into: Mapping[str, Tensor]
    ) -> dict[int, Any]:
        futures, replies = {}, {}
        try:
            for server, message in messages.items():
                arguments = self._name, trees.map_tensors(lambda tensor: tensor.detach().cpu(), message)
                futures[server] = rpc.rpc_async(f"ps{server}", _deliver, arguments, timeout=seconds + 1)
            for server, future in futures.items():
                replies[server] = future.wait()
        except RuntimeError as error:
            raise server_lost(
                server,
                f"was lost ({quote(error):.200}). With rpc='torch' it cannot rejoin: start the job again.",
            ) from None
        return replies

    def close(self) -> None:
        if not self._is_twin:
            with contextlib.suppress(RuntimeError):
                rpc.shutdown(graceful=False)
