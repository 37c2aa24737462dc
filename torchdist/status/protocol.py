"""What a job's processes and `torchdist status` agree on: the sockets' names, and a rank's row."""

import os
import re
import socket
import struct
from pathlib import Path
from typing import Any, NamedTuple

PHASES = ("computing", "loading", "waiting", "saving")

_NAME = re.compile(rb" @(torchdist-status-(\d+)-(\w+)-(\d+)-\d+)$", re.MULTILINE)
_CREDENTIALS = struct.Struct("iII")


class Address(NamedTuple):
    """One process's window."""

    job: str
    rank: int
    name: bytes


def peer_of(connection: socket.socket) -> tuple[int, bool]:
    """Its pid, and whether it is this user's."""
    pid, uid, _ = _CREDENTIALS.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    return pid, uid == os.geteuid()


def addresses() -> list[Address]:
    """Those on this host that claim to be this user's."""
    found = _NAME.findall(Path("/proc/net/unix").read_bytes())
    own = (
        Address(job.decode(), int(rank), b"\0" + name)
        for name, uid, job, rank in found
        if int(uid) == os.geteuid()
    )
    return sorted(set(own))


def name_for(job: str, rank: int) -> str:
    """This process's, in Linux's abstract namespace, so that a killed job leaves nothing behind."""
    return f"\0torchdist-status-{os.geteuid()}-{job}-{rank}-{os.getpid()}"


def unknown(phase: str) -> dict[str, Any]:
    return {"phase": phase} | dict.fromkeys(("step", "seconds", "where", "awaited", "spent", "rows_a_second"))


def printable(text: str) -> str:
    """A script's or a host's name may hold a terminal's control codes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
