"""Starts a task as a server or a worker. `mesh.step` has all ranks in "sync", and else one worker's."""

import contextlib
import dataclasses
import os
import secrets

import torch.distributed as dist

from torchdist import cluster as clusters
from torchdist import context
from torchdist.cluster import Cluster, torchrun
from torchdist.collectives.control import stores
from torchdist.collectives.relayed import Relayed
from torchdist.collectives.world import World
from torchdist.errors import CollectiveError, Dismissed, quote
from torchdist.strategies import relaunch, settings
from torchdist.strategies.base import Strategy
from torchdist.strategies.common import devices
from torchdist.strategies.common.elastic import Elastic
from torchdist.strategies.common.replicas import start_replica
from torchdist.strategies.parameter_server import elastic
from torchdist.strategies.parameter_server.data import AsynchronousDistributor
from torchdist.strategies.parameter_server.gradients import ServerSync
from torchdist.strategies.parameter_server.replicas import ServerReplicas
from torchdist.strategies.parameter_server.roles import Role
from torchdist.strategies.parameter_server.servers import Servers
from torchdist.strategies.parameter_server.tables import ServerStore
from torchdist.strategies.parameter_server.variables import ServerVariables
from torchdist.strategies.parts import Parts
from torchdist.strategies.setup import Setup, is_failure


def _replicas_per_worker(cluster: Cluster, setup: Setup) -> int:
    by_task = cluster.launcher == "tf_config"
    replicas: int = (
        (cluster.local_world_size or 1) if by_task else setup.settings.get("replicas_per_worker", 1)
    )
    if cluster.role == "worker":
        if any(count % replicas for count in (cluster.world_size, cluster.local_world_size or 0)):
            raise ValueError(
                f"replicas_per_worker={replicas} must divide the {cluster.world_size} training processes, "
                "and those of each host."
            )
        devices.check_enough_gpus(setup.settings.get("device"), cluster.local_world_size or 1)
    return replicas


def _join_own_worker(cluster: Cluster, role: Role, replicas: int, timeout: float) -> World:
    """Asynchronous workers outlive each other, so only the replicas of one are connected."""
    if cluster.launcher == "tf_config" and replicas > 1 and (own := torchrun.resolve(os.environ)):
        return World.join(own, timeout)
    own = dataclasses.replace(
        cluster,
        rank=cluster.rank % replicas,
        world_size=replicas,
        local_world_size=replicas,
        local_rank=cluster.local_rank or cluster.rank % replicas,  # a launcher may give none
    )
    return World.join(
        own, timeout, role.store and dist.PrefixStore(f"worker {cluster.rank // replicas}", role.store)
    )


def _join_servers(setup: Setup, role: Role, replicas: int, consistency: str | int) -> Servers:
    cluster = setup.cluster
    incarnation = setup.mesh.step.broadcast_value(secrets.token_hex(8), "get_strategy()")
    servers = Servers(
        role.call(incarnation, cluster.rank),
        len(cluster.servers),
        cluster.rank,
        cluster.world_size,
        incarnation,
        setup.timeout,
    )
    setup.on_close.append(lambda _: servers.close())
    job = {"ranks": cluster.world_size, "replicas": replicas, "consistency": consistency}
    servers.join({**job, "life": incarnation if consistency == "sync" else "any"})
    role.announce_joined()
    return servers


def _leave_on_closing(setup: Setup, role: Role, servers: Servers) -> None:
    cluster = setup.cluster

    def leave(error: BaseException | None) -> None:
        if (
            cluster.rank == 0
            and not (is_failure(error) or servers.is_guest)
            and role.store is not None
            and stores.is_the_chiefs(cluster)
        ):
            with contextlib.suppress(CollectiveError):
                servers.call(0, "await_joined")
        servers.leave(f"raised {quote(error)}" if error is not None and is_failure(error) else None)

    setup.on_close.append(leave)
    setup.closes_with_uncaught = True  # if a worker has failed, the servers wait for it to restart


class ParameterServerStrategy(Strategy):
    """Keeps the weights and optimizers on servers. docs/parameter-servers.md has the options.

    Every task runs the same script. On a server, making the strategy serves the workers, and then exits.
    """

    name = "parameter_server"
    _options = (
        *settings.COMMON,
        "num_ps",
        "replicas_per_worker",
        "consistency",
        "rpc",
        "token",
        "snapshot_dir",
        "min_replicas",
        "join",
    )

    def _build(self, setup: Setup) -> Parts:
        is_joiner, is_elastic = "join" in setup.settings, settings.is_elastic(setup.settings)
        place = elastic.joiners_cluster if is_joiner else clusters.with_servers
        cluster = place(clusters.resolve(), setup.settings.get("num_ps"))
        relaunch.start_replicas(cluster, setup.settings)
        replicas = _replicas_per_worker(cluster, setup)
        if is_elastic:
            elastic.check(cluster, setup.settings, replicas)
        consistency = setup.settings.get("consistency", "sync")
        role, in_step = Role(cluster, setup.settings, setup.timeout), consistency == "sync"
        if cluster.role == "ps":
            role.serve()
            raise Dismissed
        role.announce_restarts(0 if in_step or not cluster.servers else replicas)
        setup.on_close.append(lambda error: role.close(waits=not is_failure(error)))
        elasticity = Elastic(setup, cluster, has_servers=True) if is_elastic else None
        if not in_step:
            setup.connect(cluster, _join_own_worker(cluster, role, replicas, setup.timeout))
        elif elasticity is None:
            setup.connect(cluster, World.join(cluster, setup.timeout))
        mesh, device, distributor = setup.mesh, start_replica(setup), None
        if elasticity is not None and is_joiner:
            servers = elastic.as_guest(setup, elasticity, role)
            setup.on_close.append(lambda _: servers.close())
        else:
            servers = _join_servers(setup, role, replicas, consistency)
        _leave_on_closing(setup, role, servers)
        if elasticity is not None:
            elastic.follow(setup, elasticity, role, servers)
        elif mesh.step.size < cluster.world_size:
            mesh.world = mesh.batch = Relayed(cluster.world_size, cluster.rank, servers.share)
            distributor = AsynchronousDistributor(setup, device, servers)
        gradients, variables = ServerSync(setup, device), ServerVariables(setup, device, servers, replicas)
        replicator = ServerReplicas(setup, gradients, variables)
        tables = ServerStore(servers, mesh.grad, device, gradients.table_factor)
        return Parts(
            setup, device, gradients, replicator, distributor=distributor, tables=tables, variables=variables
        )

    @property
    def placement(self) -> dict[str, list[str]]:
        """Each prepared parameter's servers, by its name. A name that an earlier model has too gets a `'`."""
        return context.part(ServerReplicas, self).placement()
