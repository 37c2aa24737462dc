"""Who this process is and who its peers are, read from what the launcher left."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping

import torch.distributed as dist

from torchdist.cluster import mpi, slurm, tf_config, torchrun, tpu
from torchdist.cluster.description import Cluster

__all__ = ["Cluster", "resolve", "with_servers"]


def _from_variables(environ: Mapping[str, str]) -> Cluster:
    # The innermost launcher wins: torchrun may run under any other, and mpirun inside a SLURM step.
    # srun itself sets PMI's variables, though, and knows more than they tell.
    by_mpirun = "OMPI_COMM_WORLD_RANK" in environ or "MPI_LOCALNRANKS" in environ
    first = (tf_config, torchrun) if environ.get(tf_config.REPLICA) else (torchrun, tf_config)
    for resolver in (*first, *((mpi, slurm) if by_mpirun else (slurm, mpi)), tpu):
        cluster: Cluster | None = resolver.resolve(environ)
        if cluster is not None:
            return cluster
    return Cluster()


def resolve(environ: Mapping[str, str] = os.environ) -> Cluster:
    """Describe the cluster without connecting to anything."""
    if not dist.is_initialized():
        return _from_variables(environ)
    rank, size = dist.get_rank(), dist.get_world_size()
    with contextlib.suppress(ValueError):  # a user who has made the default group needs no variables
        cluster = _from_variables(environ)
        if (cluster.rank, cluster.world_size) == (rank, size):
            return cluster
    return Cluster("torch.distributed", rank, size, local_world_size=None, reason="the default group exists")


def with_servers(cluster: Cluster, count: int | None) -> Cluster:
    """Make the last `count` processes servers. They say where they listen once they have started."""
    if cluster.launcher == "tf_config" and count not in (None, len(cluster.servers)):
        raise ValueError(
            f"num_ps is {count}, but TF_CONFIG lists {len(cluster.servers)} servers. Leave num_ps out."
        )
    if not count or cluster.launcher == "tf_config":
        return cluster
    if (workers := cluster.world_size - count) < 1:
        raise ValueError(
            f"num_ps={count} leaves no worker among the launcher's {cluster.world_size} processes. Start "
            f"more, as with `torchdist run -n 2 --ps {count}`, or pass num_ps=0 to keep the variables on "
            "this host."
        )
    local, first_here = cluster.local_world_size, cluster.rank - cluster.local_rank
    return dataclasses.replace(
        cluster,
        role="worker" if cluster.rank < workers else "ps",
        rank=cluster.rank if cluster.rank < workers else cluster.rank - workers,
        world_size=workers,
        local_world_size=local and max(1, min(local, workers - first_here)),
        servers=tuple(f"rank {rank}" for rank in range(workers, cluster.world_size)),
        spans_hosts=None if local is None else not cluster.on_one_host,
    )
