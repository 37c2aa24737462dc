"""A large job's store, which is reached over the monitor's connections.

torch's own keeps a socket for each rank in one process. So past `MOST_DIRECT_RANKS` the ranks use that only
to find the monitor, and gloo, NCCL and the default group exchange their addresses here.
"""

import contextlib
import itertools
import queue
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torchdist import clock
from torchdist.collectives.control.wire import Message

Send = Callable[[Message], None]

_GLANCE_SECONDS = 0.1


def _text(value: str | bytes) -> str:
    return (value.encode() if isinstance(value, str) else value).hex()


class StoreServer:
    """The monitor's end. A request is put aside until the keys that it awaits have been set."""

    def __init__(self) -> None:
        self._store = dist.HashStore()
        self._waiting: dict[str, list[tuple[Message, Send]]] = {}

    def serve(self, request: Message, reply: Send) -> None:
        while request["awaits"] and self._store.check(request["awaits"][-1:]):
            request["awaits"].pop()
        if request["awaits"]:
            self._waiting.setdefault(request["awaits"][-1], []).append((request, reply))
            return
        answer = {"type": "stored", "ticket": request["ticket"]}
        try:
            reply({**answer, "result": self._perform(request["method"], *request["arguments"])})
        except (RuntimeError, ValueError) as error:  # as when adding to what is no number
            reply({**answer, "error": str(error)})
        if request["method"] in ("set", "add", "compare_set"):
            for waiter in self._waiting.pop(request["arguments"][0], ()):
                self.serve(*waiter)

    def _perform(self, method: str, *arguments: Any) -> Any:
        store: Any = self._store
        if method == "multi_get":
            return [value.hex() for value in store.multi_get(*arguments)]
        if method in ("set", "compare_set"):
            found = getattr(store, method)(arguments[0], *map(bytes.fromhex, arguments[1:]))
            return (found or b"").hex()
        return getattr(store, method)(*arguments)


class StoreClient(dist.Store):
    """A rank's end. Any thread may use it, torch's own included."""

    def __init__(self, send: Send, seconds: float) -> None:
        super().__init__()
        self._send, self._seconds = send, seconds
        self._tickets = itertools.count()
        self._answers: dict[int, queue.Queue[Message]] = {}
        self.why_closed: str | None = None

    def receive(self, answer: Message) -> None:
        if (answers := self._answers.get(answer["ticket"])) is not None:
            answers.put(answer)

    def _ask(self, method: str, *arguments: Any, awaits: list[str] | None = None, seconds: float = 0) -> Any:
        ticket, seconds = next(self._tickets), seconds or self._seconds
        self._answers[ticket] = answers = queue.Queue[Message]()
        deadline, request = clock.now() + seconds, {"method": method, "arguments": arguments}
        try:
            if self.why_closed is None:
                self._send({"type": "store", "ticket": ticket, "awaits": list(awaits or ()), **request})
            while self.why_closed is None and clock.now() < deadline:
                with contextlib.suppress(queue.Empty):
                    if "error" in (answer := answers.get(timeout=_GLANCE_SECONDS)):
                        raise dist.DistStoreError(answer["error"])
                    return answer["result"]
        finally:
            del self._answers[ticket]
        trouble = self.why_closed or f"it timed out after {seconds:g} s"
        raise dist.DistStoreError(f"The job's store did not answer {method}{arguments!r:.200}: {trouble}.")

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, _text(value))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return bytes.fromhex(self._ask("compare_set", key, _text(expected_value), _text(desired_value)))

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, value))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return list(map(bytes.fromhex, self._ask("multi_get", keys, awaits=keys)))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._ask("check", keys, awaits=keys, seconds=timeout.total_seconds() if timeout else 0)

    def check(self, keys: list[str]) -> bool:
        return bool(self._ask("check", keys))

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete_key", key))

    def num_keys(self) -> int:
        return int(self._ask("num_keys"))

    def clone(self) -> "StoreClient":
        return self

    deleteKey, getNumKeys = delete_key, num_keys  # torch's C++ side asks for these by its own names
