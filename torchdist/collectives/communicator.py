"""A group as the rest of torchdist uses it: calls are named after what the user called.

Unlike the public calls, these never make the host wait for a GPU.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchdist.collectives import bulk, codec, operations
from torchdist.collectives.calls import Operation
from torchdist.collectives.failures import Loss
from torchdist.collectives.group import Group
from torchdist.collectives.matching import Payload
from torchdist.collectives.ordering import Background
from torchdist.collectives.transports.selection import Transports
from torchdist.errors import CollectiveMismatchError

T = TypeVar("T")


class Communicator:
    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size

    @property
    def refusing(self) -> bool:
        return self.group._refusal is not None

    def refuse(self, why: str | None) -> str | None:
        """Make every call raise, or with None allow them again. Returns the setting before."""
        before, self.group._refusal = self.group._refusal, why
        return before

    def check_allowed(self, what: str) -> None:
        if self.group._refusal is not None:
            raise RuntimeError(f"{what} needs every rank, but {self.group._refusal}")

    def meet(self, signature: str, payload: Payload, then: Callable[[list[Payload], Transports], T]) -> T:
        """Once all have arrived, call `then` with everyone's payload. It may use the transports."""
        result: T = self.group._call(Operation(signature, payload, then))
        return result

    def barrier(self, signature: str) -> None:
        if self.size > 1:
            self.meet(signature, b"", lambda payloads, transports: None)

    def all_reduce(self, tensor: Tensor, op: str, name: str) -> Tensor:
        result: Tensor = self.group._call(operations.all_reduce(tensor, op, self.size, name=name))
        return result

    def all_gather(self, tensor: Tensor, name: str) -> tuple[Tensor, list[int]]:
        """The concatenation, and each rank's number of rows."""
        whole, rows, _ = self.group._call(operations.all_gather(tensor, self.size, name))
        return whole, rows

    def all_gather_noting(self, tensor: Tensor, note: int, name: str) -> tuple[Tensor, list[int]]:
        """The concatenation, and each rank's note, which the host has without waiting for a GPU."""
        whole, _, notes = self.group._call(operations.all_gather(tensor, self.size, name, note))
        return whole, notes

    def broadcast(self, tensor: Tensor, name: str) -> Tensor:
        result: Tensor = self.group._call(operations.broadcast(tensor, 0, self.rank, self.size, name))
        return result

    def all_to_all(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        result: list[Tensor] = self.group._call(operations.all_to_all(tensors, self.size, name))
        return result

    def exchange(
        self, data: Tensor, sizes: list[int], note: Any, signature: str
    ) -> tuple[list[Tensor], list[Any]]:
        """Send each rank the next `sizes[rank]` bytes, and all of them a short note. Returns what came."""

        def complete(payloads: list[Payload], transports: Transports) -> tuple[list[Tensor], list[Any]]:
            everyones, notes = zip(*map(json.loads, payloads), strict=True)
            return operations.exchange(data, list(everyones), transports), list(notes)

        return self.meet(signature, json.dumps([sizes, note]).encode(), complete)

    def copy_from_chief(self, tensors: Sequence[Tensor], signature: str) -> None:
        """In place. The caller has checked that the ranks' tensors are alike."""
        shares = [[tensor.numel()] + [0] * (self.size - 1) for tensor in tensors]
        self.meet(signature, b"", lambda _, transports: bulk.share_in_place(tensors, shares, transports))

    def gather_values(self, value: Any, signature: str) -> list[Any]:
        """Every rank's value, by rank."""
        return [codec.decode(data) for data in self._share(codec.encode(value), signature, self.size)]

    def broadcast_value(self, value: Any, signature: str, source: int = 0) -> Any:
        """The source's value. If that cannot be sent, every rank raises the TypeError."""
        data = b""
        if self.rank == source:
            try:
                data = codec.encode([value, None])
            except TypeError as error:
                data = codec.encode([None, str(error)])
        value, complaint = codec.decode(self._share(data, signature, 1)[source])
        if complaint is not None:
            raise TypeError(complaint)
        return value

    def scatter_bytes(self, messages: Sequence[bytes], signature: str) -> memoryview:
        """The chief's message for this rank. The others pass nothing."""
        tensors = [_to_tensor(data) for data in messages or [b""] * self.size]
        return _to_memory(self.all_to_all(tensors, signature)[0])

    def _share(self, data: bytes, signature: str, senders: int) -> Sequence[Payload | memoryview]:
        inline = len(data) * senders <= operations.INLINE_BYTES

        def complete(payloads: list[Payload], transports: Transports) -> Sequence[Payload | memoryview]:
            sizes = [0 if payload[0] == ord("=") else int(payload) for payload in payloads]
            if not any(sizes):
                return [payload[1:] for payload in payloads]
            pieces = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
            pieces[self.rank] = _to_tensor(b"" if inline else data)
            transports.to(torch.device("cpu")).all_gather(pieces)
            return [
                _to_memory(piece) if len(piece) else payload[1:]
                for piece, payload in zip(pieces, payloads, strict=True)
            ]

        return self.meet(signature, b"=" + data if inline else b"%d" % len(data), complete)

    def keep_in_order_with(self, background: Background) -> None:
        """Have each later call wait until all ranks have launched the same of these transfers."""
        self.group._background = background

    @property
    def losses(self) -> list[Loss]:
        """Transfers on a GPU that were aborted after their calls had returned. A reset keeps them."""
        return self.group._losses

    def await_gpu(self) -> None:
        """Until every transfer so far has completed, or is among the losses."""
        if self.group._driver is not None:
            self.group._driver.await_gpu()

    def undo_point(self) -> Callable[[], None]:
        """How to forget the loss of later calls' transfers, once their results have been thrown away."""
        driver = self.group._driver
        start = (-1, 0) if driver is None else (driver.number, driver.completed)

        def forget() -> None:
            self.losses[:] = [each for each in self.losses if (each.member, each.call) < start]

        return forget

    def fail(self, what: str, error: BaseException) -> None:
        """This rank is out of step with the others for good: fail the group until `reset`."""
        if type(error) is CollectiveMismatchError:
            self.group._current_driver().fail(error)
        else:
            self.group._current_driver().give_up(what, error)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Number the calls made inside, so that they can only match the same step's on other ranks."""
        if self.size == 1 or self.refusing or self.group._step is not None:
            yield
            return
        driver = self.group._current_driver()
        driver.steps += 1
        self.group._step = driver.steps
        try:
            yield
        except BaseException as error:
            if type(error) is CollectiveMismatchError:
                driver.fail(error)
            else:
                driver.give_up(f"step {driver.steps} of run()", error, driver.steps)
            raise
        finally:
            self.group._step = None

    def close(self, why: str) -> None:
        self.refuse(why)
        self.group._finalizer()
        if self.group._driver is not None:
            self.group._driver.job.sweep()


def _to_tensor(data: bytes) -> Tensor:
    return (
        torch.frombuffer(bytearray(data), dtype=torch.uint8)
        if data
        else torch.empty(0, dtype=torch.uint8, device="cpu")
    )


def _to_memory(tensor: Tensor) -> memoryview:
    return tensor.numpy().data
