"""mpirun and mpiexec, of Open MPI, MVAPICH, or MPICH and its kin. They give no address to meet at."""

from collections.abc import Mapping

from torchdist.cluster import ancestry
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
    (
        "MV2_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_SIZE",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_SIZE",
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME", "PMI_JOBID")
_RANKS_WITHOUT_A_SIZE = ("PMIX_RANK", "PMI_ID", "PALS_RANKID")


def _job_name(variables: Variables, rank: str, on_one_host: bool) -> str:
    """The same in every rank. MPICH sets none, but each host's proxy is told where mpiexec listens."""
    if name := " ".join(map(variables.text, _JOB_NAMES)).strip():
        return name
    command = ancestry.command_of(launcher := ancestry.setter_of(rank))
    if "--control-port" in command[:-1]:
        return command[command.index("--control-port") + 1]
    return str(launcher) if on_one_host else variables.text("SLURM_JOB_ID")


def _of_unknown_size(variables: Variables) -> Cluster | None:
    """PMIx tells the size only to a program that links its library."""
    name = next(filter(variables.text, _RANKS_WITHOUT_A_SIZE), None)
    if name is None or (variables.text(name) == "0" and variables.text("SLURM_STEP_NUM_TASKS") == "1"):
        return None
    variables.fix = "This launcher does not say how many ranks there are, or where. Export those too."
    size = variables.integer("WORLD_SIZE", 1, MAX_RANKS) or 0
    variables.require(
        "WORLD_SIZE", *["MASTER_ADDR"] * (size != 1), found=f"{name}={variables.text(name)[:20]}"
    )
    return Cluster(
        launcher="mpi",
        rank=variables.integer(name, 0, size - 1) or 0,
        world_size=size,
        local_world_size=1 if size == 1 else None,
        host=variables.host() or "127.0.0.1",
        port=variables.port(_job_name(variables, name, False)),
        reason=f"{name} and WORLD_SIZE are set",
    )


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
            host=variables.host() or "127.0.0.1",
            port=variables.port(_job_name(variables, rank, local_size == size)),
            reason=f"{rank} and {size_name} are set",
        )
    return _of_unknown_size(variables)
