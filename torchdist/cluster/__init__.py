"""Who this process is and who its peers are, read from what the launcher left."""

import os
from collections.abc import Mapping

import torch.distributed as dist

from torchdist.cluster import torchrun
from torchdist.cluster.description import Cluster

__all__ = ["Cluster", "resolve"]

# Launchers that have no resolver. Their processes would each train a copy, without a word.
_OTHER_LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def resolve(environ: Mapping[str, str] = os.environ) -> Cluster:
    """Describe the cluster without connecting to anything."""
    cluster = torchrun.resolve(environ, needs_address=not dist.is_initialized())
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
        if cluster is None or (cluster.rank, cluster.world_size) != (rank, size):
            # The user started the processes and made the default group. Hosts are learnt on connecting.
            return Cluster("torch.distributed", rank, size, local_world_size=None)
    if cluster is not None:
        return cluster
    for variable in _OTHER_LAUNCHERS:
        if environ.get(variable, "").strip() not in ("", "1"):
            raise ValueError(
                f"{variable}={environ[variable]} says that several processes were started, but RANK and "
                "WORLD_SIZE are not set, so each would train its own copy. Start the script with torchrun."
            )
    return Cluster()
