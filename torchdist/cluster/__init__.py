"""Who this process is and who its peers are, read from what the launcher left."""

import contextlib
import os
from collections.abc import Mapping

import torch.distributed as dist

from torchdist.cluster import mpi, slurm, tf_config, torchrun, tpu
from torchdist.cluster.description import Cluster

__all__ = ["Cluster", "resolve"]


def _from_variables(environ: Mapping[str, str]) -> Cluster:
    # The innermost launcher wins: torchrun may run under any other, and mpirun inside a SLURM step.
    # srun itself sets PMI's variables, though, and knows more than they tell.
    by_mpirun = "OMPI_COMM_WORLD_RANK" in environ or "MPI_LOCALNRANKS" in environ
    for resolver in (torchrun, tf_config, *((mpi, slurm) if by_mpirun else (slurm, mpi)), tpu):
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
