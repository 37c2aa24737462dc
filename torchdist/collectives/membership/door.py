"""The port at which a member answers the others: one line of JSON each way, after a proof of the secret."""

import hmac
import json
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from torchdist.collectives.control.listeners import Listener, listening_socket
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


def _line(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Door:
    """Answers those that `admits` accepts the proof of."""

    def __init__(self, loopback: bool, admits: Callable[[bytes], bool], answer: Callable[[Message], Message]):
        self._admits, self._answer, listening = admits, answer, listening_socket(loopback)
        self.port: int = listening.getsockname()[1]
        self.close = Listener(listening, self._attend, "torchdist-door").close

    def _attend(self, caller: socket.socket) -> None:
        caller.settimeout(10 * _ANSWER_SECONDS)
        with caller.makefile("rb") as lines:
            if self._admits(lines.readline(_PROOF_BYTES)):
                answer = self._answer(json.loads(lines.readline(MAX_FRAME_BYTES)))
            else:
                answer = {"is_stranger": True}
            caller.sendall(_line(answer), socket.MSG_NOSIGNAL)


def address_of(member: Member, machine: str) -> str:
    """As seen from that machine."""
    return "127.0.0.1" if member.machine == machine else member.address


def ask(member: Member, machine: str, secret: str, question: Message) -> Message:
    """Raises `Gone`, or another exception if it cannot be told whether the member lives."""
    return _ask(member, machine, secret, _line(question))


def _ask(member: Member, machine: str, secret: str, question: bytes) -> Message:
    try:
        line = socket.create_connection((address_of(member, machine), member.port), _ANSWER_SECONDS)
    except ConnectionRefusedError:
        raise Gone from None
    with line, line.makefile("rb") as lines:
        line.sendall(proof(secret, member.name) + question, socket.MSG_NOSIGNAL)
        answer: Message = json.loads(lines.readline(MAX_FRAME_BYTES))
    if answer.get("is_stranger"):
        raise Stranger
    return answer


def ask_all(
    members: Sequence[Member], machine: str, secret: str, question: Message
) -> dict[Member, Message | Gone | None]:
    """None for a member that did not answer."""
    encoded = _line(question)

    def attempt(member: Member) -> Message | Gone | None:
        try:
            return _ask(member, machine, secret, encoded)
        except Gone as gone:
            return gone
        except (OSError, ValueError):
            return None

    if len(members) < 2:
        return {member: attempt(member) for member in members}
    with ThreadPoolExecutor(_AT_ONCE, "torchdist-ask") as pool:
        return dict(zip(members, pool.map(attempt, members), strict=True))
