"""A TPU pod: one process on each host."""

from collections.abc import Mapping

from torchdist.cluster.description import Cluster
from torchdist.cluster.variables import MAX_RANKS, Variables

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
    return Cluster(
        launcher="tpu",
        rank=variables.integer("TPU_WORKER_ID", 0, len(hosts) - 1) or 0,
        world_size=len(hosts),
        host=hosts[0].partition(":")[0],
        port=variables.port("tpu"),
        reason="TPU_WORKER_HOSTNAMES is set",
    )
