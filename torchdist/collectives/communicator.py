"""The collectives that the rest of torchdist uses. `td.Group` is the public face of the same object.

Each call has a name, which is what the user called: it must match on every rank, and errors quote it.
Unlike the public calls, these never make the host wait for a GPU.
"""

import functools
import json
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, TypeVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from torchdist.collectives import codec, operations
from torchdist.collectives.calls import Operation, OrderingToken
from torchdist.collectives.matching import Payload
from torchdist.collectives.transfers import Transfers
from torchdist.collectives.transports.selection import Transports
from torchdist.raw import from_bytes, memory_of

T = TypeVar("T")
Key = str | int


class Options(TypedDict, total=False):
    """What every call of a `td.Group` takes."""

    key: Key | None
    timeout: float | None
    order: OrderingToken | None


class Communicator(ABC):
    """Some ranks that make the same calls in the same order. A subclass supplies `call`."""

    transport = "auto"
    is_elastic = False  # whether `size` and `rank` may change

    def __init__(self, key: Key, size: int, rank: int) -> None:
        self.key, self.size, self.rank = key, size, rank
        self.members: Sequence[int] = range(size)  # their ranks in the job
        self.refusal: str | None = None  # why no call may be made now, as inside strategy.local()

    @abstractmethod
    def call(self, operation: Operation, async_op: bool = False, **options: Unpack[Options]) -> Any:
        """Run it once every rank has made the same call. With `async_op` it returns a `Handle`."""

    @property
    def is_plural(self) -> bool:
        """Whether there are other ranks, or may be later. What is set up once goes by this, not by `size`."""
        return self.size > 1 or self.is_elastic

    @property
    def is_alone(self) -> bool:
        """Whether there is no other rank to make a call with, at least for now."""
        return self.size == 1 or self.refusal is not None

    def check_allowed(self, what: str) -> None:
        if self.refusal is not None:
            raise RuntimeError(f"{what} needs every rank, but {self.refusal}")

    # Agreeing

    def barrier(self, name: str) -> None:
        if self.size > 1:
            self.call(Operation(name, b"", lambda payloads, transports: None))

    def agree(self, name: str, flags: int) -> int:
        """A barrier that returns the bitwise or of the ranks' flags, which fit in one byte."""
        if self.size > 1:
            everyones = self.call(Operation(name, bytes([flags]), lambda payloads, _: b"".join(payloads)))
            flags = functools.reduce(operator.or_, set(everyones))
        return flags

    def transfer(
        self, name: str, work: Callable[[Transfers, list[Payload] | None], T], report: bytes = b""
    ) -> T:
        """One call in which `work` makes any number of transfers, with no further check of the ranks.

        It is given every rank's report only if they differ, so the usual step needs nothing from each rank.
        """

        def run(payloads: list[Payload], transports: Transports) -> T:
            return work(Transfers(transports), None if payloads.count(report) == self.size else payloads)

        result: T = self.call(Operation(name, report, run))
        return result

    # Tensors

    def all_reduce(self, tensor: Tensor, op: str, name: str) -> Tensor:
        result: Tensor = self.call(operations.all_reduce(tensor, op, self.size, name=name))
        return result

    def all_gather(self, tensor: Tensor, name: str, note: int | None = None) -> tuple[Tensor, list[int]]:
        """The concatenation, and each rank's `note` (by default its rows), which needs no wait for a GPU."""
        result: tuple[Tensor, list[int]] = self.call(operations.all_gather(tensor, self.size, name, note))
        return result

    def all_gather_number(
        self, number: float | Tensor, flag: bool, device: torch.device, name: str
    ) -> tuple[list[float] | Tensor, list[bool]]:
        """Every rank's number and flag. The numbers are on the device if any rank's was a tensor."""
        result: tuple[Any, list[bool]] = self.call(operations.all_gather_number(number, flag, device, name))
        return result

    def broadcast(self, tensor: Tensor, name: str) -> Tensor:
        result: Tensor = self.call(operations.broadcast(tensor, 0, self.rank, self.size, name))
        return result

    def broadcast_in_place(self, tensors: Sequence[Tensor], name: str) -> None:
        """From rank 0. The caller has checked that the ranks' tensors are alike."""
        self.transfer(name, lambda transfers, _: transfers.broadcast(tensors))

    def all_to_all(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        result: list[Tensor] = self.call(operations.all_to_all(tensors, self.size, name))
        return result

    def scatter(self, parts: Sequence[Tensor], name: str) -> Tensor:
        """The chief's part for this rank. Parts are small and on the CPU, and the other ranks' are empty."""
        result: Tensor = self.call(operations.all_to_all(parts, self.size, name, are_messages=True))[0]
        return result

    def exchange(
        self, data: Tensor, sizes: list[int], note: Any, name: str, into: Tensor | None = None
    ) -> tuple[Tensor, list[Any]]:
        """Send each rank the next `sizes[rank]` rows, and all of them a short note.

        Returns the rows that came, end to end, which fill the start of `into` if it is given; and the notes.
        """
        is_large = self.size > operations.FEW_MEMBERS

        def run(payloads: list[Payload], transports: Transports) -> tuple[Tensor, list[Any]]:
            if is_large:
                copies = self.size if payloads.count(payloads[0]) == self.size else 1
                heard = [json.loads(each) for each in payloads[: self.size // copies]] * copies
                return operations.exchange_unannounced(data, sizes, transports, into=into)[0], heard
            everyones, notes = zip(*map(json.loads, payloads), strict=True)
            return operations.exchange(data, list(everyones), transports, into)[0], list(notes)

        result: tuple[Tensor, list[Any]] = self.call(
            Operation(name, json.dumps(note if is_large else [sizes, note]).encode(), run)
        )
        return result

    # Python values

    def gather_values(self, value: Any, name: str) -> list[Any]:
        """Every rank's value, by rank."""
        return [codec.decode(data) for data in self._share(codec.encode(value), name, self.size)]

    def gather_bytes(self, data: bytes, name: str) -> list[bytes]:
        return [bytes(each) for each in self._share(data, name, self.size)]

    def broadcast_value(self, value: Any, name: str, source: int = 0) -> Any:
        """The source's value. If that cannot be sent, every rank raises the TypeError."""
        data = b""
        if self.rank == source:
            try:
                data = codec.encode([value, None])
            except TypeError as error:
                data = codec.encode([None, str(error)])
        value, complaint = codec.decode(self._share(data, name, 1)[source])
        if complaint is not None:
            raise TypeError(complaint)
        return value

    def scatter_bytes(self, messages: Sequence[bytes], name: str) -> memoryview:
        """The chief's message for this rank. The others pass nothing."""
        tensors = [from_bytes(data) for data in messages or [b""] * self.size]
        return memory_of(self.scatter(tensors, name))

    def _share(self, data: bytes, name: str, senders: int) -> Sequence[Payload | memoryview]:
        inline = len(data) * senders <= operations.INLINE_BYTES

        def complete(payloads: list[Payload], transports: Transports) -> Sequence[Payload | memoryview]:
            sizes = [0 if payload[0] == ord("=") else int(payload) for payload in payloads]
            if not any(sizes):
                return [payload[1:] for payload in payloads]
            pieces = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
            pieces[self.rank] = from_bytes(b"" if inline else data)
            transports.to(torch.device("cpu")).all_gather(pieces)
            return [
                memory_of(piece) if len(piece) else payload[1:]
                for piece, payload in zip(pieces, payloads, strict=True)
            ]

        payload = b"=" + data if inline else b"%d" % len(data)
        result: Sequence[Payload | memoryview] = self.call(Operation(name, payload, complete))
        return result

    def fail(self, what: str, error: BaseException) -> None:  # noqa: B027 - optional
        """This rank is out of step with the others for good. If it can, it fails their calls now."""
