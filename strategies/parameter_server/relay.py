"""Calls that need every asynchronous worker. They go through the first server, and so need no other link."""

import itertools
from typing import Any

import torch
from torch import Tensor

from torchdist.callsite import user_line
from torchdist.collectives.calls import Operation, OrderingToken
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.group import Group, Key, check_timeout
from torchdist.collectives.operations import as_bytes
from torchdist.collectives.transports.base import combine
from torchdist.memory import undo
from torchdist.strategies.parameter_server.servers import Servers


def _to_bytes(data: bytes | bytearray) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class _Relay:
    """One call's transports, and their transport."""

    def __init__(
        self, servers: Servers, size: int, number: int, signature: str, seconds: float | None
    ) -> None:
        self.rank, self.size = servers.rank, size
        self._servers, self._signature, self._seconds = servers, signature, seconds
        self._numbers = ((number, part) for part in itertools.count())

    def share(self, data: Tensor) -> list[Tensor]:
        """Every rank's bytes."""
        call = {"number": next(self._numbers), "signature": self._signature, "where": user_line()}
        everyones: list[Tensor] = self._servers.call(0, "meet", self._seconds, **call, data=data)
        return everyones

    def to(self, device: torch.device) -> "_Relay":
        return self

    def is_direct(self, device: torch.device) -> bool:
        return False

    def await_gpu(self) -> None:
        """Copies to and from the host have waited already."""

    def all_reduce(self, source: Tensor, result: Tensor, op: str) -> None:
        result.copy_(combine([part.view(source.dtype) for part in self.share(as_bytes(source))], op))

    def all_gather(self, pieces: list[Tensor]) -> None:
        for rank, (piece, part) in enumerate(zip(pieces, self.share(pieces[self.rank]), strict=True)):
            if rank != self.rank:
                piece.copy_(part)

    def all_to_all(self, source: Tensor, result: Tensor, sizes: list[list[int]]) -> None:
        parts = [part.split(row)[self.rank] for part, row in zip(self.share(source), sizes, strict=True)]
        result.copy_(torch.cat(parts))


class _RelayedGroup(Group):
    def __init__(self, servers: Servers, size: int) -> None:
        self.key, self.size, self.rank = "workers", size, servers.rank
        self._key, self._transport = repr(self.key), "auto"
        self._on_tensor_call, self._refusal, self._step = None, None, None
        self._servers, self._numbers = servers, itertools.count()

    def _call(
        self,
        operation: Operation,
        async_op: bool = False,
        key: Key | None = None,
        timeout: float | None = None,
        order: OrderingToken | None = None,
    ) -> Any:
        if self._refusal is not None:
            raise RuntimeError(f"{operation.signature} needs every rank, but {self._refusal}")
        if async_op or key is not None or order is not None:
            raise ValueError(
                "Asynchronous workers' calls take no async_op, key or order. Use consistency='sync'."
            )
        undo.forbid("it had met the other workers")
        seconds = None if timeout is None else check_timeout(timeout)
        relay: Any = _Relay(self._servers, self.size, next(self._numbers), operation.signature, seconds)
        payloads = relay.share(_to_bytes(operation.payload))
        result = operation.run([bytearray(payload.numpy()) for payload in payloads], relay)
        if isinstance(result, BaseException):
            raise result
        return result


class RelayedCommunicator(Communicator):
    def __init__(self, servers: Servers, size: int) -> None:
        super().__init__(_RelayedGroup(servers, size))

    def fail(self, what: str, error: BaseException) -> None:
        """The others learn of it from the next call, or from this worker's end."""
