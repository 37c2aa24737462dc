"""A TF_CONFIG task with several devices starts one process for each, through torchrun."""

import os
import sys
from typing import Any

import torch

from torchdist.cluster import Cluster, tf_config


def start_replicas(cluster: Cluster, settings: dict[str, Any]) -> None:
    """In such a task this replaces the process, and each replica runs the script from its first line."""
    if cluster.launcher != "tf_config" or cluster.role != "worker" or os.environ.get(tf_config.REPLICA):
        return
    gpus = torch.cuda.device_count() if settings.get("device") in (None, torch.device("cuda")) else 0
    if (replicas := settings.get("replicas_per_worker", gpus)) <= 1:
        return
    if hasattr(sys, "ps1") or sys.argv[:1] in ([], [""], ["-"]) or "ipykernel" in sys.modules:
        raise RuntimeError(
            f"This TF_CONFIG task has {replicas} replicas, each of which must run the program from its "
            "start. Put the program in a file, or pass replicas_per_worker=1."
        )
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    flags = [
        "--nnodes=1",
        f"--nproc-per-node={replicas}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *flags,
        "--local-addr=127.0.0.1",
        "--no-python",
    ]
    os.execve(
        sys.executable,
        [*torchrun, sys.executable, *sys.orig_argv[1:]],
        {**os.environ, tf_config.REPLICA: "1"},
    )
