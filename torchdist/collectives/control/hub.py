"""The one place that hears from every process. It lives in rank 0 and does no I/O itself."""

import ipaddress
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torchdist.collectives.control.inquiry import Inquiry
from torchdist.collectives.control.roster import Claim, Process, Roster
from torchdist.collectives.control.wire import Message
from torchdist.collectives.matching import Join
from torchdist.errors import (
    CollectiveAbortedError,
    CollectiveError,
    PeerLostError,
    from_record,
    to_record,
)

KILLED = "was killed or crashed: its connection closed without a word"


def silence(seconds: float) -> str:
    return (
        f"has been silent for {seconds:g} s: it is frozen, or its host is cut off. "
        "If it holds the GIL for that long, raise TORCHDIST_SILENCE_LIMIT"
    )


class _Departure(NamedTuple):
    process: Process
    how: str
    finished: bool
    epoch: int


class Hub:
    """Forms groups, matches calls that cannot meet in shared memory, and spreads bad news."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.outward_address: str | None = None  # where other hosts reached this one
        self.departures: dict[int, _Departure] = {}
        self.silent: dict[int, str] = {}
        self._processes: dict[int, Process] = {}
        self._outlets: dict[int, Callable[[Message], None]] = {}
        self._epochs: dict[int, int] = {}
        self._rosters: dict[tuple[int, str], list[Roster]] = {}
        self._claims: dict[tuple[int, int], Claim] = {}
        self._aborts: dict[int, Message] = {}
        self._inquiries: dict[tuple[Roster, bool], Inquiry] = {}
        self._turns = itertools.count()
        self._lock = threading.RLock()

    def knows(self, rank: int) -> bool:
        return rank in self._processes

    def admit(self, process: Process, outlet: Callable[[Message], None]) -> None:
        with self._lock:
            self._processes[process.rank] = process
            self._outlets[process.rank] = outlet
            self._epochs[process.rank] = 0
            for message in self._aborts.values():
                outlet(message)

    def handle(self, sender: int, message: Message) -> None:
        with self._lock:
            handler = getattr(self, f"_on_{message['type']}")
            if message["type"] in ("enter", "abort", "reset", "exit"):
                handler(self._processes[sender], message)
            elif claim := self._claims.get((sender, message["member"])):
                handler(claim, message)

    def tick(self) -> None:
        with self._lock:
            for slot, inquiry in list(self._inquiries.items()):
                if inquiry.is_over():
                    del self._inquiries[slot]
                    if inquiry.complaint["fatal"]:
                        self._fail(inquiry.roster, inquiry.error())
                    else:
                        self._tell([inquiry.asker], {"type": "report", "text": inquiry.report()})

    def set_silent(self, rank: int, how: str | None) -> None:
        """Silence is no verdict: a rank that speaks again is back, though calls that failed stay failed."""
        with self._lock:
            if how is None:
                del self.silent[rank]
            else:
                self.silent[rank] = how
            self._tell_all({"type": "silent", "process": vars(self._processes[rank]), "how": how})

    def lose(self, rank: int) -> None:
        with self._lock:
            self._on_exit(self._processes[rank], {"how": KILLED, "finished": False, "completed": None})

    def serves_others(self) -> bool:
        """Whether some group can go on without rank 0's process."""
        with self._lock:
            return any(
                all(claim.process.rank != 0 for claim in roster.claims.values())
                for roster in self._all_rosters()
                if roster.formed and roster.present()
            )

    def _all_rosters(self) -> list[Roster]:
        return [roster for generations in self._rosters.values() for roster in generations]

    def _tell(self, claims: Iterable[Claim], message: Message) -> None:
        for claim in claims:
            if outlet := self._outlets.get(claim.process.rank):
                outlet({**message, "member": claim.member})

    def _tell_all(self, message: Message) -> None:
        for outlet in list(self._outlets.values()):
            outlet(message)

    def _fail(self, roster: Roster, error: CollectiveError) -> None:
        if roster.failure is None:
            roster.failure = error
            self._tell(roster.present(), {"type": "failed", "error": to_record(error)})

    # Forming and leaving groups

    def _on_enter(self, process: Process, message: Message) -> None:
        epoch, key, rank, size = message["epoch"], message["key"], message["rank"], message["size"]
        generations = self._rosters.setdefault((epoch, key), [])
        roster = next((roster for roster in generations if not roster.is_over_for(rank)), None)
        if roster is None:
            roster = Roster(epoch, key, size)
            generations.append(roster)
        claim = Claim(process, message["member"], rank, size, message["transport"], message["where"], roster)
        if error := roster.conflict(claim):
            self._fail(roster, error)
        if roster.claims.setdefault(rank, claim) is claim:
            self._claims[process.rank, claim.member] = claim
        if roster.failure is not None:
            self._tell([claim], {"type": "failed", "error": to_record(roster.failure)})
        elif len(roster.claims) == size:
            self._form(roster)
        else:
            for departure in self.departures.values():
                self._doom_forming(roster, [claim], departure)

    def _form(self, roster: Roster) -> None:
        roster.formed = True
        members = [roster.claims[rank].process for rank in range(roster.size)]
        machines: dict[str, int] = {}
        news = {
            "type": "formed",
            "name": roster.name,
            "processes": [process.rank for process in members],
            "hosts": [machines.setdefault(process.machine, len(machines)) for process in members],
        }
        for claim in roster.present():
            address = claim.process.address
            if len(machines) == 1:
                address = "127.0.0.1"
            elif ipaddress.ip_address(address).is_loopback:
                address = self.outward_address or address
            self._tell([claim], {**news, "address": address})

    def _doom_forming(self, roster: Roster, claims: list[Claim], departure: _Departure) -> None:
        """Nobody knows which process would have taken a free rank, so this is a presumption."""
        crashed_since_reset = not departure.finished and departure.epoch >= roster.epoch
        if crashed_since_reset or roster.size == self.world_size:
            error = PeerLostError(
                f"{departure.process.describe()} {departure.how}.", [departure.process.rank]
            )
            self._tell(claims, {"type": "doubt", "error": to_record(error)})

    def _on_leave(self, claim: Claim, message: Message) -> None:
        roster = claim.roster
        claim.left, claim.completed = True, message["completed"]
        del self._claims[claim.process.rank, claim.member]
        if not roster.formed and roster.failure is None:
            del roster.claims[claim.rank]
        # A failure is kept for the members that have yet to arrive and hear of it.
        if not roster.present() and (roster.failure is None or len(roster.claims) >= roster.size):
            self._forget(roster)

    def _forget(self, roster: Roster) -> None:
        generations = self._rosters.get((roster.epoch, roster.key), [])
        if roster in generations:
            generations.remove(roster)
            if not generations:
                del self._rosters[roster.epoch, roster.key]

    # Calls

    def _on_join(self, claim: Claim, message: Message) -> None:
        join = Join(
            claim.rank,
            message["call"],
            message["key"],
            message["signature"],
            message["where"],
            message["blob"],
        )
        if (verdict := claim.roster.matcher.add(join)) is None:
            return
        joins, error = verdict
        payloads = [join.payload for join in joins]
        if all(payload == payloads[0] for payload in payloads):
            del payloads[1:]  # the usual case, which keeps the traffic linear in the group's size
        news = {
            "type": "match",
            "error": error and to_record(error),
            "sizes": [len(payload) for payload in payloads],
            "blob": b"".join(payloads),
        }
        for join in reversed(joins):  # rank 0 last: once awake, it competes with this thread for the GIL
            self._tell([claim.roster.claims[join.rank]], {**news, "call": join.call})

    def _on_turn(self, claim: Claim, message: Message) -> None:
        """Once all its members are ready, a call gets the next place in one order for all groups."""
        roster = claim.roster
        roster.awaiting_turn += 1
        if roster.awaiting_turn == roster.size:
            roster.awaiting_turn = 0
            self._tell(roster.present(), {"type": "turn", "turn": next(self._turns)})

    def _on_withdraw(self, claim: Claim, message: Message) -> None:
        if claim.roster.matcher.withdraw(claim.rank, message["key"], message["call"]):
            self._tell([claim], {"type": "withdrawn", "call": message["call"]})

    # Bad news

    def _on_fail(self, claim: Claim, message: Message) -> None:
        self._fail(claim.roster, from_record(message["error"]))

    def _on_gave_up(self, claim: Claim, message: Message) -> None:
        self._tell(claim.roster.present(), {**message, "rank": claim.rank})

    def _on_overdue(self, claim: Claim, message: Message) -> None:
        roster, fatal = claim.roster, message["fatal"]
        if (roster, fatal) in self._inquiries or roster.failure is not None:
            return
        if not fatal:
            if roster.reported >= message["completed"]:
                return
            roster.reported = message["completed"]
        self._inquiries[roster, fatal] = Inquiry(roster, claim, message)
        self._tell(roster.present(), {"type": "probe", "fatal": fatal})

    def _on_answer(self, claim: Claim, message: Message) -> None:
        if inquiry := self._inquiries.get((claim.roster, message["fatal"])):
            inquiry.answers[claim.rank] = message
            self.tick()

    def _on_abort(self, process: Process, message: Message) -> None:
        if self._aborts.setdefault(message["epoch"], message) is message:
            self._tell_all(message)

    def _on_reset(self, process: Process, message: Message) -> None:
        self._epochs[process.rank] += 1
        reason = message["why"]
        self._retire(
            process,
            message["completed"],
            lambda who, rank: CollectiveAbortedError(f"{who} {reason}.", [rank], reason),
        )
        oldest = min(self._epochs[rank] for rank in self._outlets)
        for roster in self._all_rosters():
            if roster.epoch < oldest:
                self._forget(roster)

    def _on_exit(self, process: Process, message: Message) -> None:
        if process.rank in self.departures:
            return
        how = message["how"]
        departure = _Departure(process, how, message["finished"], self._epochs[process.rank])
        self.departures[process.rank] = departure
        del self._outlets[process.rank]
        if process.rank == 0:
            self._tell_all({"type": "farewell", "how": how})
        self._retire(process, message["completed"], lambda who, rank: PeerLostError(f"{who} {how}.", [rank]))
        for roster in self._all_rosters():
            if not roster.formed:
                self._doom_forming(roster, roster.present(), departure)

    def _retire(
        self,
        process: Process,
        completed: dict[str, int] | None,
        make_error: Callable[[str, int], CollectiveError],
    ) -> None:
        """Tell its partners that the process takes no part in calls beyond those that it completed."""
        for roster in self._all_rosters():
            for claim in [claim for claim in roster.claims.values() if claim.process is process]:
                count = -1 if completed is None else completed.get(str(claim.member), claim.completed)
                error = make_error(process.describe(claim.rank), claim.rank)
                if not claim.left:
                    claim.left, claim.completed = True, count
                    del self._claims[process.rank, claim.member]
                if not roster.formed and roster.failure is None:
                    self._fail(roster, error)
                news = {"type": "gone", "rank": claim.rank, "completed": count, "step": None}
                self._tell(roster.present(), {**news, "error": to_record(error)})
