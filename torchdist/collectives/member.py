"""One member of a group: its first failure, and how it finds out from the monitor whose fault that is."""

import math
import time
from typing import NoReturn

from torchdist import clock
from torchdist.collectives import waiting
from torchdist.collectives.calls import Call
from torchdist.collectives.control.job import Job
from torchdist.collectives.control.stalls import ANSWER_SECONDS, NO_ANSWER, error_for
from torchdist.collectives.control.wire import Message
from torchdist.collectives.failures import Loss, PeerFailures
from torchdist.collectives.places import TELL_AFTER_SECONDS, Kinship, Place
from torchdist.errors import (
    CollectiveAbortedError,
    CollectiveError,
    CollectiveTimeoutError,
    PeerLostError,
    cause_of,
    from_record,
    quote,
    to_record,
)

_EXPLANATION_SECONDS = 3.0
_PROBE_SECONDS = 0.015  # a member: the monitor may wait for the GIL to send its probe and read its answer
_LAST_CHANCE_SECONDS = 2.0  # for a GPU's transfer, once the group has lost a rank or been aborted


class GroupMember:
    """Fails a group, and names the rank at fault. `CallDriver` adds the queue of calls."""

    number: int  # the job gives it

    def __init__(
        self,
        job: Job,
        key: str,
        size: int,
        rank: int,
        timeout: float,
        losses: list[Loss],
        kinship: Kinship | None,
    ) -> None:
        """`losses` is the group's list, which outlasts a reset."""
        self.job, self.generation, self.key, self.size, self.rank = job, job.generation, key, size, rank
        self.timeout = timeout  # unless a call has its own
        self.completed = 0  # calls
        self.running: Call | None = None
        self.failure: CollectiveError | None = None
        self.peers = PeerFailures(job, by_job_rank=kinship is not None)
        self.place = kinship and Place(key, self.generation, kinship)
        self.unfinished: int | None = None  # the first call whose transfer on the GPU was aborted
        self.wakeup = waiting.Wakeup()
        self._known_as = job.process.rank if kinship else rank
        self._losses, self._has_reported = losses, False
        self._breakage_due = 0.0

    def send(self, message: Message) -> None:
        message["member"] = self.number
        self.job.send(message)

    def wake(self) -> None:
        self.wakeup.ring()

    def fail(self, error: CollectiveError, announce: bool = True) -> None:
        """The first failure stands until `reset`, and is what every member hears."""
        if self.failure is None:
            self.failure = error
            self.job.troubled |= self.generation == self.job.generation
            if announce:
                self.send({"type": "fail", "error": to_record(error)})
        self.wake()

    def give_up(self, what: str, error: BaseException, step: int | None = None) -> None:
        """Fail the peers' further calls: all of them, or only those in that step of `run`."""
        reason = f"rank {self._known_as} left {what} with {quote(error)}"
        failure = CollectiveAbortedError(
            f"{reason}, so the ranks are out of step. Call td.reset() in every process to go on.",
            [self._known_as],
            reason,
            cause_of(error),
        )
        if self.failure is None:
            self.send(
                {"type": "gave_up", "step": step, "completed": self.completed, "error": to_record(failure)}
            )
            if step is None:
                self.fail(failure, announce=False)

    def report(self, error: CollectiveError) -> CollectiveError:
        """A copy of it, for the user's code."""
        self._has_reported = True
        for loss in self._losses:
            loss.reported = True
        return from_record(to_record(error))

    # Transfers that the host has left to a GPU

    def should_abort(self, call: int, since: float) -> bool:
        """The transfers of a call that has returned get their chance, since every peer has launched them."""
        waited, trouble = clock.now() - since, self.failure or self.peers.abortion()
        is_grave = isinstance(trouble, PeerLostError | CollectiveTimeoutError) or bool(self.peers.abortion())
        if self.place is not None and self.place.has_presumed:  # a peer may never launch such a call
            is_grave = is_grave or trouble is not None
            if waited > TELL_AFTER_SECONDS:
                self.tell_of_wait(None)
        running = self.running
        limit = running.timeout if running is not None and call == self.completed else self.timeout
        if error := self.peers.absence(call, None, since):
            self.fail(error)
        elif trouble and (call >= self.completed or (is_grave and waited > _LAST_CHANCE_SECONDS)):
            self.fail(trouble)
        elif waited > limit:
            self.ask_monitor(self.complaint("a transfer between GPUs", limit))
        else:
            return False
        return True

    def note_unfinished(self, call: int) -> None:
        self.unfinished = call
        if call < self.completed:
            assert self.failure is not None
            self._losses.append(Loss(self.number, call, self.failure, self._has_reported))
            # The peers count on that call's transfers, and may not know of any fault.
            self.send({"type": "gave_up", "step": None, "completed": call, "error": to_record(self.failure)})

    # Broken connections

    def explain(self, error: Exception) -> NoReturn:
        self.blame(error)
        assert self.failure is not None
        raise self.failure

    def blame(self, error: Exception) -> None:
        start, since, running = time.monotonic(), clock.now(), self.running
        while self.failure is None and time.monotonic() - start < _EXPLANATION_SECONDS:
            if fault := self.peers.fault(self.completed, running.step if running else None, since):
                self.fail(fault)
            time.sleep(0.005)
        if self.failure is None:
            self.ask_monitor(self._broken_connection(error))

    def tell_of_breakage(self, error: OSError | None) -> None:
        """It is usually a rank's end, and that news is given time to come."""
        if error is None:
            return
        self._breakage_due = self._breakage_due or clock.now() + _EXPLANATION_SECONDS
        if clock.now() > self._breakage_due:
            self._breakage_due = math.inf
            self.send(self._broken_connection(error))

    def _broken_connection(self, error: Exception) -> Message:
        what = f"rank {self._known_as} lost a connection of group {self.key}"
        return {**self.complaint(what, 0.0), "broken": quote(error)}

    # Long waits

    def tell_of_wait(self, call: Call | None) -> None:
        if self.place is not None and (wait := self.place.news(call)) is not None:
            self.send({"type": "waiting", "wait": wait})

    def complaint(self, what: str, seconds: float) -> Message:
        facts = {"what": what, "seconds": seconds, "rank": self._known_as, "completed": self.completed}
        return {"type": "overdue", "fatal": True, "key": "", "call": None, "missing": None, **facts}

    def ask_monitor(self, complaint: Message) -> CollectiveError:
        """The monitor finds the culprit and fails the group. If it does not, its own process is at fault."""
        self.send(complaint)
        deadline = time.monotonic() + ANSWER_SECONDS + 0.35 + _PROBE_SECONDS * self.size
        while self.failure is None and time.monotonic() < deadline and 0 not in self.job.silent:
            time.sleep(0.002)
        processes = self.peers.processes or []
        culprit = processes.index(0) if 0 in processes and self.place is None else 0
        finding = f"missing rank {culprit} ({self.job.chief.describe(culprit)} {NO_ANSWER})"
        self.fail(error := self.failure or error_for(complaint, [culprit], finding))
        return error
