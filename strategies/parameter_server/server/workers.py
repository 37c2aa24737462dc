"""Which workers a server has heard from, has lost, or is done with."""

import itertools
from collections.abc import Iterable
from typing import Any

from torchdist import clock
from torchdist.collectives.control.liveness import silence_limit
from torchdist.errors import CollectiveTimeoutError, PeerLostError, ReplicaMismatchError, name_ranks
from torchdist.strategies.parameter_server.rpc.base import Listener, Sender
from torchdist.strategies.parameter_server.server.state import ServerState

_BLIP_SECONDS = 1.0  # in which a worker may dial again unnoticed
_RESTART_SECONDS = 20.0  # that a lost worker is given to start again
_SYNC_SECONDS = 3.0  # synchronous workers never come back alone
_PAUSED_SECONDS = 45.0  # without a pulse, after which the others no longer wait their turn behind a worker
_RIVAL_SECONDS = 3.5  # in which a worker that has only just stopped loses its pulse


def incarnation_key(rank: int) -> str:
    """Of the note by which a server that restarts knows a worker that has not called it yet."""
    return f"The incarnation of rank {rank}"


def _silence(seconds: float) -> str:
    return f"has been silent for {seconds:g} s: it is frozen, or its host is cut off"


class NotYet(Exception):
    """The request must wait for these ranks, and will be tried again."""

    def __init__(self, what: str, ranks: Iterable[int] = ()) -> None:
        self.what, self.ranks = what, list(ranks)

    def timed_out(self, seconds: float) -> CollectiveTimeoutError:
        whom = f" for {name_ranks(self.ranks)}" if self.ranks else ""
        return CollectiveTimeoutError(
            f"{self.what} timed out after {seconds:g} s of waiting{whom}.", self.ranks
        )


class Workers:
    """Judges from their connections whether workers are present, paused, lost or done."""

    def __init__(self, state: ServerState, timeout: float) -> None:
        self._state, self._timeout = state, timeout
        self._started = self._active = clock.now()
        self.incarnations: dict[int, str] = {}  # of those that have called this process
        self.waiting: set[int] = set()  # ranks that are held up by something other than the staleness bound
        self._reasons: dict[int, str] = {}
        # After this server's own restart, workers need a moment to notice.
        self._away_since = dict.fromkeys(state.seen, self._started + min(timeout, _RESTART_SECONDS) / 2)
        self._still_since: dict[int, float] = {}  # of those with no pulse
        self._lost_after = min(silence_limit(), timeout)
        self._paused_after = (
            silence_limit() if silence_limit() < timeout else min(_PAUSED_SECONDS, timeout / 2)
        )
        self._replaced: set[Sender] = set()
        self._finished_at: dict[int, float] = {}
        self.ranks: int = state.job.get("ranks", 0)
        self.in_a_hurry = False

    @property
    def grace(self) -> float:
        patient = self._state.job.get("consistency") != "sync" and not self.in_a_hurry
        return min(self._timeout, _RESTART_SECONDS if patient else _SYNC_SECONDS)

    def heard(self, sender: Sender, ranks: int) -> None:
        if (before := self.incarnations.get(sender.rank)) != sender.incarnation:
            self._replaced.update([Sender(sender.rank, before)] if before else [])
            self._reasons.pop(sender.rank, None)
        self.incarnations[sender.rank], self.ranks = sender.incarnation, ranks
        self._away_since.pop(sender.rank, None)
        self._still_since.pop(sender.rank, None)

    def finished(self, rank: int) -> None:
        self._finished_at[rank] = clock.now()

    def others(self, rank: int) -> list[int]:
        """The workers that are still in the job."""
        return [
            each
            for each in self.incarnations.keys() & self._state.seen
            if each != rank and not self.is_out(each)
        ]

    def admit(self, sender: Sender, job: dict[str, Any], since: float) -> None:
        """Let in a worker that asked to join at that time. Raises NotYet, or why it is not of this job."""
        known = self._state.job
        if job["life"] == known.get("life") and (ahead := job.get("term", 0) - known.get("term", 0)):
            if ahead < 0:
                raise PermissionError(f"the job has gone on without rank {sender.rank}. Let this one end.")
            self._forget_all()
        # Synchronous workers start again all together, and the servers then forget the job before.
        is_restart = job["life"] != known.get("life") and job["consistency"] == known.get("consistency")
        if not self._is_clear(sender, list(self.incarnations) if is_restart else [sender.rank], since):
            raise NotYet(f"Taking over from an earlier rank {sender.rank}")
        for other in () if is_restart else self.others(sender.rank)[:1]:
            for key, value in job.items():
                if key != "life" and known[key] != value:
                    raise ReplicaMismatchError(
                        f"rank {sender.rank} has {key}={value!r} but rank {other} has {known[key]!r}. Give "
                        "every task the same settings."
                    )
        self.heard(sender, job["ranks"])

    def _forget_all(self) -> None:
        """Under min_replicas, once a new group has numbered its ranks anew."""
        self._replaced.update(itertools.starmap(Sender, self.incarnations.items()))
        for each in (
            self.incarnations,
            self._reasons,
            self._away_since,
            self._still_since,
            self._finished_at,
        ):
            each.clear()

    def _is_clear(self, sender: Sender, rivals: Iterable[int], since: float) -> bool:
        """Whether those ranks are out of its way. Raises if one never will be."""
        for rank in rivals:
            if self.incarnations.get(rank, sender.incarnation) == sender.incarnation:
                continue
            is_there = rank not in self._state.done and not self.is_gone(rank, 0) and not self.is_paused(rank)
            is_alive = is_there and rank not in self._still_since and clock.now() > since + _RIVAL_SECONDS
            if is_alive or self._finished_at.get(rank, -1.0) > since + _BLIP_SECONDS:
                raise PermissionError(
                    f"rank {rank} is taken by a worker that is still running, so this one is refused. Give "
                    "each task its own index, and each job its own servers."
                )
            if is_there:
                return False
        return True

    def is_replaced(self, sender: Sender) -> bool:
        return sender in self._replaced

    def failed(self, rank: int, reason: str) -> None:
        self._reasons[rank] = reason
        self._away_since[rank] = clock.now() - _BLIP_SECONDS

    def observe(self, listener: Listener) -> None:
        now = clock.now()
        for rank in (self._state.seen | self.incarnations.keys()) - self._state.done - self._reasons.keys():
            worker = Sender(
                rank, self.incarnations.get(rank) or self._state.notes.get(incarnation_key(rank), "")
            )
            if listener.has_pulse(worker):
                self._still_since.pop(rank, None)
                self._active = now
            else:
                self._still_since.setdefault(rank, now)
            if listener.is_connected(worker):
                self._away_since.pop(rank, None)
            else:
                self._away_since.setdefault(rank, now)

    def _stillness(self, rank: int) -> float:
        return clock.now() - self._still_since[rank] if rank in self._still_since else 0.0

    def is_paused(self, rank: int) -> bool:
        """Stopped or cut off for a while. Its work goes to others, but it may come back."""
        return self._stillness(rank) > self._paused_after

    def is_gone(self, rank: int, seconds: float = _BLIP_SECONDS) -> bool:
        """Whether its process has ended."""
        return rank in self._away_since and clock.now() - self._away_since[rank] >= seconds

    def is_out(self, rank: int, seconds: float = _BLIP_SECONDS) -> bool:
        return rank in self._state.done or self.is_gone(rank, seconds)

    def is_absent(self, rank: int, seconds: float) -> bool:
        """Out for that long, or never seen in that time."""
        never_came = rank not in self._state.seen and clock.now() > self._started + seconds
        return never_came or self.is_out(rank, seconds) or self._stillness(rank) > seconds

    def wait_for(self, ranks: list[int], what: str, may_restart: bool = False) -> Exception:
        """What to raise for a request that needs these ranks."""
        for rank in ranks:
            if (
                rank not in self._state.done
                and not self.is_gone(rank, 0)
                and self._stillness(rank) > self._lost_after
            ):
                return PeerLostError(f"{what} needs rank {rank}, which {_silence(self._lost_after)}.", [rank])
            if self.is_out(rank, self.grace if may_restart else _BLIP_SECONDS):
                how = "has finished" if rank in self._state.done else self._reasons.get(rank, "was lost")
                return PeerLostError(f"{what} needs rank {rank}, which {how}.", [rank])
        return NotYet(what, ranks)

    @property
    def all_done(self) -> bool:
        """Under a coordinator, the chief's work is all there is."""
        needed = range(1 if self._state.coordinator else self.ranks)
        return bool(needed) and self._state.done.issuperset(needed)

    def is_over(self) -> bool:
        known = self._state.seen | self.incarnations.keys()
        if present := [rank for rank in known if not self.is_out(rank, self.grace)]:
            if all(self._stillness(rank) > self._timeout and not self.is_gone(rank, 0) for rank in present):
                raise PeerLostError(
                    f"The server gives up: {name_ranks(present)} {_silence(self._timeout)}.", present
                )
            return False
        unseen = set(range(self.ranks)) - known
        if known and (not unseen or self.in_a_hurry or self._state.job.get("consistency") == "sync"):
            return True
        if clock.now() < self._active + self._timeout:
            return False
        if not known:
            raise CollectiveTimeoutError(
                f"No worker has reached this parameter server in {self._timeout:g} s. Check that they were "
                "started, and have the same TORCHDIST_TOKEN.",
                phase="rendezvous",
            )
        return True
