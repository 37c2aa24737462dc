"""This process's view of the job: its members, and the news that concerns them all."""

import atexit
import itertools
import os
import queue
import socket
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch.distributed as dist

from torchdist import clock
from torchdist.collectives.control import census, forks
from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.large_store import StoreClient
from torchdist.collectives.control.mail import Mailbox
from torchdist.collectives.control.monitor import Monitor
from torchdist.collectives.control.wire import Message
from torchdist.errors import CollectiveAbortedError, CollectiveError, PeerLostError

DEFAULT_TIMEOUT = 1800.0
_RESET = "called td.reset(), which every process must do before the next call"


class Participant(Protocol):
    """A group's member, as the job needs it."""

    number: int
    completed: int

    def receive(self, message: Message) -> None: ...
    def wake(self) -> None: ...
    def await_gpu(self) -> None: ...
    def close(self, error: CollectiveError) -> None: ...


def this_process(rank: int, node_rank: int | None = None) -> Process:
    # Shared memory is opened through /proc, so containers count as hosts of their own.
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    except OSError:
        kernel, spaces = "", []
    host = socket.gethostname()
    return Process(rank, host, os.getpid(), f"{host} {kernel} {spaces} {node_rank}", "127.0.0.1")


def without_node_rank(machine: str) -> str:
    """The same machine, as `this_process` names it when it is given no `node_rank`."""
    return f"{machine.rpartition(' ')[0]} None"


class Job:
    """Passes news between the monitor and this process's members. `reset` starts a new generation."""

    def __init__(
        self,
        process: Process,
        chief: Process,
        store: dist.Store | None,
        timeout: float,
        send: Callable[[Message], None],
    ) -> None:
        """Without a `store` it uses the monitor's."""
        forks.protect_children()
        self.process, self.chief, self.timeout, self.send = process, chief, timeout, send
        self._monitors_store = StoreClient(send, max(timeout, 30))
        self.store = self._monitors_store if store is None else store
        self.generation = 0
        self.aborts: dict[int, CollectiveAbortedError] = {}
        self.silent: dict[int, tuple[Process, str]] = {}
        self.troubled = False  # whether anything has failed in this generation
        self.has_lost_chief = False  # for certain, and not only to silence
        self.alone = False  # whether this is the only process
        self.turns: dict[int, int] = {}  # by member: its call's place in the monitor's order of launches
        self.mailbox: Mailbox | None = None  # rank 0's
        self.lock = threading.RLock()
        self._members: dict[int, Participant] = {}
        self._numbers = itertools.count()
        self._census_askers: set[queue.Queue[Message]] = set()
        self._dropped: deque[Participant] = deque()

    @classmethod
    def hosting(cls, monitor: Monitor, process: Process, store: dist.Store | None, timeout: float) -> "Job":
        job = cls(process, process, store, timeout, lambda message: monitor.handle(process.rank, message))
        job.alone, job.mailbox = monitor.world_size == 1, monitor.mailbox
        monitor.admit(process, job.receive)
        return job

    def enrol(self, member: Participant) -> None:
        member.number = next(self._numbers)
        self._members[member.number] = member

    def drop(self, member: Participant) -> None:
        """Safe in a finalizer, which may run in the middle of anything; `sweep` does the work."""
        self._dropped.append(member)

    def sweep(self) -> None:
        with self.lock:
            while self._dropped:
                member = self._dropped.popleft()
                member.await_gpu()
                if self._members.pop(member.number, None) is not None:
                    self.send({"type": "leave", "member": member.number, "completed": member.completed})
                    member.close(CollectiveError("This group was closed."))

    def receive(self, message: Message) -> None:
        if "member" in message:
            if member := self._members.get(message["member"]):
                member.receive(message)
            return
        if message["type"] == "roll_call":
            return self.send({"type": "present", "facts": census.whereabouts()})
        if message["type"] == "census":
            for asker in self._census_askers.copy():
                asker.put(message)
            return
        if message["type"] == "stored":
            return self._monitors_store.receive(message)
        if message["type"] == "abort":
            self._note_abort(message)
        elif message["type"] == "outage":
            clock.hold(message["seconds"])
        elif message["how"] is None:
            self.silent.pop(message["process"]["rank"], None)
        else:
            self.silent[message["process"]["rank"]] = Process(**message["process"]), message["how"]
            if message.get("has_gone"):
                self.has_lost_chief = True
                self._monitors_store.why_closed = f"{self.chief.describe()} {message['how']}"
        for member in list(self._members.values()):
            member.wake()

    def take_census(self, seconds: float) -> Message | None:
        """What every rank is doing. None if rank 0 does not answer in that time."""
        self._census_askers.add(answers := queue.Queue[Message]())
        self.send({"type": "census"})
        try:
            return answers.get(timeout=seconds)
        except queue.Empty:
            return None
        finally:
            self._census_askers.remove(answers)

    def post(self, topic: str, note: bytes) -> None:
        """Send it to rank 0's mailbox, without waiting."""
        self.send({"type": "post", "topic": topic, "blob": note})

    def silence_among(self, processes: list[int] | None) -> PeerLostError | None:
        """Rank 0 concerns every group, since without its monitor no fault could be named."""
        for rank, (process, how) in list(self.silent.items()):
            if processes is None or rank == 0 or rank in processes:
                culprit = processes.index(rank) if processes and rank in processes else rank
                return PeerLostError(f"{process.describe(culprit)} {how}.", [culprit])
        return None

    def _note_abort(self, message: Message) -> None:
        reason, rank = message["reason"], message["rank"]
        error = CollectiveAbortedError(
            f"Collectives were aborted by rank {rank}: {reason}. Call td.reset() in every process to go on.",
            [rank],
            reason,
            message["cause"],
        )
        self.aborts.setdefault(message["generation"], error)
        self.troubled |= message["generation"] == self.generation

    def abort(self, reason: str, cause: str = "") -> None:
        message = {
            "type": "abort",
            "generation": self.generation,
            "reason": reason,
            "cause": cause,
            "rank": self.process.rank,
        }
        self.receive(message)
        self.send(message)

    def reset(self, why: str = _RESET, cause: str = "") -> None:
        with self.lock:
            # Threads may each call reset after one failure; the second must not undo the first's new work.
            if self.alone and not self.troubled:
                return
            reason = "td.reset() was called while this call was in flight"
            self._end_generation(
                {"type": "reset", "why": why, "cause": cause},
                CollectiveAbortedError(f"{reason}.", [], reason),
            )
            self.aborts.pop(self.generation - 1, None)

    def leave(self, how: str, finished: bool) -> None:
        with self.lock:
            farewell = {"type": "exit", "how": how, "finished": finished}
            self._end_generation(
                farewell, CollectiveAbortedError("This process is leaving the job.", [], how)
            )
            self._monitors_store.why_closed = "this process has left the job"

    def _end_generation(self, news: Message, error: CollectiveError) -> None:
        # First, while news still reaches them: the peers count on the transfers of every completed call.
        for member in list(self._members.values()):
            member.await_gpu()
        members, self._members = self._members, {}
        self.send(
            {**news, "completed": {str(number): member.completed for number, member in members.items()}}
        )
        for member in members.values():
            member.close(error)
        self.generation += 1
        self.troubled = self.generation in self.aborts


_current: Job | None = None
_switching = threading.RLock()
_inherited: list[Job] = []


def current() -> Job:
    """The job that this process has joined, or else a job of its own threads."""
    global _current
    if _current is None:
        with _switching:
            if _current is None:
                atexit.unregister(_leave_at_exit)
                atexit.register(_leave_at_exit)
                _current = Job.hosting(Monitor(1), this_process(0), dist.HashStore(), DEFAULT_TIMEOUT)
    return _current


def switch(job: Job | None) -> None:
    """Make `job` current. Existing groups move to it at their next call."""
    global _current
    with _switching:
        _leave_at_exit()
        _current = job


def _leave_at_exit() -> None:
    # A thread that is still inside gloo when the interpreter shuts down would crash it.
    if _current is not None and _current.alone:
        _current.leave("finished", True)


def _disown_after_fork() -> None:
    global _current, _switching
    if _current is not None:
        _inherited.append(_current)  # gloo's destructors would wait for threads that did not survive the fork
    _current, _switching = None, threading.RLock()


os.register_at_fork(after_in_child=_disown_after_fork)


def abort(reason: str) -> None:
    """Fail every collective call of the job, now and until `reset`. Safe from any thread."""
    current().abort(str(reason)[:2000])


def reset() -> None:
    """Make collectives usable again. Every process must call it; it does not wait for them."""
    current().reset()
