"""A step of a SLURM job, started by srun. A batch script by itself is one process."""

import os
import re
from collections.abc import Mapping

from torchdist.cluster import ancestry
from torchdist.cluster.description import Cluster
from torchdist.cluster.variables import MAX_RANKS, Variables

_FIX = "Start the script with srun, and leave its variables as they are."
_FIRST_HOST = re.compile(r"((?:[\w.-]|\[[0-9][0-9,-]*\])+)(?:,|$)")
_SHELLS = ("sh", "tmux", "screen")  # how their names end
_SPECIAL_STEPS = 0xFFFFFF00  # from here up: the batch script, and salloc's interactive shell


def _first_host(variables: Variables) -> str:
    """Only the first is needed, so a list of any length costs nothing."""
    name = "SLURM_STEP_NODELIST" if variables.text("SLURM_STEP_NODELIST") else "SLURM_JOB_NODELIST"
    variables.require(name, found="SLURM_STEP_NUM_TASKS")
    if (first := _FIRST_HOST.match(variables.text(name))) is None:
        raise variables.fault(name, "is not a list of hosts, such as n[01-04],m5")
    return re.sub(r"\[([0-9]+)[^]]*\]", r"\1", first[1])


def is_in_a_shell(environ: Mapping[str, str]) -> bool:
    """After `srun -n 4 --pty bash` only task 0 has a terminal, and the others' shells have ended."""
    variables = Variables(environ, _FIX)
    if not variables.text("SLURM_PTY_PORT") or variables.text("SLURM_PROCID") != "0":
        return False
    pid = variables.integer("SLURM_TASK_PID", 1, 1 << 29)
    if not (task := ancestry.command_of(pid or 0)):  # as in a container
        return pid is None or os.isatty(0)
    return task[0].endswith(_SHELLS) and all(word[0] == "-" and word != "-c" for word in task[1:])


def resolve(environ: Mapping[str, str]) -> Cluster | None:
    variables = Variables(environ, _FIX)
    step = variables.text("SLURM_STEP_ID") or variables.text("SLURM_STEPID")
    if not step or (step.isascii() and step.isdigit() and int(step[:12]) >= _SPECIAL_STEPS):
        return None
    name = "SLURM_STEP_NUM_TASKS" if variables.text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    if (size := variables.integer(name, 1, MAX_RANKS) or 1) == 1 or is_in_a_shell(environ):
        return None
    variables.require("SLURM_PROCID", found=name)
    # Tasks may be dealt to the nodes in any order, so only a single node's count is certain.
    on_one_host = variables.text("SLURM_STEP_TASKS_PER_NODE") == str(size)
    return Cluster(
        launcher="slurm",
        rank=variables.integer("SLURM_PROCID", 0, size - 1) or 0,
        world_size=size,
        local_rank=variables.integer("SLURM_LOCALID", 0, size - 1) or 0,
        local_world_size=size if on_one_host else None,
        host=variables.host() or _first_host(variables),
        port=variables.port(f"{variables.text('SLURM_JOB_ID')}.{step}"),
        reason=f"SLURM_STEP_ID is set and {name} is {size}",
    )
