"""Every error and warning that torchdist raises, and the words that they share."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch


class CollectiveError(RuntimeError):
    """A call that several ranks make together failed. `ranks` lists the members at fault."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class CollectiveMismatchError(CollectiveError):
    """The members disagree about what they are doing."""


class CollectiveTimeoutError(CollectiveError):
    """A call ran out of time. `phase` is "rendezvous" until the group has completed a call."""

    def __init__(self, message: str, ranks: Iterable[int] = (), phase: str = "execution") -> None:
        super().__init__(message, ranks)
        self.phase = phase


class CollectiveAbortedError(CollectiveError):
    """Somebody gave up on the job, for `reason`. `cause` is "out of memory" if that was why."""

    def __init__(self, message: str, ranks: Iterable[int] = (), reason: str = "", cause: str = "") -> None:
        super().__init__(message, ranks)
        self.reason, self.cause = reason, cause


class CollectiveCancelledError(CollectiveError):
    """The call was withdrawn before every member had joined it."""


class PeerLostError(CollectiveError):
    """A member was killed, raised, finished early or fell silent."""


class ReplicaMismatchError(CollectiveMismatchError, ValueError):
    """The replicas were given models, data or settings that differ."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, or none can be read."""


class CheckpointMismatchError(CheckpointError, ValueError):
    """A checkpoint is whole, but not of these objects, or of a newer format."""


class ResourceExhaustedError(torch.OutOfMemoryError):
    """A device ran out of memory, and recovery could not help."""


class RemoteTraceback(Exception):
    """Where another process's exception was raised, shown as the cause of the one that is raised here."""


class Dismissed(SystemExit):
    """A process that only served the others has nothing left to do, and exits with code 0."""

    def __init__(self) -> None:
        super().__init__(0)


class TorchdistWarning(UserWarning):
    """The job goes on, but probably not as its author meant."""


OUT_OF_MEMORY = "out of memory"

_KINDS: list[type[CollectiveError]] = [CollectiveError, *CollectiveError.__subclasses__()]
_BY_NAME = {kind.__name__: kind for kind in _KINDS}


def to_record(error: CollectiveError) -> dict[str, Any]:
    """The error as JSON, to tell other processes or to raise it more than once."""
    kind = next(kind for kind in type(error).__mro__ if kind.__name__ in _BY_NAME)
    fields = {
        name: getattr(error, name) for name in ("ranks", "phase", "reason", "cause") if hasattr(error, name)
    }
    return {"kind": kind.__name__, "message": str(error), **fields}


def from_record(record: dict[str, Any]) -> CollectiveError:
    fields = dict(record)
    return _BY_NAME[fields.pop("kind")](**fields)


def cause_of(error: BaseException) -> str:
    """The `cause` of the abort that this exception leads to."""
    if isinstance(error, CollectiveAbortedError):
        return error.cause
    return OUT_OF_MEMORY if isinstance(error, torch.OutOfMemoryError) else ""


def dissenters(by_rank: Sequence[Any]) -> list[int]:
    """The ranks whose value differs from the chief's."""
    return [rank for rank, theirs in enumerate(by_rank) if theirs != by_rank[0]]


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 2", or "ranks 0, 1". A long list is cut short."""
    ordered = sorted(ranks)
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    more = f" and {len(ordered) - 16} more" if len(ordered) > 16 else ""
    return f"ranks {', '.join(map(str, ordered[:16]))}{more}"


def quote(error: BaseException) -> str:
    """An exception in one bounded phrase, for another rank's message."""
    text = str(error)[:2000]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
