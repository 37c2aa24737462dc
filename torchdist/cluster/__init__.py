"""Who this process is and who its peers are, read from what the launcher left."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping

import torch.distributed as dist

from torchdist.cluster import mpi, sagemaker, slurm, tf_config, torchrun, tpu
from torchdist.cluster.description import Cluster
from torchdist.cluster.variables import Variables

__all__ = ["Cluster", "resolve", "with_servers"]


def _from_job_step(environ: Mapping[str, str]) -> Cluster | None:
    # mpirun may run inside a SLURM step. srun itself sets PMI's variables, but knows more than they do.
    if "OMPI_COMM_WORLD_RANK" in environ or "MPI_LOCALNRANKS" in environ:
        return mpi.resolve(environ) or slurm.resolve(environ)
    return slurm.resolve(environ) or (None if slurm.is_in_a_shell(environ) else mpi.resolve(environ))


def _from_torchruns(environ: Mapping[str, str]) -> Cluster | None:
    """Nothing, if a job script has only exported them over another launcher's."""
    try:
        outer = _from_job_step(environ)
    except ValueError:
        outer = None
    is_exported = outer is not None and outer.world_size > 1 and torchrun.is_exported_over(environ, outer)
    return None if is_exported else torchrun.resolve(environ)


def _refuse_slips(environ: Mapping[str, str]) -> None:
    """A process whose variables are misspelt must not train alone."""
    variables = Variables(environ, "")
    for name in ("WORLD_SIZE", "TF_CONFIG"):
        slip = variables.slip_for(name)
        if not slip or len(slip) > len(name) + 1 or (text := variables.text(slip)) in ("", "1"):
            continue
        # WORD_SIZE and HF_CONFIG are other programs', so a second sign is needed.
        has_its_letters = slip.strip().upper().replace("_", "") == name.replace("_", "")
        is_meant = "cluster" in text if name == "TF_CONFIG" else has_its_letters or "MASTER_ADDR" in environ
        if is_meant:
            raise ValueError(
                f"{slip}={text[:60]!r} is set, but launchers spell it {name}. Rename it, or unset it."
            )


def _from_variables(environ: Mapping[str, str]) -> Cluster:
    # The innermost launcher wins: torchrun may run under any other.
    inner = [_from_torchruns, tf_config.resolve][:: -1 if environ.get(tf_config.REPLICA) else 1]
    for resolver in (*inner, _from_job_step, sagemaker.resolve, tpu.resolve):
        if (cluster := resolver(environ)) is not None:
            return cluster
    _refuse_slips(environ)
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
