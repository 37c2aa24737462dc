"""Connects a group's members into a tree. Each parent listens only until its children have called."""

import contextlib
import secrets
import socket
from collections.abc import Callable, Generator

from torchdist.callsite import warn
from torchdist.collectives.control.wire import (
    MAX_FRAME_BYTES,
    MAX_GREETING_BYTES,
    Connection,
    Message,
    is_token,
)
from torchdist.collectives.match_logs import MonitorLog
from torchdist.collectives.transports.selection import Exchange
from torchdist.collectives.tree import TreeLog, branches_of, parents_of

_CONNECT_SECONDS = 3.0


class Planting:
    """One member's part in it. Invitations travel through the monitor, so their secrets stay in the job."""

    def __init__(self, rank: int, send: Callable[[Message], None]) -> None:
        self._rank, self._send = rank, send
        self.invitation: Message | None = None  # from its parent

    def grow(
        self, hosts: list[int], address: str, monitor: MonitorLog, meet: Exchange
    ) -> Generator[None, None, TreeLog | None]:
        """None on all members if any could not connect. Yields whenever it would have to wait."""
        parents, secret, trouble = parents_of(hosts), secrets.token_hex(16), ""
        branches, parent = branches_of(self._rank, parents), None
        with contextlib.ExitStack() as listening, contextlib.ExitStack() as connected:
            if branches:
                port = 0
                try:
                    family = socket.AF_INET6 if ":" in address else socket.AF_INET
                    listener = listening.enter_context(socket.create_server((address, 0), family=family))
                    port = listener.getsockname()[1]
                except OSError as error:
                    trouble = f"it cannot listen at {address} ({error})"
                self._send(
                    {"type": "invite", "ranks": list(branches), "address": [address, port], "secret": secret}
                )
            if parents[self._rank] is not None:
                while self.invitation is None:
                    yield
                try:
                    parent = Connection(
                        socket.create_connection(tuple(self.invitation["address"]), _CONNECT_SECONDS)
                    )
                    connected.callback(parent.close)
                    parent.send({"secret": self.invitation["secret"], "rank": self._rank})
                except OSError as error:
                    trouble = f"rank {parents[self._rank]} cannot be reached ({error})"
            for rank, text in enumerate((yield from meet(trouble.encode()))):
                if text:
                    warn(
                        f"Calls are checked in rank 0, which is slower with many ranks: on rank {rank}, "
                        f"{text.decode()}. Let the hosts reach each other on any port."
                    )
                    return None
            children: dict[Connection, list[int]] = {}
            if branches:
                yield from _admit(listener, secret, branches, children, connected)
            # No child votes before this, or its vote could be read along with its greeting.
            yield from meet(b"")
            connected.pop_all()
            return TreeLog(self._rank, len(hosts), monitor, parent, children)


def _admit(
    listener: socket.socket,
    secret: str,
    branches: dict[int, list[int]],
    children: dict[Connection, list[int]],
    connected: contextlib.ExitStack,
) -> Generator[None, None, None]:
    listener.setblocking(False)
    callers: list[Connection] = []
    try:
        while True:
            with contextlib.suppress(OSError):
                while True:
                    callers.append(Connection(listener.accept()[0], MAX_GREETING_BYTES))
            for caller in list(callers):
                with contextlib.suppress(OSError, KeyError):  # a stranger
                    if (said := caller.receive()) and is_token(said[0]["secret"], secret):
                        children[caller], caller.frame_limit = branches[said[0]["rank"]], MAX_FRAME_BYTES
                        callers.remove(caller)
                        connected.callback(caller.close)
            if len(children) == len(branches):
                return
            yield
    finally:
        for caller in callers:
            caller.socket.close()
