"""Local processes that find each other as torchrun's do, and cannot outlive their launcher."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from typing import Any

import torch.distributed as dist

from torchdist.cluster import tokens
from torchdist.collectives.control import stores
from torchdist.strategies.relaunch import python_path

MAX_PROCESSES = 1024


def host_store() -> dist.TCPStore:
    return stores.host(loopback=True)


def environment(rank: int, processes: int, port: int) -> dict[str, str]:
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(("TORCHELASTIC_", "TF_CONFIG"))
    }
    cores = len(os.sched_getaffinity(0))
    return {
        "OMP_NUM_THREADS": str(max(1, cores // processes)),
        **inherited,
        "PYTHONPATH": python_path(),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "GROUP_RANK": "0",
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # as under torchrun, the launcher hosts the store
    }


def secret() -> dict[str, str]:
    """The variable with a new job's token, unless the user has set one."""
    return {} if tokens.given() else {tokens.VARIABLE: tokens.make()}


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def die_with_parent(parent: int) -> None:
    """In a `Process`. It is told its parent, which may have died while torch was being imported."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)  # the process group is this replica and its loader workers

    threading.Thread(target=watch, name="torchdist-orphan", daemon=True).start()


class Process:
    """A child in a session of its own, so that its loader workers can be ended with it."""

    def __init__(
        self, command: list[str], variables: dict[str, str], is_chief: bool = False, **options: Any
    ) -> None:
        stdin = None if is_chief else subprocess.DEVNULL  # for breakpoint()
        self.popen: subprocess.Popen[bytes] = subprocess.Popen(
            command, env=variables, stdin=stdin, start_new_session=True, **options
        )

    def has_exited(self) -> bool:
        """Without reaping it, so that its process group's number cannot be reused before `end`."""
        if self.popen.returncode is not None:
            return True
        return os.waitid(os.P_PID, self.popen.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def signal(self, number: int) -> None:
        if self.popen.returncode is None:
            os.kill(self.popen.pid, number)

    def end(self) -> int:
        if self.popen.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)
        return self.popen.wait()
