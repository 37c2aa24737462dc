"""The variables of torchrun, Kubeflow's PyTorchJob, and whatever else sets up torch.distributed's env://."""

from collections.abc import Mapping

from torchdist.cluster import ancestry
from torchdist.cluster.description import Cluster
from torchdist.cluster.variables import MAX_RANKS, Variables

_FIX = "Start the script with torchrun, or set all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or none."
_OF_AN_AGENT = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE")


def is_exported_over(environ: Mapping[str, str], outer: Cluster) -> bool:
    """Whether these variables only repeat what srun or mpirun says, as a job script's `export` lines do.

    Such a script runs once, so its RANK=$SLURM_PROCID is 0 in every task.
    """
    variables = Variables(environ, _FIX)
    if any(name in environ for name in _OF_AN_AGENT):
        return False
    size, rank = variables.text("WORLD_SIZE"), variables.text("RANK")
    if size and not rank and size != str(outer.world_size):
        raise ValueError(
            f"WORLD_SIZE={size[:60]!r}, but {outer.launcher} has started {outer.world_size} processes, and "
            "RANK is not set. Start one task for each rank, or have each task start torchrun."
        )
    task = variables.text("SLURM_TASK_PID")
    if rank == "0" and outer.rank and ancestry.command_of(task) and not ancestry.started_with(task, "RANK"):
        return False  # the task has started a job of its own
    return size in ("", str(outer.world_size)) and rank in ("", "0", str(outer.rank))


def resolve(environ: Mapping[str, str]) -> Cluster | None:
    found = ", ".join(name for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK") if environ.get(name, "").strip())
    if not found:
        return None
    variables = Variables(environ, _FIX)
    size = variables.integer("WORLD_SIZE", 1, MAX_RANKS) or 0
    port = variables.given_port(low=int(size != 1))
    meeting = () if size == 1 else ("MASTER_ADDR",) if port else ("MASTER_ADDR", "MASTER_PORT")
    variables.require("RANK", "WORLD_SIZE", *meeting, found=found)
    local_size = 1 if size == 1 else variables.integer("LOCAL_WORLD_SIZE", 1, size)
    return Cluster(
        launcher="torchrun",
        rank=variables.integer("RANK", 0, size - 1) or 0,
        world_size=size,
        local_rank=variables.integer("LOCAL_RANK", 0, (local_size or size) - 1) or 0,
        local_world_size=local_size,
        node_rank=variables.integer("GROUP_RANK", 0, size - 1),
        host=variables.host() or None,
        port=port,
        reason="RANK and WORLD_SIZE are set",
    )
