"""A worker's calls to its servers, and the tags that make each update apply once."""

import collections
import contextlib
import copy
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from torchdist.callsite import user_line
from torchdist.checkpoint import preemption
from torchdist.errors import CheckpointError, CollectiveError, PeerLostError
from torchdist.memory import undo
from torchdist.strategies.parameter_server.rpc.base import Caller, from_fault, placement, server_lost
from torchdist.strategies.parameter_server.server.state import TASK, Tag

_FAREWELL_SECONDS = 2.0
# Calls that give first values, which a live job has no use for.
_FIRST_VALUES = ("declare", "write", "write_state", "write_shared_state", "clear_keys", "write_keys")


class Servers:
    """One worker's connections to all the servers."""

    def __init__(
        self, caller: Caller | None, count: int, rank: int, ranks: int, incarnation: str, timeout: float
    ) -> None:
        """With a `count` of 0, the one server is central storage in the chief."""
        self.count, self.is_central, self.timeout = max(count, 1), not count, timeout
        self.rank, self._ranks, self._incarnation = rank, ranks, incarnation
        self._caller = caller
        self.is_guest = False  # a joiner, in its set-up
        self._loss: Exception | None = None  # of a server
        self._pid = os.getpid()
        self._histories: dict[int, str] = {}
        self._counts = collections.Counter[str]()
        self.takes_restore = False  # whether this rank sends the servers what a restore has read
        self._task: tuple[int, int] | None = None
        self.lock = threading.RLock()  # held from making a tag to using it, so that tags arrive in order

    def placement(self, server: int) -> str:
        return "local" if self.is_central else placement(server)

    def twin(self) -> "Servers":
        """For a thread that waits for long."""
        assert self._caller is not None
        twin = copy.copy(self)
        twin._caller, twin.lock = self._caller.twin(), threading.RLock()
        return twin

    def call_each(
        self,
        call: str,
        arguments: Mapping[int, dict[str, Any]],
        into: Mapping[str, Tensor] | None = None,
        seconds: float | None = None,
    ) -> dict[int, Any]:
        """All at once. A result's "weights" may land in the tensors that `into` has under their keys."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                "A forked process, such as a loader's worker, cannot reach the parameter servers. Read the "
                "value in the loop, and pass it on."
            )
        if self.is_guest and call in _FIRST_VALUES:
            return dict.fromkeys(arguments)
        if self.is_guest:
            raise RuntimeError(
                "A joiner reaches the parameter servers only in checkpointer.run(), so its set-up cannot "
                "use a variable or a table. Move that into the function. The job goes on."
            )
        seconds, signals = seconds or self.timeout, preemption.watched()
        messages = {
            server: [
                call,
                self.rank,
                self._incarnation,
                self._ranks,
                self._histories.get(server),
                seconds,
                signals,
                each,
            ]
            for server, each in arguments.items()
        }
        paths = {f"/result/weights/{key}": tensor for key, tensor in (into or {}).items()}
        with self.lock:
            if self._caller is None:
                raise RuntimeError(
                    "This needs the parameter servers, but the strategy is closed. Close it later."
                )
            try:
                replies = self._caller.exchange(messages, seconds, paths)
            except PeerLostError as error:
                self._loss = PeerLostError(str(error))
                raise
        for server, reply in replies.items():
            if "fault" in reply:
                raise from_fault(reply["fault"], server)
        return {server: replies[server]["result"] for server in arguments}

    def call(self, server: int, call: str, seconds: float | None = None, /, **arguments: Any) -> Any:
        return self.call_each(call, {server: arguments}, seconds=seconds)[server]

    def declare(
        self, key: str, form: Any, change: str, arguments: Mapping[int, dict[str, Any] | None]
    ) -> None:
        """The chief's arguments make it on those servers. The other ranks wait for that."""
        self.call_each(
            "declare",
            {
                server: {
                    "key": key,
                    "form": form,
                    "change": change,
                    "arguments": each if self.rank == 0 else None,
                }
                for server, each in arguments.items()
            },
        )

    def share(self, number: tuple[int, int], signature: str, seconds: float | None, data: Tensor) -> Any:
        """Every rank's bytes, by way of the first server. `Relayed` makes collectives of it."""
        undo.forbid("it had made a call with the other workers")
        return self.call(
            0, "all_gather", seconds, number=number, signature=signature, where=user_line(), data=data
        )

    def tag(self, source: str) -> Tag:
        """The ranks that share a source must all ask, in the same order."""
        undo.forbid("an update had been sent to the servers")
        if self._task is None:
            self._counts[source] += 1
            return [source, self._incarnation, self._counts[source]]
        self._counts[TASK] += 1
        return [TASK, self._task[0], self._counts[TASK], self._task[1]]

    @contextlib.contextmanager
    def running(self, task: int, floor: int) -> Iterator[None]:
        """Updates are tagged by the task, so that they are the same ones on whichever worker repeats it."""
        self._task, self._counts[TASK] = (task, floor), 0
        try:
            yield
        finally:
            self._task = None

    def join(self, job: dict[str, Any]) -> None:
        self.job = job
        self._histories = self.call_each("join", {server: {"job": job} for server in range(self.count)})
        together = {"key": "The servers", "value": list(self._histories.values())}
        for server, known in self.call_each("agree", dict.fromkeys(self._histories, together)).items():
            if known != together["value"]:
                raise CheckpointError(
                    f"Parameter server {server} holds state from a job whose other servers have lost theirs, "
                    "or have finished. Start all tasks again, with a new snapshot_dir if there is one."
                )

    @property
    def consistency(self) -> str | int:
        found: str | int = self.job["consistency"]
        return found

    def await_admission(self, job: dict[str, Any]) -> None:
        self.job, self.is_guest = job, True

    def regroup(self, caller: Caller, rank: int, ranks: int, incarnation: str, term: int) -> None:
        """Join them again, as one of a new group of workers. They then refuse every earlier one."""
        # Until the new connection is up, the old one keeps them from taking the job for over.
        with self.lock, contextlib.ExitStack() as stack:
            if self._caller is not None:
                stack.callback(self._caller.close)
            self._caller, self.rank, self._ranks, self._incarnation = caller, rank, ranks, incarnation
            self.is_guest = False
            self._counts.clear()
            before = self._histories
            with contextlib.suppress(PeerLostError):
                if self._loss is None:
                    self.join({**self.job, "ranks": ranks, "term": term})
            for server in (each for each in before if before[each] != self._histories[each]):
                self._loss = server_lost(server, "was restarted, and has lost its state. Pass snapshot_dir.")
        if self._loss is not None:  # as an error that no new group is formed for
            raise RuntimeError(f"min_replicas outlasts workers, but not servers. {self._loss}")

    def leave(self, failure: str | None) -> None:
        for server in self._histories:  # one at a time, so that a lost one keeps the news from no other
            with contextlib.suppress(CollectiveError, PermissionError):
                self.call(server, "leave", _FAREWELL_SECONDS, failure=failure)

    def close(self) -> None:
        with self.lock:
            caller, self._caller = self._caller, None
            if caller is not None:
                caller.close()
