"""Where servers listen, and how workers learn of it: from TF_CONFIG, or else from the launcher's store."""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from torchdist.cluster import Cluster, tf_config
from torchdist.cluster.description import is_loopback
from torchdist.collectives.control import stores
from torchdist.errors import CollectiveError
from torchdist.strategies.parameter_server.rpc import keys
from torchdist.strategies.parameter_server.rpc.zeromq import Address, ZmqListener

_LOOPBACK = "127.0.0.1"


def is_on_one_host(cluster: Cluster) -> bool:
    if cluster.spans_hosts is not None:
        return not cluster.spans_hosts
    return is_loopback(cluster.host) or (cluster.on_one_host and not cluster.servers)


def keys_for(cluster: Cluster, settings: dict[str, Any]) -> keys.Keys | None:
    if token := settings.get("token"):
        return keys.derive(token)
    if not is_on_one_host(cluster):
        raise ValueError(keys.NEEDS_TOKEN)
    return None


def is_listed(cluster: Cluster) -> bool:
    return cluster.launcher == "tf_config" and bool(cluster.servers)


def _listed(cluster: Cluster, server: int) -> Address:
    host, port = tf_config.parse_address(cluster.servers[server])
    return (_LOOPBACK if is_on_one_host(cluster) and not host.startswith("127.") else host), port


def _key(server: int) -> str:
    return f"torchdist/server/{server}"


def _published(store: dist.Store, server: int) -> Address | None:
    if not store.check([_key(server)]):
        return None
    host, port = json.loads(store.get(_key(server)))
    return host, port


def finder(cluster: Cluster, store: dist.Store | None) -> Callable[[int], Address | None]:
    """Gives a server's latest address, or None if it has not yet said."""
    if store is None:
        return lambda server: _listed(cluster, server)
    known: dict[int, Address | None] = {}
    usable = [store]

    def find(server: int) -> Address | None:
        try:
            for each in usable:
                known[server] = _published(each, server)
        except dist.DistError:  # it went with the chief
            usable.clear()
        return known.get(server)

    return find


def _interface(cluster: Cluster, host: str) -> str:
    if is_on_one_host(cluster):
        return host
    return "::" if ":" in host else "0.0.0.0"


def _publish_again(cluster: Cluster, key: str, notice: str, stopped: threading.Event) -> None:
    """A chief that hosts the store comes back with an empty one."""
    assert cluster.host is not None and cluster.port is not None
    is_new = False
    while not stopped.wait(0.1 * is_new):
        with (
            contextlib.suppress(OSError, dist.DistError, CollectiveError),
            socket.create_connection((cluster.host, cluster.port), 0.2) as tripwire,
        ):
            if is_new:
                stores.connect(cluster, 1).set(key, notice)
            while not stopped.is_set():
                with contextlib.suppress(TimeoutError):
                    tripwire.recv(1)
                    break
        is_new = True


def _own_host(cluster: Cluster) -> str:
    """As the others can reach it."""
    if is_on_one_host(cluster):
        return _LOOPBACK
    assert cluster.host is not None and cluster.port is not None
    with socket.create_connection((cluster.host, cluster.port), 30) as probe:
        host: str = probe.getsockname()[0]
    return cluster.host if is_loopback(host) else host


@contextlib.contextmanager
def listening(
    cluster: Cluster, server: int, secret: keys.Keys | None, store: dist.Store | None
) -> Iterator[ZmqListener]:
    stopped = threading.Event()
    if store is None:
        host, port = _listed(cluster, server)
        listener = ZmqListener(_interface(cluster, host), [port], secret)
    else:
        # After a restart the same port is best, since idle workers reconnect to it by themselves.
        host, before = _own_host(cluster), _published(store, server)
        listener = ZmqListener(_interface(cluster, host), [before[1], 0] if before else [0], secret)
        store.set(_key(server), notice := json.dumps([host, listener.port]))
        if cluster.role == "ps" and stores.is_the_chiefs(cluster):
            arguments = cluster, _key(server), notice, stopped
            threading.Thread(
                target=_publish_again, args=arguments, name="torchdist-address", daemon=True
            ).start()
    try:
        yield listener
    finally:
        stopped.set()
        listener.close()
