"""The two ends of a connection, whichever library carries it, and errors as messages."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from torchdist import errors

_PLAIN: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (errors.ReplicaMismatchError, IndexError, PermissionError, TypeError, ValueError)
}


class Sender(NamedTuple):
    """The rank that a request comes from."""

    rank: int
    incarnation: str  # new each time that its worker starts


class Reply(Protocol):
    """Answers one request."""

    def __call__(self, message: Any, stays: bool = False) -> None:
        """With `stays`, its tensors do not change for as long as they are held, and need no copy."""


class Request(NamedTuple):
    """One call, as a server gets it."""

    sender: object  # a later request from the same sender replaces this one
    message: Any
    reply: Reply


class Listener(Protocol):
    """A server's end of the connections."""

    def receive(self, seconds: float) -> Request | None: ...

    def is_connected(self, worker: Sender) -> bool:
        """False once its process has ended. A lost host may seem connected for ever."""

    def has_pulse(self, worker: Sender) -> bool:
        """False within seconds of its process being stopped or cut off, or of a call holding its GIL."""

    def close(self) -> None: ...


class Caller(Protocol):
    """A worker's end of the connections, for one thread at a time."""

    def exchange(
        self, messages: dict[int, Any], seconds: float, into: Mapping[str, Tensor]
    ) -> dict[int, Any]:
        """Each server's reply. A tensor of a reply may land in the one that `into` has under its path."""

    def twin(self) -> "Caller":
        """For another thread."""

    def close(self) -> None: ...


def placement(server: int) -> str:
    return f"/job:ps/task:{server}"


def server_lost(server: int, what: str) -> errors.PeerLostError:
    return errors.PeerLostError(f"Parameter server {server} ({placement(server)}) {what}")


def to_fault(error: Exception) -> dict[str, Any]:
    if type(error).__name__ in _PLAIN:
        return {"plain": type(error).__name__, "message": str(error)}
    if isinstance(error, errors.CollectiveError):
        return errors.to_record(error)
    return {"plain": "RuntimeError", "message": errors.quote(error)}


def from_fault(fault: dict[str, Any], server: int) -> Exception:
    if "plain" not in fault:
        return errors.from_record(fault)
    return _PLAIN.get(fault["plain"], RuntimeError)(f"On parameter server {server}: {fault['message']}")
