"""mpirun and mpiexec, of Open MPI or of the PMI family. They give no address to meet at."""

from collections.abc import Mapping

from torchdist.cluster.description import Cluster
from torchdist.cluster.variables import MAX_RANKS, Variables

_FIX = "Start the script with mpirun, and on several hosts name rank 0's: mpirun -x MASTER_ADDR=HOST."
# The rank, the size, the local rank and the local size.
_FAMILIES = (
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME", "PMI_JOBID", "SLURM_JOB_ID")


def resolve(environ: Mapping[str, str]) -> Cluster | None:
    variables = Variables(environ, _FIX)
    for rank, size_name, local_rank, local_size_name in _FAMILIES:
        if not variables.text(rank) and not variables.text(size_name):
            continue
        variables.require(rank, size_name, found=rank if variables.text(rank) else size_name)
        size = variables.integer(size_name, 1, MAX_RANKS) or 1
        local_size = 1 if size == 1 else variables.integer(local_size_name, 1, size)
        if local_size != size:
            variables.require("MASTER_ADDR", found=f"{size_name}={size}, with ranks perhaps on other hosts,")
        return Cluster(
            launcher="mpi",
            rank=variables.integer(rank, 0, size - 1) or 0,
            world_size=size,
            local_rank=variables.integer(local_rank, 0, (local_size or size) - 1) or 0,
            local_world_size=local_size,
            host=variables.text("MASTER_ADDR") or "127.0.0.1",
            port=variables.port(" ".join(map(variables.text, _JOB_NAMES))),
            reason=f"{rank} and {size_name} are set",
        )
    return None
