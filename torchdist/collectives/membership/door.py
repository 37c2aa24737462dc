"""The port at which a member answers the others: one line of JSON each way, after a proof of the secret."""

import contextlib
import hmac
import json
import os
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from torchdist.collectives.control.links import callers_of, listening_socket
from torchdist.collectives.control.wire import MAX_FRAME_BYTES, Message
from torchdist.collectives.membership.views import Member

_ANSWER_SECONDS = 1.0
_AT_ONCE = 64  # questions
_PROOF_BYTES = 65


class Gone(Exception):
    """Nothing listens at that member's port, so its process has ended or left the job."""


class Stranger(Gone):
    """Whatever listens there does not share this secret."""


def proof(secret: str, name: str) -> bytes:
    """Good for one member, so that a process which inherits a dead one's port learns nothing of use."""
    return hmac.new(secret.encode(), name.encode(), "sha256").hexdigest().encode() + b"\n"


class Door:
    """Answers on threads of its own, so that it does while the training thread is busy or stuck."""

    def __init__(self, loopback: bool, admits: Callable[[bytes], bool], answer: Callable[[Message], Message]):
        self._admits, self._answer, self._pid = admits, answer, os.getpid()
        self._listener = listening_socket(loopback)
        self.port: int = self._listener.getsockname()[1]
        self._thread = threading.Thread(target=self._serve, name="torchdist-door", daemon=True)
        self._thread.start()
        _open.add(self)

    def _serve(self) -> None:
        for caller in callers_of(self._listener):
            threading.Thread(target=self._attend, args=(caller,), name="door-call", daemon=True).start()

    def _attend(self, caller: socket.socket) -> None:
        caller.settimeout(10 * _ANSWER_SECONDS)
        with caller, caller.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
            if self._admits(lines.readline(_PROOF_BYTES)):
                answer = self._answer(json.loads(lines.readline(MAX_FRAME_BYTES)))
            else:
                answer = {"is_stranger": True}
            caller.sendall(json.dumps(answer).encode() + b"\n")

    def close(self) -> None:
        if self in _open and os.getpid() == self._pid:
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes `accept`
            self._thread.join()
        _open.discard(self)
        self._listener.close()


_open: set[Door] = set()


def _close_all() -> None:
    for door in list(_open):
        door.close()


os.register_at_fork(after_in_child=_close_all)  # or a loader's worker would hide its parent's death


def address_of(member: Member, machine: str) -> str:
    """As seen from that machine."""
    return "127.0.0.1" if member.machine == machine else member.address


def ask(member: Member, machine: str, secret: str, question: Message) -> Message:
    """Raises `Gone`, or another exception if it cannot be told whether the member lives."""
    try:
        line = socket.create_connection((address_of(member, machine), member.port), _ANSWER_SECONDS)
    except ConnectionRefusedError:
        raise Gone from None
    with line, line.makefile("rb") as lines:
        line.sendall(proof(secret, member.name) + json.dumps(question).encode() + b"\n")
        answer: Message = json.loads(lines.readline(MAX_FRAME_BYTES))
    if answer.get("is_stranger"):
        raise Stranger
    return answer


def ask_all(
    members: Sequence[Member], machine: str, secret: str, question: Message
) -> dict[Member, Message | Gone | None]:
    """None for a member that did not answer."""

    def attempt(member: Member) -> Message | Gone | None:
        try:
            return ask(member, machine, secret, question)
        except Gone as gone:
            return gone
        except (OSError, ValueError):
            return None

    if len(members) < 2:
        return {member: attempt(member) for member in members}
    with ThreadPoolExecutor(_AT_ONCE, "torchdist-ask") as pool:
        return dict(zip(members, pool.map(attempt, members), strict=True))
