"""Communicators with no connection of their own: one that a server relays for, and a rank on its own."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from torchdist.collectives.calls import Operation
from torchdist.collectives.communicator import Communicator, Options
from torchdist.collectives.peers import check_timeout
from torchdist.collectives.transports.base import combine
from torchdist.raw import as_bytes, from_bytes

# Gives every rank's bytes, from this one's. It takes the numbers of the call and of the transfer within it,
# the call's signature, and its timeout if it has its own.
Share = Callable[[tuple[int, int], str, float | None, Tensor], list[Tensor]]


class _Relay:
    """Stands for one call's `Transports`, and for its transport. Every rank gets all that is sent."""

    is_networked = False

    def __init__(self, rank: int, size: int, share: Callable[[Tensor], list[Tensor]]) -> None:
        self.rank, self.size, self.share = rank, size, share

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


class Relayed(Communicator):
    """Makes each call through a server, for asynchronous workers, which share no connection."""

    def __init__(self, size: int, rank: int, share: Share) -> None:
        super().__init__("workers", size, rank)
        self._share_bytes, self._numbers = share, itertools.count()

    def call(self, operation: Operation, async_op: bool = False, **options: Unpack[Options]) -> Any:
        self.check_allowed(operation.signature)
        if async_op or options.get("key") is not None or options.get("order") is not None:
            raise ValueError(
                "Asynchronous workers' calls take no async_op, key or order. Use consistency='sync'."
            )
        seconds = None if (timeout := options.get("timeout")) is None else check_timeout(timeout)
        number, parts = next(self._numbers), itertools.count()
        relay: Any = _Relay(
            self.rank,
            self.size,
            lambda data: self._share_bytes((number, next(parts)), operation.signature, seconds, data),
        )
        payloads = relay.share(from_bytes(operation.payload))
        result = operation.run([bytearray(payload.numpy()) for payload in payloads], relay)
        if isinstance(result, BaseException):
            raise result
        return result


class Alone(Relayed):
    """One rank, outside any job. Its tensors may be on any device, and are never read."""

    def __init__(self) -> None:
        super().__init__(1, 0, lambda number, signature, seconds, data: [data])

    def all_reduce(self, tensor: Tensor, op: str, name: str) -> Tensor:
        return tensor.clone()

    def all_gather(self, tensor: Tensor, name: str, note: int | None = None) -> tuple[Tensor, list[int]]:
        return tensor.clone(), [len(tensor) if note is None else note]

    def exchange(
        self, data: Tensor, sizes: list[int], note: Any, name: str, into: Tensor | None = None
    ) -> tuple[Tensor, list[Any]]:
        return data if into is None or not len(data) else into[: len(data)].copy_(data), [note]

    def gather_values(self, value: Any, name: str) -> list[Any]:
        return [value]
