"""What gloo and NCCL share: calls start in torch.distributed and are awaited here."""

from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchdist import clock
from torchdist.collectives.transports.base import Watchdog, combine

# Deadlines are the member's business; the back end's own must never come first.
NEVER = timedelta(days=20)

_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
_NATIVE = {
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.int64,
}
_LARGE_PIECE_BYTES = 1 << 20


def reduces_natively(tensor: Tensor, op: str) -> bool:
    # The back ends' minimum and maximum drop a NaN or keep it, depending on the order of ranks.
    return tensor.dtype in _NATIVE and (op in ("sum", "prod") or not tensor.is_floating_point())


def reduce_options(kind: Any, op: str) -> Any:
    options = kind()
    options.reduceOp = getattr(dist.ReduceOp, _OPS[op])
    return options


class Backend(ABC):
    """A transport on one of torch's back ends. That may still write to its tensors after a failure."""

    def __init__(self, backend: Any, watchdog: Watchdog) -> None:
        self.backend, self.watchdog = backend, watchdog
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self.started: list[dist.Work] = []
        self.last_start, self.closed = 0.0, False

    def start(self, collective: str, /, *args: Any, **kwargs: Any) -> dist.Work:
        """Call that method of torch's back end. `finish` awaits it."""
        try:
            work: dist.Work = getattr(self.backend, collective)(*args, **kwargs)
        except dist.DistError as error:
            self.watchdog.explain(error)
        self.last_start = clock.now()
        self.started.append(work)
        return work

    def start_all_reduce(self, tensor: Tensor, op: str = "sum") -> None:
        self.start("allreduce", [tensor], reduce_options(dist.AllreduceOptions, op))

    def was_behind(self) -> bool:
        """`is_behind` as of the last look, for a thread that must not call CUDA."""
        return False

    def is_behind(self) -> bool:
        """Whether a device has yet to complete transfers that `finish` has returned from."""
        return False

    @abstractmethod
    def finish(self) -> None:
        """Await all that was started."""

    @abstractmethod
    def close(self) -> None: ...

    def all_reduce(self, source: Tensor, result: Tensor, op: str) -> None:
        if reduces_natively(source, op):
            self.start_all_reduce(result if result is source else result.copy_(source), op)
            self.finish()
        elif source.is_complex() and op == "sum":
            self.all_reduce(torch.view_as_real(source).view(-1), torch.view_as_real(result).view(-1), op)
        else:
            parts = source.new_empty(self.size, len(source))
            parts[self.rank] = source
            self.all_gather(list(parts.view(torch.uint8)))
            combine(list(parts), op, result)

    def broadcast_each(self, pieces: list[Tensor]) -> None:
        for rank, piece in enumerate(pieces):
            if len(piece):
                options = dist.BroadcastOptions()
                options.rootRank = rank
                self.start("broadcast", [piece], options)
        self.finish()

    def all_gather(self, pieces: list[Tensor]) -> None:
        senders = [rank for rank, piece in enumerate(pieces) if len(piece)]
        longest = max(map(len, pieces))
        if len(senders) <= 2 or longest >= _LARGE_PIECE_BYTES:
            self.broadcast_each(pieces)
            return
        own = pieces[self.rank]
        padded, everyone = own.new_zeros(longest), own.new_empty(self.size, longest)
        padded[: len(own)] = own
        self.start("allgather", [list(everyone)], [padded])
        self.finish()
        for rank in senders:
            if rank != self.rank:
                pieces[rank].copy_(everyone[rank, : len(pieces[rank])])

    def all_to_all(self, source: Tensor, result: Tensor, sizes: list[list[int]]) -> None:
        self.swap(source, result, sizes[self.rank], [row[self.rank] for row in sizes])

    def swap(self, source: Tensor, result: Tensor, outgoing: list[int], incoming: list[int]) -> None:
        """`all_to_all`, for a member that knows only its own sizes."""
        self.start(
            "alltoall_base", result, source, incoming, outgoing, dist.distributed_c10d.AllToAllOptions()
        )
        self.finish()
