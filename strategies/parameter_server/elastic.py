"""Synchronous workers with `min_replicas`. The servers stay, and each new group of workers joins them."""

import os
import secrets
from collections.abc import Mapping
from typing import Any

from torchdist import cluster as clusters
from torchdist.cluster import Cluster
from torchdist.collectives.control import stores
from torchdist.strategies import settings
from torchdist.strategies.common.elastic import Elastic
from torchdist.strategies.parameter_server.roles import Role
from torchdist.strategies.parameter_server.rpc import reaching
from torchdist.strategies.parameter_server.servers import Servers
from torchdist.strategies.setup import Setup


def joiners_cluster(cluster: Cluster, count: int | None) -> Cluster:
    """A joiner is never a server. A replacement has the place of a worker in its launcher's job."""
    is_replacement = (
        settings.variable("num_ps") in os.environ and cluster.rank + (count or 0) < cluster.world_size
    )
    return clusters.with_servers(cluster, count) if is_replacement else cluster


def check(cluster: Cluster, options: Mapping[str, Any], replicas_per_worker: int) -> None:
    for is_wrong, what, advice in (
        (
            options.get("consistency", "sync") != "sync",
            "An asynchronous consistency",
            "Leave that out, since such workers outlive each other already",
        ),
        (
            not cluster.servers and "join" not in options,
            "Central storage would be lost with the chief, so it",
            "Start a server, as with `torchdist run --ps 1`",
        ),
        (options.get("rpc") == "torch", "rpc='torch' lets no new worker in, so it", "Use rpc='zmq'"),
        (replicas_per_worker > 1, "replicas_per_worker", "Make each replica a worker"),
    ):
        if is_wrong:
            raise ValueError(f"{what} cannot be used with min_replicas. {advice}.")


def as_guest(setup: Setup, elastic: Elastic, role: Role) -> Servers:
    """They are not called until this process has been admitted."""
    addresses = [(host, port) for host, port in elastic.servers["addresses"]]
    for host, port in addresses:
        if (found := reaching.resolved((host, port))) is None or not reaching.speaks_zeromq(found):
            raise ValueError(
                f"This process cannot join: it cannot reach the parameter server at {host}:{port}. The "
                "servers of a job that began on one host listen only there. The job goes on."
            )
    role.find = addresses.__getitem__
    servers = Servers(None, len(addresses), 1, 2, "", setup.timeout)
    servers.await_admission(elastic.servers["job"])
    return servers


def follow(setup: Setup, elastic: Elastic, role: Role, servers: Servers) -> None:
    comm = setup.mesh.step
    if not elastic.is_guest:
        addresses = list(map(role.find, range(servers.count)))
        elastic.servers = {"addresses": addresses, "job": servers.job}
        if stores.is_the_chiefs(setup.cluster):  # so later groups may not have the store to ask
            role.find = addresses.__getitem__

    def regroup(term: int) -> None:
        incarnation = comm.broadcast_value(secrets.token_hex(8), "re-forming")
        servers.regroup(role.call(incarnation, comm.rank), comm.rank, comm.size, incarnation, term)

    setup.on_regroup.append(regroup)
