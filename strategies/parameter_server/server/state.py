"""All that a server must remember. Only `apply` changes it, so a journal of those calls restores it."""

import operator
import secrets
from typing import Any

import torch
from torch import Tensor

from torchdist.strategies.parameter_server.rpc.base import to_fault
from torchdist.strategies.parameter_server.server.weights import Weights

GLOBAL_STEP = "global_step"
TASK = "task"

# Names one update, so that it applies once: [source, its incarnation, a count], or [TASK, its id, a count,
# the lowest id that is unfinished].
Tag = list[Any]
Reply = dict[str, Any]  # has "result" or "fault"

# Journal format 1, which may never change, calls an incarnation "life", and an exchange "meeting".
# Each name in a snapshot, and the attribute that holds it:
_SNAPSHOT = {
    "history": "history", "job": "job", "seen": "seen", "done": "done", "declared": "declared",
    "notes": "notes", "variables": "variables", "clocks": "clocks", "meetings": "exchanges",
    "latest": "latest", "by_task": "by_task", "floor": "floor", "tasks_made": "tasks_made",
    "tasks": "tasks", "holders": "holders", "coordinator": "coordinator", "inboxes": "inboxes",
}  # fmt: skip
# Each record's name, and the method that applies it. Its arguments are stored under that method's keywords.
RECORDS = {
    "resume": "_resume", "join": "_join", "reopen": "_reopen", "finish": "_finish", "declare": "_declare",
    "note": "_note", "once": "_once", "make_variable": "_make_variable", "set_variable": "_set_variable",
    "step": "_step", "set_clock": "_set_clock", "hold_meeting": "_hold_exchange", "coordinate": "_coordinate",
    "schedule": "_schedule", "assign": "_assign", "complete": "_complete", "acknowledge": "_acknowledge",
    "make_pieces": "weights.make_pieces", "make_table": "weights.make_table", "write": "weights.write",
    "make_optimizer": "weights.make_optimizer", "write_state": "weights.write_state",
    "write_shared_state": "weights.write_shared_state", "clear_keys": "weights.keyed.clear",
    "write_keys": "weights.keyed.write", "evict": "weights.keyed.evict", "changes": "weights.keyed.changes",
}  # fmt: skip


class ServerState:
    """A server's variables, weights, tasks, and the replies that make each update apply once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device  # of the variables
        self.history = secrets.token_hex(8)  # tells workers whether this is the state that they knew
        self._start({})

    def _start(self, job: dict[str, Any]) -> None:
        self.job = job
        self.seen: set[int] = set()
        self.done: set[int] = set()
        self.declared: dict[str, Any] = {}
        self.notes: dict[str, Any] = {}
        self.variables: dict[str, list[Any]] = {}  # the value, and how often it has changed
        self.clocks: dict[int, int] = {}  # each worker's steps
        self.exchanges: dict[tuple[int, int], dict[str, Any]] = {}
        # By source: its last tag's incarnation and count, and the reply.
        self.latest: dict[str, list[Any]] = {}
        self.by_task: dict[int, dict[int, Reply]] = {}
        self.floor = self.tasks_made = 0
        self.tasks: dict[int, dict[str, Any]] = {}  # the unfinished ones
        self.holders: dict[int, tuple[int, str]] = {}  # by task: the rank that runs it, and its incarnation
        self.coordinator: str | None = None  # its incarnation
        self.inboxes: dict[int, dict[int, Any]] = {}  # for each of its ranks, outcomes by ticket
        self.weights = Weights()
        self._make_variable(GLOBAL_STEP, torch.zeros((), dtype=torch.int64, device="cpu"))

    def snapshot(self) -> dict[str, Any]:
        state = {key: getattr(self, attribute) for key, attribute in _SNAPSHOT.items()}
        return {**state, "weights": self.weights.snapshot()}

    def recall(self, tag: Tag) -> Reply | None:
        """The reply to an update that has been applied already."""
        source, incarnation, count = tag[:3]
        if source == TASK:
            return (
                {"result": None} if incarnation < self.floor else self.by_task.get(incarnation, {}).get(count)
            )
        known_incarnation, known_count, reply = self.latest.get(source, (None, 0, None))
        if incarnation != known_incarnation or count > known_count:
            return None
        return reply if count == known_count else {"result": None}

    def apply(self, change: str, arguments: dict[str, Any]) -> Any:
        return operator.attrgetter(RECORDS[change])(self)(**arguments)

    # The changes

    def _resume(self, weights: dict[str, Any], **state: Any) -> None:
        vars(self).update({attribute: state[key] for key, attribute in _SNAPSHOT.items()})
        self.weights.resume(weights)

    def _join(self, rank: int, job: dict[str, Any]) -> None:
        if job["life"] != self.job.get("life"):  # synchronous workers that start again are a new job
            self._start(job)
        if job.get("term") != self.job.get("term"):  # a new group of workers, under min_replicas
            self.seen, self.done = set(), set()
        self.job = job
        self.seen.add(rank)
        self.done.discard(rank)

    def _reopen(self) -> None:
        self.done.clear()

    def _finish(self, rank: int) -> None:
        self.done.add(rank)

    def _declare(self, key: str, form: Any, change: str, arguments: dict[str, Any]) -> None:
        self.apply(change, arguments)
        self.declared[key] = form

    def _note(self, key: str, value: Any) -> None:
        self.notes[key] = value

    def _once(self, tag: Tag, change: str, arguments: dict[str, Any]) -> Reply:
        try:
            reply = {"result": self.apply(change, arguments)}
        except Exception as error:  # it may have been applied in part, so it must not run again
            reply = {"fault": to_fault(error)}
        if tag[0] != TASK:
            self.latest[tag[0]] = [tag[1], tag[2], reply]
            return reply
        self.by_task.setdefault(tag[1], {})[tag[2]] = reply
        if tag[3] > self.floor:
            self.floor = tag[3]
            self.by_task = {task: replies for task, replies in self.by_task.items() if task >= self.floor}
        return reply

    def _make_variable(self, key: str, value: Tensor) -> None:
        self.variables[key] = [value.to(self._device), 0]

    def _set_variable(self, key: str, value: Tensor, adds: bool) -> Tensor:
        old, version = self.variables[key]
        new: Tensor = old + value.to(old.device) if adds else value.to(old.device)
        self.variables[key] = [new, version + 1]
        return new

    def _step(self, worker: int, edits: dict[str, Tensor], counts: bool, **update: Any) -> Any:
        self.weights.write(edits)
        changes = self.weights.step(**update)
        if counts:
            self._set_variable(GLOBAL_STEP, torch.ones((), dtype=torch.int64, device="cpu"), True)
            self._set_clock(worker, self.clocks.get(worker, 0) + 1)
        return changes

    def _set_clock(self, worker: int, steps: int) -> None:
        self.clocks[worker] = steps

    def _hold_exchange(self, number: tuple[int, int], meeting: dict[str, Any]) -> None:
        """All have the earlier ones' results. Those from before training stay, for restarted workers."""
        self.exchanges = {key: held for key, held in self.exchanges.items() if held["is_set_up"]}
        self.exchanges[number] = meeting

    def _coordinate(self, life: str, ranks: int) -> None:
        self.coordinator, self.tasks, self.holders = life, {}, {}
        self.inboxes = {rank: {} for rank in range(ranks)}

    def _schedule(self, task: dict[str, Any]) -> None:
        self.tasks[self.tasks_made] = task
        self.tasks_made += 1

    def _assign(self, task: int, rank: int, life: str) -> None:
        self.holders[task] = rank, life

    def _complete(self, task: int, outcome: Any) -> None:
        ticket = self.tasks.pop(task)["ticket"]
        self.holders.pop(task, None)
        for inbox in self.inboxes.values():
            inbox[ticket] = outcome

    def _acknowledge(self, rank: int, tickets: list[int]) -> None:
        for ticket in tickets:
            self.inboxes[rank].pop(ticket, None)
