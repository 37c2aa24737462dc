"""The one place that hears from every process. It lives in rank 0 and does no I/O itself."""

import contextlib
import ipaddress
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torchdist.collectives.control.census import Census
from torchdist.collectives.control.families import Family, Wait
from torchdist.collectives.control.groups import GroupState, Process, Registration
from torchdist.collectives.control.large_store import StoreServer
from torchdist.collectives.control.mail import Mailbox
from torchdist.collectives.control.stalls import StallReport
from torchdist.collectives.control.wire import Message
from torchdist.collectives.matching import CallRecord
from torchdist.errors import (
    CollectiveAbortedError,
    CollectiveError,
    CollectiveMismatchError,
    PeerLostError,
    from_record,
    to_record,
)

KILLED = "was killed or crashed: its connection closed without a word"
CUT_OFF = "was cut off for so long that the kernel gave up its connection"
# The other messages come from a member of a group.
_FROM_A_PROCESS = {"enter", "abort", "reset", "exit", "post", "store", "beat", "census", "present"}


def silence(seconds: float) -> str:
    return (
        f"has been silent for {seconds:g} s: it is frozen, or its host is cut off. "
        "To wait longer for it, raise TORCHDIST_SILENCE_LIMIT"
    )


class _Departure(NamedTuple):
    """How a process left the job."""

    process: Process
    how: str
    finished: bool
    generation: int


class Monitor:
    """Forms groups, matches calls that cannot meet in shared memory, and spreads bad news."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.outward_address: str | None = None  # where other hosts reached this one
        self.departures: dict[int, _Departure] = {}
        self.silent: dict[int, str] = {}
        self.mailbox = Mailbox(self._why_lost)
        self._processes: dict[int, Process] = {}
        self._outlets: dict[int, Callable[[Message], None]] = {}
        self._census = Census(world_size, self._processes, self._outlets)
        self._store = StoreServer()
        self._generations: dict[int, int] = {}
        self._groups: dict[tuple[int, str], list[GroupState]] = {}
        self._entries: dict[tuple[int, int], Registration] = {}
        self._aborts: dict[int, Message] = {}
        self._stalls: dict[tuple[GroupState, bool], StallReport] = {}
        self._families: weakref.WeakValueDictionary[tuple[int, str], Family] = weakref.WeakValueDictionary()
        self._turns = itertools.count()
        self._misfit: CollectiveError | None = None  # why the job can never form
        self._unsearched: dict[Family, GroupState] = {}  # those with new waits, and a group of each
        self._outage_ends = 0.0
        self._lock = threading.RLock()
        self.flush: Callable[[], None] = lambda: None  # sends what the outlets have held back

    @contextlib.contextmanager
    def _acting(self) -> Iterator[None]:
        with self._lock:
            yield
            self.flush()

    @property
    def is_complete(self) -> bool:
        """Whether every rank has arrived."""
        return len(self._processes) == self.world_size

    def knows(self, rank: int) -> bool:
        return rank in self._processes

    def objection(self, process: Process, world_size: int) -> CollectiveError | None:
        """Why this process can never join. A job that is still forming fails with that too."""
        with self._acting():
            holder = None if process.rank in self.departures else self._processes.get(process.rank)
            if 0 in self.departures or (
                holder and (holder.machine, holder.pid) == (process.machine, process.pid)
            ):
                return None  # it has come for the next monitor
            if world_size != self.world_size:
                words = (
                    f"{process.describe()} has WORLD_SIZE={world_size}, but rank 0 has {self.world_size}. "
                    "Give every rank the same, and each job its own MASTER_PORT."
                )
            elif holder is not None:
                words = (
                    f"RANK={process.rank} is used twice: by pid {holder.pid} on {holder.host}, and by pid "
                    f"{process.pid} on {process.host}. Give each process its own rank (under torchrun, each "
                    "host its own --node-rank), and each job its own MASTER_PORT."
                )
            else:
                return None
            error = CollectiveMismatchError(words, [process.rank])
            if not self.is_complete:
                self._misfit = error
                for group in self._all_groups():
                    self._fail(group, error)
            return error

    def _why_lost(self, rank: int) -> str | None:
        departure = self.departures.get(rank)
        how = departure.how if departure else self.silent.get(rank)
        return how and f"{self._processes[rank].describe()} {how}"

    def admit(self, process: Process, outlet: Callable[[Message], None]) -> None:
        with self._acting():
            self._processes[process.rank] = process
            self._outlets[process.rank] = outlet
            self._generations[process.rank] = 0
            for message in self._aborts.values():
                outlet(message)

    def handle(self, sender: int, message: Message) -> None:
        with self._acting():
            handler = getattr(self, f"_on_{message['type']}")
            if message["type"] in _FROM_A_PROCESS:
                handler(self._processes[sender], message)
            elif entry := self._entries.get((sender, message["member"])):
                handler(entry, message)

    def tick(self) -> None:
        with self._acting():
            self._census.tick()
            while self._unsearched:
                family, group = self._unsearched.popitem()
                if error := family.deadlock():
                    self._fail_family(group, error)
            for slot, report in list(self._stalls.items()):
                if report.is_over() and self._stalls.get(slot) is report:
                    del self._stalls[slot]
                    if report.complaint["fatal"] and (lead := report.lead()):
                        self._probe(StallReport(lead.group, lead, report.complaint, report))
                    elif report.complaint["fatal"]:
                        self._fail_family(report.group, report.error())
                    else:
                        self._tell([report.asker], {"type": "report", "text": report.describe()})

    def set_silent(self, rank: int, how: str | None) -> None:
        """Silence is no verdict: a rank that speaks again is back, though calls that failed stay failed."""
        with self._acting():
            if how is None:
                del self.silent[rank]
            else:
                self.silent[rank] = how
            self._tell_all({"type": "silent", "process": vars(self._processes[rank]), "how": how})

    def note_outage(self, seconds: float) -> None:
        """The network is back after that long, but TCP may not send again for as long once more."""
        with self._acting():
            if (ends := time.monotonic() + seconds) > self._outage_ends + 0.5:  # many ranks report one
                self._outage_ends = ends
                self._tell_all({"type": "outage", "seconds": seconds})

    def lose(self, rank: int, how: str) -> None:
        with self._acting():
            self._on_exit(self._processes[rank], {"how": how, "finished": False, "completed": None})

    def serves_others(self) -> bool:
        """Whether some group can go on without rank 0's process."""
        with self._acting():
            return any(
                all(entry.process.rank != 0 for entry in group.entries.values())
                for group in self._all_groups()
                if group.formed and group.present()
            )

    def _all_groups(self) -> list[GroupState]:
        return [group for generations in self._groups.values() for group in generations]

    def _tell(self, entries: Iterable[Registration], message: Message) -> None:
        for entry in entries:
            if outlet := self._outlets.get(entry.process.rank):
                outlet({**message, "member": entry.member})

    def _tell_all(self, message: Message) -> None:
        for outlet in list(self._outlets.values()):
            outlet(message)

    def _fail(self, group: GroupState, error: CollectiveError) -> None:
        if group.failure is None:
            group.failure = error
            self._tell(group.present(), {"type": "failed", "error": to_record(error)})

    def _fail_family(self, group: GroupState, error: CollectiveError) -> None:
        """So that a rank which shares no group with the one at fault still names it."""
        self._fail(group, error)
        if (family := group.family) is not None and family.failure is None:
            family.failure = group.failure or error
            for relative in self._all_groups():
                if relative.family is family:
                    self._fail(relative, family.failure)

    # Forming and leaving groups

    def _on_enter(self, process: Process, message: Message) -> None:
        generation, key, rank, size = message["generation"], message["key"], message["rank"], message["size"]
        generations = self._groups.setdefault((generation, key), [])
        group = next((group for group in generations if not group.is_over_for(rank)), None)
        if group is None:
            group = GroupState(generation, key, size)
            if (name := message.get("family")) is not None:
                group.family = self._families.setdefault((generation, name), Family())
                group.failure = group.family.failure
            generations.append(group)
        entry = Registration(
            process, message["member"], rank, size, message["transport"], message["where"], group
        )
        if error := self._misfit or group.conflict(entry):
            self._fail(group, error)
        if group.entries.setdefault(rank, entry) is entry:
            self._entries[process.rank, entry.member] = entry
        if group.failure is not None:
            self._tell([entry], {"type": "failed", "error": to_record(group.failure)})
        elif len(group.entries) == size:
            self._form(group)
        else:
            for departure in self.departures.values():
                self._doom_forming(group, [entry], departure)

    def _form(self, group: GroupState) -> None:
        group.formed = True
        members = [group.entries[rank].process for rank in range(group.size)]
        machines: dict[str, int] = {}
        news = {
            "type": "formed",
            "name": group.name,
            "processes": [process.rank for process in members],
            "hosts": [machines.setdefault(process.machine, len(machines)) for process in members],
        }
        for entry in group.present():
            address = entry.process.address
            if len(machines) == 1:
                address = "127.0.0.1"
            elif ipaddress.ip_address(address).is_loopback:
                address = self.outward_address or address
            self._tell([entry], {**news, "address": address})

    def _doom_forming(self, group: GroupState, entries: list[Registration], departure: _Departure) -> None:
        """Nobody knows which process would have taken a free rank, so this is a presumption."""
        crashed_since_reset = not departure.finished and departure.generation >= group.generation
        if crashed_since_reset or group.size == self.world_size:
            error = PeerLostError(
                f"{departure.process.describe()} {departure.how}.", [departure.process.rank]
            )
            self._tell(entries, {"type": "doubt", "error": to_record(error)})

    def _on_leave(self, entry: Registration, message: Message) -> None:
        group = entry.group
        entry.left, entry.completed = True, message["completed"]
        del self._entries[entry.process.rank, entry.member]
        if not group.formed and group.failure is None:
            del group.entries[entry.rank]
        # A failure is kept for the members that have yet to arrive and hear of it.
        if not group.present() and (group.failure is None or len(group.entries) >= group.size):
            self._forget(group)

    def _forget(self, group: GroupState) -> None:
        generations = self._groups.get((group.generation, group.key), [])
        if group in generations:
            generations.remove(group)
            if not generations:
                del self._groups[group.generation, group.key]

    # Calls

    def _on_join(self, entry: Registration, message: Message) -> None:
        if entry.group.failure is not None:  # this member has yet to hear, and would match those that gave up
            return
        record = CallRecord(
            entry.rank,
            message["call"],
            message["key"],
            message["signature"],
            message["where"],
            message["blob"],
        )
        if (verdict := entry.group.matcher.add(record)) is None:
            return
        records, error = verdict
        payloads = [record.payload for record in records]
        if all(payload == payloads[0] for payload in payloads):
            del payloads[1:]  # the usual case, which keeps the traffic linear in the group's size
        news = {
            "type": "match",
            "error": error and to_record(error),
            "sizes": [len(payload) for payload in payloads],
            "blob": b"".join(payloads),
        }
        for record in reversed(records):  # rank 0 last: once awake, it competes with this thread for the GIL
            self._tell([entry.group.entries[record.rank]], {**news, "call": record.call})

    def _on_invite(self, entry: Registration, message: Message) -> None:
        self._tell([entry.group.entries[rank] for rank in message["ranks"]], message)

    def _on_turn(self, entry: Registration, message: Message) -> None:
        """Once all its members are ready, a call gets the next place in one order for all groups."""
        group = entry.group
        group.awaiting_turn += 1
        if group.awaiting_turn == group.size:
            group.awaiting_turn = 0
            self._tell(group.present(), {"type": "turn", "turn": next(self._turns)})

    def _on_withdraw(self, entry: Registration, message: Message) -> None:
        if entry.group.matcher.withdraw(entry.rank, message["key"], message["call"]):
            self._tell([entry], {"type": "withdrawn", "call": message["call"]})

    def _on_post(self, process: Process, message: Message) -> None:
        self.mailbox.deliver(message["topic"], process.rank, bytes(message["blob"]))

    def _on_store(self, process: Process, message: Message) -> None:
        def reply(answer: Message) -> None:
            if outlet := self._outlets.get(process.rank):
                outlet(answer)

        self._store.serve(message, reply)

    # Status

    def _on_beat(self, process: Process, message: Message) -> None:
        self._census.note_beat(process.rank, message["totals"])

    def _on_census(self, process: Process, message: Message) -> None:
        self._census.ask(process.rank)

    def _on_present(self, process: Process, message: Message) -> None:
        self._census.note_answer(process.rank, message["facts"])

    # Bad news

    def _on_fail(self, entry: Registration, message: Message) -> None:
        self._fail_family(entry.group, from_record(message["error"]))

    def _on_waiting(self, entry: Registration, message: Message) -> None:
        if (family := entry.group.family) is not None:
            family.waited_in[entry.process.rank] = entry
            family.waits[entry.process.rank], self._unsearched[family] = Wait(*message["wait"]), entry.group

    def _on_gave_up(self, entry: Registration, message: Message) -> None:
        if entry.group.is_news(message["step"], message["completed"]):
            self._tell(entry.group.present(), {**message, "rank": entry.rank})

    def _on_overdue(self, entry: Registration, message: Message) -> None:
        group, fatal = entry.group, message["fatal"]
        if (group, fatal) in self._stalls or group.failure is not None:
            return
        if not fatal:
            if group.reported >= message["completed"]:
                return
            group.reported = message["completed"]
        self._probe(StallReport(group, entry, message))

    def _probe(self, report: StallReport) -> None:
        fatal = report.complaint["fatal"]
        self._stalls[report.group, fatal] = report
        self._tell(report.group.present(), {"type": "probe", "fatal": fatal})
        self.flush()
        report.allow_time()

    def _on_answer(self, entry: Registration, message: Message) -> None:
        if report := self._stalls.get((entry.group, message["fatal"])):
            report.answers[entry.rank] = message
            report.allow_time()
            if report.is_over():
                self.tick()

    def _on_abort(self, process: Process, message: Message) -> None:
        if self._aborts.setdefault(message["generation"], message) is message:
            self._tell_all(message)

    def _on_reset(self, process: Process, message: Message) -> None:
        self._generations[process.rank] += 1
        reason = message["why"]
        self._retire(
            process,
            message["completed"],
            lambda who, rank: CollectiveAbortedError(f"{who} {reason}.", [rank], reason, message["cause"]),
        )
        oldest = min(self._generations[rank] for rank in self._outlets)
        for group in self._all_groups():
            if group.generation < oldest:
                self._forget(group)

    def _on_exit(self, process: Process, message: Message) -> None:
        if process.rank in self.departures:
            return
        how = message["how"]
        departure = _Departure(process, how, message["finished"], self._generations[process.rank])
        self.departures[process.rank] = departure
        del self._outlets[process.rank]
        self._census.pace.forget(process.rank)
        if process.rank == 0:
            self._tell_all({"type": "farewell", "how": how})
        self._retire(process, message["completed"], lambda who, rank: PeerLostError(f"{who} {how}.", [rank]))
        for group in self._all_groups():
            if not group.formed:
                self._doom_forming(group, group.present(), departure)

    def _retire(
        self,
        process: Process,
        completed: dict[str, int] | None,
        make_error: Callable[[str, int], CollectiveError],
    ) -> None:
        """Tell its partners that the process takes no part in calls beyond those that it completed."""
        for group in self._all_groups():
            for entry in [entry for entry in group.entries.values() if entry.process is process]:
                count = -1 if completed is None else completed.get(str(entry.member), entry.completed)
                error = make_error(process.describe(group.known_as(entry.rank)), group.known_as(entry.rank))
                if not entry.left:
                    entry.left, entry.completed = True, count
                    del self._entries[process.rank, entry.member]
                if not group.formed and group.failure is None:
                    self._fail(group, error)
                if count < group.ends_after:  # only if it is news, or N ranks that leave would send N²
                    group.ends_after = count
                    news = {"type": "gone", "rank": entry.rank, "completed": count, "step": None}
                    self._tell(group.present(), {**news, "error": to_record(error)})
