"""What /proc tells of the processes that started this one, where a launcher's variables leave a gap."""

import contextlib
import os
from pathlib import Path


def _words(pid: int | str, file: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [os.fsdecode(word) for word in Path(f"/proc/{pid}/{file}").read_bytes().split(b"\0") if word]
    return []


def command_of(pid: int | str) -> list[str]:
    """Empty if it cannot be read."""
    return _words(pid, "cmdline") if str(pid).isdigit() else []


def started_with(pid: int | str, variable: str) -> bool:
    return any(entry.startswith(f"{variable}=") for entry in _words(pid, "environ"))


def setter_of(variable: str) -> int:
    """The nearest ancestor that was started without it: the launcher, past any wrapper scripts."""
    pid = os.getppid()
    while started_with(pid, variable) and (stat := _words(pid, "stat")):
        pid = int(stat[0].rpartition(")")[2].split()[1])
    return pid
