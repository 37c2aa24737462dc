"""A TPU pod, or several slices of one: one process on each host."""

from collections.abc import Mapping

from torchdist.cluster.description import Cluster
from torchdist.cluster.variables import MAX_RANKS, Variables, host_of

_FIX = "Set TPU_WORKER_HOSTNAMES to the pod's hosts, apart by commas, and TPU_WORKER_ID to this one's place."


def resolve(environ: Mapping[str, str]) -> Cluster | None:
    variables = Variables(environ, _FIX)
    if not (names := variables.text("TPU_WORKER_HOSTNAMES")):
        return None
    hosts = [name.strip() for name in names.split(",", MAX_RANKS)]
    if not all(hosts) or len(hosts) > MAX_RANKS:
        raise variables.fault(
            "TPU_WORKER_HOSTNAMES", f"must hold from 1 to {MAX_RANKS} names, none of them empty"
        )
    if len(hosts) > 1:
        variables.require("TPU_WORKER_ID", found="TPU_WORKER_HOSTNAMES")
    # With several slices, the names are only this one's.
    if (slices := variables.integer("MEGASCALE_NUM_SLICES", 1, MAX_RANKS) or 1) > 1:
        variables.require("MEGASCALE_SLICE_ID", "MEGASCALE_COORDINATOR_ADDRESS", found="MEGASCALE_NUM_SLICES")
    first = variables.text("MEGASCALE_COORDINATOR_ADDRESS") if slices > 1 else hosts[0]
    before = (variables.integer("MEGASCALE_SLICE_ID", 0, slices - 1) or 0) * len(hosts)
    return Cluster(
        launcher="tpu",
        rank=before + (variables.integer("TPU_WORKER_ID", 0, len(hosts) - 1) or 0),
        world_size=slices * len(hosts),
        host=host_of(first),
        port=variables.port("tpu"),
        reason="TPU_WORKER_HOSTNAMES is set",
    )
