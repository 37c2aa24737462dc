"""The variables of torchrun, Kubeflow's PyTorchJob, and whatever else sets up torch.distributed's env://."""

from collections.abc import Mapping

from torchdist.cluster.description import Cluster
from torchdist.cluster.variables import MAX_RANKS, Variables

_FIX = "Start the script with torchrun, or set all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or none."


def resolve(environ: Mapping[str, str]) -> Cluster | None:
    found = ", ".join(name for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK") if environ.get(name, "").strip())
    if not found:
        return None
    variables = Variables(environ, _FIX)
    size = variables.integer("WORLD_SIZE", 1, MAX_RANKS) or 0
    variables.require(
        "RANK", "WORLD_SIZE", *(() if size == 1 else ("MASTER_ADDR", "MASTER_PORT")), found=found
    )
    local_size = 1 if size == 1 else variables.integer("LOCAL_WORLD_SIZE", 1, size)
    return Cluster(
        launcher="torchrun",
        rank=variables.integer("RANK", 0, size - 1) or 0,
        world_size=size,
        local_rank=variables.integer("LOCAL_RANK", 0, (local_size or size) - 1) or 0,
        local_world_size=local_size,
        node_rank=variables.integer("GROUP_RANK", 0, size - 1),
        host=variables.text("MASTER_ADDR") or None,
        port=variables.integer("MASTER_PORT", 0 if size == 1 else 1, 65535),
        reason="RANK and WORLD_SIZE are set",
    )
