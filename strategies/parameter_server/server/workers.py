"""Which workers a server has heard from, has lost, or is done with."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torchdist.errors import CollectiveTimeoutError, PeerLostError, name_ranks
from torchdist.strategies.parameter_server.server.state import ServerState

_BLIP_SECONDS = 1.0  # in which a worker may dial again unnoticed
_RESTART_SECONDS = 20.0  # that a lost worker is given to start again
_SYNC_SECONDS = 3.0  # synchronous workers never come back alone


class Sender(NamedTuple):
    """The rank that a request comes from."""

    rank: int
    incarnation: str  # new each time that its worker starts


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
    """Judges from their connections whether workers are present, lost or done."""

    def __init__(self, state: ServerState, timeout: float) -> None:
        self._state, self._timeout = state, timeout
        self._started = self._active = time.monotonic()
        self.incarnations: dict[int, str] = {}  # of those that have called this process
        self.waiting: set[int] = set()  # ranks that are held up by something other than the staleness bound
        self._reasons: dict[int, str] = {}
        # After this server's own restart, workers need a moment to notice.
        self._away_since = dict.fromkeys(state.seen, self._started + min(timeout, _RESTART_SECONDS) / 2)
        self.ranks: int = state.job.get("ranks", 0)
        self.in_a_hurry = False

    @property
    def grace(self) -> float:
        patient = self._state.job.get("consistency") != "sync" and not self.in_a_hurry
        return min(self._timeout, _RESTART_SECONDS if patient else _SYNC_SECONDS)

    def heard(self, sender: Sender, ranks: int) -> None:
        if self.incarnations.get(sender.rank) != sender.incarnation:
            self._reasons.pop(sender.rank, None)
        self.incarnations[sender.rank], self.ranks = sender.incarnation, ranks
        self._away_since.pop(sender.rank, None)

    def failed(self, rank: int, reason: str) -> None:
        self._reasons[rank] = reason
        self._away_since[rank] = time.monotonic() - _BLIP_SECONDS

    def observe(self, is_connected: Callable[[int], bool]) -> None:
        now = time.monotonic()
        for rank in (self._state.seen | self.incarnations.keys()) - self._state.done - self._reasons.keys():
            if is_connected(rank):
                self._away_since.pop(rank, None)
                self._active = now
            else:
                self._away_since.setdefault(rank, now)

    def is_gone(self, rank: int, seconds: float = _BLIP_SECONDS) -> bool:
        return rank in self._away_since and time.monotonic() - self._away_since[rank] >= seconds

    def is_out(self, rank: int, seconds: float = _BLIP_SECONDS) -> bool:
        return rank in self._state.done or self.is_gone(rank, seconds)

    def is_absent(self, rank: int, seconds: float) -> bool:
        """Out for that long, or never seen in that time."""
        never_came = rank not in self._state.seen and time.monotonic() > self._started + seconds
        return never_came or self.is_out(rank, seconds)

    def wait_for(self, ranks: list[int], what: str, may_restart: bool = False) -> Exception:
        """What to raise for a request that needs these ranks."""
        for rank in ranks:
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
        if not all(self.is_out(rank, self.grace) for rank in known):
            return False
        unseen = set(range(self.ranks)) - known
        if known and (not unseen or self.in_a_hurry or self._state.job.get("consistency") == "sync"):
            return True
        if time.monotonic() < self._active + self._timeout:
            return False
        if not known:
            raise CollectiveTimeoutError(
                f"No worker has reached this parameter server in {self._timeout:g} s. Check that they were "
                "started, and have the same TORCHDIST_TOKEN.",
                phase="rendezvous",
            )
        return True
