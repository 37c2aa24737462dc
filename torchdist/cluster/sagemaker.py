"""A SageMaker training job that runs the script once on each instance, without torchrun or MPI."""

import json
from collections.abc import Mapping

from torchdist.cluster.description import Cluster
from torchdist.cluster.variables import Variables

_FIX = "Leave SageMaker's variables as they are, or enable torch_distributed in the estimator's distribution."


def resolve(environ: Mapping[str, str]) -> Cluster | None:
    variables = Variables(environ, _FIX)
    try:
        hosts = json.loads(variables.text("SM_HOSTS") or "[]")
    except (ValueError, RecursionError):
        hosts = None
    if not isinstance(hosts, list) or not all(isinstance(host, str) for host in hosts):
        raise variables.fault("SM_HOSTS", 'is not a list such as ["algo-1", "algo-2"]')
    if len(hosts) < 2:
        return None
    if variables.text("SM_CURRENT_HOST") not in hosts:
        raise variables.fault("SM_CURRENT_HOST", "is not among SM_HOSTS")
    hosts.sort()
    return Cluster(
        launcher="sagemaker",
        rank=hosts.index(variables.text("SM_CURRENT_HOST")),
        world_size=len(hosts),
        host=hosts[0],
        port=variables.port("sagemaker"),
        reason=f"SM_HOSTS lists {len(hosts)} instances",
    )
