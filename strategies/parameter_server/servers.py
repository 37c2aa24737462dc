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
from torchdist.errors import CheckpointError, CollectiveError
from torchdist.memory import undo
from torchdist.strategies.parameter_server.rpc.base import Caller, from_fault, placement
from torchdist.strategies.parameter_server.server.state import TASK, Tag

_FAREWELL_SECONDS = 2.0


class Servers:
    """One worker's connections to all the servers."""

    def __init__(
        self, caller: Caller, count: int, rank: int, ranks: int, incarnation: str, timeout: float
    ) -> None:
        """With a `count` of 0, the one server is central storage in the chief."""
        self.count, self.is_central, self.timeout = max(count, 1), not count, timeout
        self.rank, self._ranks, self._incarnation = rank, ranks, incarnation
        self._caller: Caller | None = caller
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
            replies = self._caller.exchange(messages, seconds, paths)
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
        self.consistency: str | int = job["consistency"]
        self._histories = self.call_each("join", {server: {"job": job} for server in range(self.count)})
        together = {"key": "The servers", "value": list(self._histories.values())}
        for server, known in self.call_each("agree", dict.fromkeys(self._histories, together)).items():
            if known != together["value"]:
                raise CheckpointError(
                    f"Parameter server {server} holds state from a job whose other servers have lost theirs, "
                    "or have finished. Start all tasks again, with a new snapshot_dir if there is one."
                )

    def leave(self, failure: str | None) -> None:
        for server in self._histories:  # one at a time, so that a lost one keeps the news from no other
            with contextlib.suppress(CollectiveError, PermissionError):
                self.call(server, "leave", _FAREWELL_SECONDS, failure=failure)

    def close(self) -> None:
        with self.lock:
            caller, self._caller = self._caller, None
            if caller is not None:
                caller.close()
