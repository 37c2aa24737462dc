"""The store at which a job's processes find each other."""

import os
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from torchdist.cluster import Cluster
from torchdist.errors import CollectiveTimeoutError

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


def connect(cluster: Cluster, timeout: float) -> dist.Store:
    assert cluster.host is not None and cluster.port is not None
    address, deadline = (cluster.host, cluster.port), time.monotonic() + timeout
    hosts_it = cluster.rank == 0 and cluster.role == "worker" and is_the_chiefs(cluster)
    # TCPStore's own retries are deaf to Ctrl-C and overshoot their timeout.
    while not hosts_it:
        try:
            socket.create_connection(address, timeout=min(timeout, 5)).close()
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise no_chief(timeout, f"at {cluster.host}:{cluster.port} ({error})") from None
            time.sleep(0.05)
    patience = timedelta(seconds=max(timeout, 30))
    return dist.TCPStore(
        *address, is_master=hosts_it, timeout=patience, wait_for_workers=False, multi_tenant=True
    )


def open_store(cluster: Cluster, timeout: float) -> dist.Store:
    if dist.is_initialized():
        store: dist.Store = dist.distributed_c10d._get_default_store()  # it has no public accessor
        return store
    if (address := (cluster.host, cluster.port)) not in _stores:
        _stores[address] = connect(cluster, timeout)
    return _stores[address]
