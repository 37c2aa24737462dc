"""Where servers listen, and how workers learn of it: from TF_CONFIG, or else from the launcher's store."""

import contextlib
import functools
import json
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from torchdist import clock
from torchdist.cluster import Cluster, tf_config, tokens
from torchdist.cluster.description import is_loopback
from torchdist.collectives.control import stores
from torchdist.errors import CollectiveError
from torchdist.strategies.parameter_server.rpc import keys
from torchdist.strategies.parameter_server.rpc.reaching import Address
from torchdist.strategies.parameter_server.rpc.zeromq import ZmqListener

_LOOPBACK = "127.0.0.1"
_LOOKUP_SECONDS = 0.2


def is_on_one_host(cluster: Cluster) -> bool:
    if cluster.spans_hosts is not None:
        return not cluster.spans_hosts
    return is_loopback(cluster.host) or (cluster.on_one_host and not cluster.servers)


def keys_for(cluster: Cluster, settings: dict[str, Any]) -> keys.Keys | None:
    is_alone = cluster.world_size == 1 and not cluster.servers
    if token := settings.get("token") or (tokens.make() if is_alone else None):
        return keys.derive(
            token, encrypts=not (tokens.is_launchers(token) and (is_alone or is_on_one_host(cluster)))
        )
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


def _notice(address: Address, secret: keys.Keys | None) -> str:
    """Signed, since other users of the host can write to the store."""
    return json.dumps([*address, secret and secret.sign(json.dumps(address))])


def _published(store: dist.Store, server: int, secret: keys.Keys | None) -> Address | None:
    if not store.check([_key(server)]):
        return None
    host, port, _ = json.loads(notice := store.get(_key(server)).decode())
    # With a user's token the handshake itself tells an impostor, and a wrong token is named there.
    is_trusted = secret is None or secret.encrypts or notice == _notice((host, port), secret)
    return (host, port) if is_trusted else None


class _Finder:
    """Asks the store on a thread of its own, since a frozen chief's never answers."""

    def __init__(self, cluster: Cluster, store: dist.Store, secret: keys.Keys | None) -> None:
        self._cluster, self._secret = cluster, secret
        self._store: dist.Store | None = store
        self._known: dict[int, Address | None] = {}
        self._asking = threading.Lock()

    def _ask(self, store: dist.Store, server: int) -> None:
        try:
            address, chiefs = _published(store, server, self._secret), self._cluster.host
            if address and is_loopback(address[0]) and chiefs and not is_on_one_host(self._cluster):
                address = chiefs, address[1]  # it is beside a chief that knows itself as localhost
            self._known[server] = address
        except dist.DistError:  # it went with the chief
            self._store = None
        finally:
            self._asking.release()

    def __call__(self, server: int) -> Address | None:
        if (store := self._store) is not None and self._asking.acquire(blocking=False):
            with contextlib.suppress(TimeoutError):
                clock.within(_LOOKUP_SECONDS, lambda: self._ask(store, server))
        return self._known.get(server)


def finder(
    cluster: Cluster, store: dist.Store | None, secret: keys.Keys | None
) -> Callable[[int], Address | None]:
    """Gives a server's latest address, or None if it has not yet said."""
    return functools.partial(_listed, cluster) if store is None else _Finder(cluster, store, secret)


def _interface(cluster: Cluster, host: str, secret: keys.Keys | None) -> str:
    # A process that is told "localhost", and not how many ranks its host has, may be called from elsewhere.
    may_be_far = (
        cluster.launcher == "torchrun" and cluster.local_world_size is None and secret and secret.encrypts
    )
    if is_on_one_host(cluster) and not may_be_far:
        return host
    return "::" if socket.has_dualstack_ipv6() or ":" in host else "0.0.0.0"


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
        listener = ZmqListener(_interface(cluster, host, secret), [port], secret)
    else:
        # After a restart the same port is best, since idle workers reconnect to it by themselves.
        host, before = _own_host(cluster), _published(store, server, secret)
        listener = ZmqListener(_interface(cluster, host, secret), [before[1], 0] if before else [0], secret)
        store.set(_key(server), notice := _notice((host, listener.port), secret))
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
