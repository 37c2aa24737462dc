"""A server's main loop: answers requests, keeps those that must wait, and ends when the workers have."""

import contextlib
import ctypes
import inspect
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchdist import clock
from torchdist.strategies.parameter_server.rpc.base import Listener, Request, Sender, server_lost, to_fault
from torchdist.strategies.parameter_server.server.exchanges import Exchanges
from torchdist.strategies.parameter_server.server.journal import Journal
from torchdist.strategies.parameter_server.server.service import Replied, Service
from torchdist.strategies.parameter_server.server.state import Reply, ServerState
from torchdist.strategies.parameter_server.server.tasks import Tasks
from torchdist.strategies.parameter_server.server.training import (
    GrowingTables,
    Membership,
    Training,
    Variables,
)
from torchdist.strategies.parameter_server.server.workers import NotYet, Workers

_TICK_SECONDS = 0.05
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_memory() -> None:
    """Left alone, glibc gives each request's buffers back, and faults them in again for the next."""
    with contextlib.suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)


@dataclass
class _Pending:
    """A request that has no answer yet."""

    request: Request
    sender: Sender
    call: str
    arguments: dict[str, Any]
    patience: float
    since: float


class Server:
    """Serves requests on one thread. One that must wait is put aside, and tried again."""

    def __init__(self, index: int, state: ServerState, journal: Journal | None, timeout: float) -> None:
        self._index, self._state, self._journal = index, state, journal
        self.workers = Workers(state, timeout)
        self._pending: dict[object, _Pending] = {}
        self._outlasted: dict[int, Any] = {}  # signals, and their handlers before
        self.stopping = False
        services = [
            kind(state, self.workers, journal)
            for kind in (Membership, Variables, Training, GrowingTables, Exchanges, Tasks)
        ]
        self._calls: dict[str, Callable[..., Any]] = {
            name: method
            for service in services
            for name, method in inspect.getmembers(service, inspect.ismethod)
            if name[0] != "_" and not hasattr(Service, name)
        }

    def serve(self, listener: Listener) -> None:
        next_look = 0.0
        try:
            while not self.stopping:
                if (request := listener.receive(_TICK_SECONDS)) is not None:
                    self._admit(request)
                    del request  # and its buffers
                self._answer()
                if time.monotonic() > next_look:
                    next_look = time.monotonic() + _TICK_SECONDS
                    self.workers.observe(listener)
                    self.stopping |= self.workers.is_over()
                if self._journal is not None:
                    self._journal.tend()
        finally:
            for number, handler in self._outlasted.items():
                signal.signal(number, handler)
            if self._journal is not None:
                self._journal.close(self.workers.all_done)

    def _admit(self, request: Request) -> None:
        try:
            call, rank, incarnation, ranks, history, patience, signals, arguments = request.message
            if not (
                call in self._calls and type(rank) is type(ranks) is int and 0 <= rank < ranks <= 1 << 20
            ):
                raise ValueError
            sender = Sender(rank, str(incarnation))
            pending = _Pending(request, sender, call, dict(arguments), float(patience), clock.now())
            self._outlast(signals)
        except (TypeError, ValueError, OSError, OverflowError):
            request.reply({"fault": to_fault(ValueError("Refused: that is not a call that a server knows."))})
            return
        if self.workers.is_replaced(sender):
            words = f"another worker has taken rank {rank} while this one was silent. Let this one end."
            request.reply({"fault": to_fault(PermissionError(words))})
            return
        if call != "join":
            self.workers.heard(sender, ranks)
        if call not in ("join", "leave") and history != self._state.history:
            lost = "was restarted, and has lost its state. Pass snapshot_dir, so that a server can resume."
            request.reply({"fault": to_fault(server_lost(self._index, lost))})
            return
        self._pending.pop(request.sender, None)
        self._pending[request.sender] = pending

    def _outlast(self, signals: list[int]) -> None:
        """A scheduler signals every task, and workers that save on it still need their servers."""

        def note(number: int, _: object) -> None:
            self.workers.in_a_hurry = True
            print(f"torchdist: signalled; server {self._index} ends when its workers have", file=sys.stderr)

        for number in signals:
            if number not in self._outlasted and threading.current_thread() is threading.main_thread():
                self._outlasted[number] = signal.signal(number, note)

    def _answer(self) -> None:
        """The latest request first, since it may be what the others wait for."""
        progress = True
        while progress and self._pending:
            progress = False
            keys = list(self._pending)
            for key in (keys[-1], *keys[:-1]):
                pending = self._pending[key]
                is_orphan = pending.call != "join" and (
                    self.workers.is_replaced(pending.sender) or self.workers.is_gone(pending.sender.rank)
                )
                if (reply := None if is_orphan else self._attempt(pending)) is not None:
                    try:
                        pending.request.reply(reply, stays=pending.call == "step")  # see Weights.lend
                    except (TypeError, ValueError) as error:
                        pending.request.reply({"fault": to_fault(error)})
                if is_orphan or reply is not None:
                    del self._pending[key]
                    progress = True
            self.workers.waiting = {
                each.sender.rank for each in self._pending.values() if each.call not in ("await_turn", "join")
            }
            if self._state.coordinator is not None:
                self.workers.waiting.add(0)

    def _attempt(self, pending: _Pending) -> Reply | None:
        try:
            if pending.call == "join":
                self.workers.admit(pending.sender, pending.arguments["job"], pending.since)
            return {"result": self._calls[pending.call](pending.sender, **pending.arguments)}
        except NotYet as wait:
            if clock.now() < pending.since + pending.patience:
                return None
            return {"fault": to_fault(wait.timed_out(pending.patience))}
        except Replied as failure:
            return failure.reply
        except Exception as error:
            return {"fault": to_fault(error)}
