"""Whether a member's calls can still complete, given all the news that has reached it."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from torchdist import clock
from torchdist.collectives.control.job import Job
from torchdist.collectives.control.wire import Message
from torchdist.errors import CollectiveError, from_record

# How long a forming group waits for a rank that a departed process may have been meant to take.
_DOUBT_SECONDS = 1.0
# An exception that took a peer out of step often ends its process too, and that is the better news.
_DYING_SECONDS = 1.0


class _Absence(NamedTuple):
    """A peer that completed so many calls and joins no more: at all, or in one `run` step."""

    completed: int
    step: int | None
    error: CollectiveError
    counts_from: float


@dataclass(eq=False)
class Loss:
    """A GPU's transfer was aborted after its call had returned, so what was computed from it is undefined."""

    member: int
    call: int
    error: CollectiveError
    reported: bool = False  # whether the user's code has been given an error for it


class PeerFailures:
    """The bad news that one member has heard of its peers."""

    def __init__(self, job: Job, by_job_rank: bool) -> None:
        self._job, self._generation, self._by_job_rank = job, job.generation, by_job_rank
        self.processes: list[int] | None = None  # by rank, once the group has formed
        self._absences: dict[tuple[int, str, bool], _Absence] = {}
        self._doubt: CollectiveError | None = None

    def receive(self, message: Message) -> None:
        error = from_record(message["error"])
        if message["type"] == "doubt":
            self._doubt = self._doubt or error
        else:
            step = message["step"]
            counts_from = time.monotonic() + _DYING_SECONDS if message["type"] == "gave_up" else 0.0
            absence = _Absence(message["completed"], step, error, counts_from)
            self._absences[message["rank"], message["type"], step is None] = absence

    def abortion(self) -> CollectiveError | None:
        return self._job.aborts.get(self._generation)

    def fault(self, completed: int, step: int | None, since: float) -> CollectiveError | None:
        """Why a call issued at `since`, after `completed` others, will never complete."""
        return self.abortion() or self.absence(completed, step, since)

    def absence(self, completed: int, step: int | None, since: float) -> CollectiveError | None:
        """The same, counting only peers that will not take part in it."""
        # In the order of the news, so that the cause is named and not a rank that died of it.
        for absence in list(self._absences.values()):
            if (
                absence.completed <= completed
                and absence.step in (None, step)
                and time.monotonic() >= absence.counts_from
            ):
                return absence.error
        if self._doubt and self.processes is None and clock.now() - since > _DOUBT_SECONDS:
            return self._doubt
        return (
            self._job.silence_among(None if self._by_job_rank else self.processes)
            if self._job.silent
            else None
        )
