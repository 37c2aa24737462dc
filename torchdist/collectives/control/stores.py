"""The store at which a job's processes find each other."""

import os
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from torchdist import clock
from torchdist.cluster import Cluster
from torchdist.collectives.control.listeners import listening_socket
from torchdist.errors import CollectiveTimeoutError

_NAME_SECONDS = 10.0
_OPENING_SECONDS = 10.0  # torch looks its peer's name up, which may be slow
_LATE_NAMES = ("KUBERNETES_SERVICE_HOST", "SM_HOSTS")

# Kept for the life of the process: a rank that joins again must not reach a store that is closing.
_stores: dict[tuple[str | None, int | None], dist.Store] = {}


def no_chief(timeout: float, where: str) -> CollectiveTimeoutError:
    return CollectiveTimeoutError(
        f"get_strategy() timed out waiting for other workers after {timeout:g} s: missing rank 0, which "
        f"was not reached {where}. Check that it was started, and MASTER_ADDR and MASTER_PORT.",
        [0],
        "rendezvous",
    )


def is_the_chiefs(cluster: Cluster) -> bool:
    """Whether the chief hosts it, and not the launcher."""
    return not (cluster.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True")


def host(loopback: bool) -> dist.TCPStore:
    """A new store on a free port. Left to itself, it would always listen on every interface."""
    listener = listening_socket(loopback)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _await_name(host: str, deadline: float) -> None:
    """A misspelt name never resolves. Where hosts are named only as they start, it may take any time."""
    comes_late, start = any(name in os.environ for name in _LATE_NAMES), time.monotonic()
    while True:
        try:
            socket.getaddrinfo(host, None)
            return
        except (OSError, UnicodeError) as error:
            if not comes_late and time.monotonic() > min(start + _NAME_SECONDS, deadline):
                raise ValueError(
                    f"The ranks are to meet at {host!r}, but that name does not resolve here ({error}). Set "
                    "MASTER_ADDR, or the first address in TF_CONFIG, to rank 0's host name or address."
                ) from None
            if time.monotonic() > deadline:
                return
            time.sleep(0.2)


def connect(cluster: Cluster, timeout: float, deadline: float | None = None) -> dist.Store:
    """A new connection. `deadline` is for a wait that began earlier."""
    assert cluster.host is not None and cluster.port is not None
    address, deadline = (cluster.host, cluster.port), deadline or time.monotonic() + timeout
    hosts_it = cluster.rank == 0 and cluster.role == "worker" and is_the_chiefs(cluster)
    where, patience = f"at {cluster.host}:{cluster.port}", timedelta(seconds=max(timeout, 30))

    def open_it(hosting: bool) -> dist.Store:
        # Left alone, TCPStore is deaf to Ctrl-C, and waits for ever for a frozen host.
        return clock.within(
            max(deadline - time.monotonic(), _OPENING_SECONDS),
            lambda: dist.TCPStore(
                *address, is_master=hosting, timeout=patience, wait_for_workers=False, multi_tenant=True
            ),
        )

    _await_name(cluster.host, deadline)
    while not hosts_it:  # TCPStore's own retries overshoot their timeout
        try:
            socket.create_connection(address, timeout=min(timeout, 5)).close()
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise no_chief(timeout, f"{where} ({error})") from None
            time.sleep(0.05)
    try:
        return open_it(hosts_it)
    except TimeoutError as error:
        raise no_chief(timeout, f"{where} ({error})") from None
    except dist.DistNetworkError as error:
        if not hosts_it or "address already in use" not in str(error).lower():
            raise
        raise dist.DistNetworkError(
            f"This process is rank 0, but port {cluster.port} of its host is in use. Give each job its own "
            "MASTER_PORT, and RANK=0 to one process only."
        ) from None


def open_store(cluster: Cluster, timeout: float) -> dist.Store:
    if dist.is_initialized():
        store: dist.Store = dist.distributed_c10d._get_default_store()  # it has no public accessor
        return store
    if (address := (cluster.host, cluster.port)) not in _stores:
        _stores[address] = connect(cluster, timeout)
    return _stores[address]
