"""A TF_CONFIG task with several devices starts one process for each."""

import os
import sys
from pathlib import Path
from typing import Any

import torch

from torchdist import errors
from torchdist.cluster import Cluster, tf_config

_LAUNCHER = "torchdist.strategies.launching.task"


def python_path() -> str:
    """For a new interpreter, which must find this torchdist even if it is not installed."""
    here = str(Path(errors.__file__).absolute().parents[1])
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), here]))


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
    command = [sys.executable, "-m", _LAUNCHER, str(replicas), sys.executable, "-u", *sys.orig_argv[1:]]
    os.execve(sys.executable, command, {**os.environ, "PYTHONPATH": python_path()})
