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
from torchdist.collectives.control.wire import Message, split

Send = Callable[[Message], None]

_GLANCE_SECONDS = 0.1
_KEYS_AT_ONCE = 128  # gloo's addresses grow with the group, and the monitor serves nobody else meanwhile


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


class StoreServer:
    """The monitor's end. A request is put aside until the keys that it awaits have been set."""

    def __init__(self) -> None:
        self._store = dist.HashStore()
        self._waiting: dict[str, list[tuple[Message, Send]]] = {}

    def serve(self, request: Message, reply: Send) -> None:
        method, arguments, store = request["method"], request["arguments"], self._store
        if request["awaits"] and not store.check(keys := arguments[0]):
            # The last, since ranks tend to come in order.
            missing = next(key for key in reversed(keys) if not store.check([key]))
            self._waiting.setdefault(missing, []).append((request, reply))
            return
        answer = {"type": "stored", "ticket": request["ticket"]}
        try:
            reply({**answer, **self._perform(method, arguments, bytes(request.get("blob", b"")))})
        except (RuntimeError, ValueError) as error:  # as when adding to what is no number
            reply({**answer, "error": str(error)})
        if method in ("set", "add", "compare_set"):
            for waiter in self._waiting.pop(arguments[0], ()):
                self.serve(*waiter)

    def _perform(self, method: str, arguments: list[Any], value: bytes) -> Message:
        store: Any = self._store
        if method == "multi_get":
            values = store.multi_get(*arguments)
            return {"result": list(map(len, values)), "blob": b"".join(values)}
        if method == "set":
            return {"result": store.set(*arguments, value)}
        if method == "compare_set":
            key, length = arguments
            return {"blob": store.compare_set(key, value[:length], value[length:])}
        return {"result": getattr(store, method)(*arguments)}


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

    def _ask(
        self, method: str, *arguments: Any, value: bytes = b"", awaits: bool = False, seconds: float = 0
    ) -> Message:
        """A request that `awaits` is answered once the keys in its first argument have been set."""
        ticket, seconds = next(self._tickets), seconds or self._seconds
        self._answers[ticket] = answers = queue.Queue[Message]()
        deadline, request = clock.now() + seconds, {"method": method, "arguments": arguments}
        try:
            if self.why_closed is None:
                self._send({"type": "store", "ticket": ticket, "awaits": awaits, "blob": value, **request})
            while self.why_closed is None and clock.now() < deadline:
                with contextlib.suppress(queue.Empty):
                    if "error" in (answer := answers.get(timeout=_GLANCE_SECONDS)):
                        raise dist.DistStoreError(answer["error"])
                    return answer
        finally:
            del self._answers[ticket]
        trouble = self.why_closed or f"it timed out after {seconds:g} s"
        raise dist.DistStoreError(f"The job's store did not answer {method}{arguments!r:.200}: {trouble}.")

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, value=_as_bytes(value))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        expected, desired = _as_bytes(expected_value), _as_bytes(desired_value)
        return bytes(self._ask("compare_set", key, len(expected), value=expected + desired)["blob"])

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, value)["result"])

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: list[str]) -> list[bytes]:
        batches = (keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE))
        answers = (self._ask("multi_get", batch, awaits=True) for batch in batches)
        return [value for answer in answers for value in split(bytes(answer["blob"]), answer["result"])]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._ask("check", keys, awaits=True, seconds=timeout.total_seconds() if timeout else 0)

    def check(self, keys: list[str]) -> bool:
        return bool(self._ask("check", keys)["result"])

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete_key", key)["result"])

    def num_keys(self) -> int:
        return int(self._ask("num_keys")["result"])

    def clone(self) -> "StoreClient":
        return self

    deleteKey, getNumKeys = delete_key, num_keys  # torch's C++ side asks for these by its own names
