"""What gloo and NCCL share: calls start in torch.distributed and are awaited here."""

from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchdist.collectives.transports.base import Watch, combine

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


class Backend(ABC):
    """After a failure the back end may still write its tensors, so callers hand it scratch ones."""

    def __init__(self, backend: Any, watch: Watch) -> None:
        self._backend, self._watch = backend, watch
        self._rank: int = backend.rank()
        self._size: int = backend.size()
        self._started: list[dist.Work] = []

    def start_all_reduce(self, tensor: Tensor, op: str = "sum") -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, _OPS[op])
        self._started.append(self._backend.allreduce([tensor], options))

    def is_busy(self) -> bool:
        return bool(self._started)

    @abstractmethod
    def finish(self) -> None:
        """Await all that was started."""

    @abstractmethod
    def close(self) -> None: ...

    def all_reduce(self, source: Tensor, result: Tensor, op: str) -> None:
        # The back ends' minimum and maximum drop a NaN or keep it, depending on the order of ranks.
        if source.dtype in _NATIVE and (op in ("sum", "prod") or not source.is_floating_point()):
            self.start_all_reduce(result if result is source else result.copy_(source), op)
            self.finish()
        elif source.is_complex() and op == "sum":
            self.all_reduce(torch.view_as_real(source).view(-1), torch.view_as_real(result).view(-1), op)
        else:
            parts = source.new_empty(self._size, len(source))
            parts[self._rank] = source
            self.all_gather(list(parts.view(torch.uint8)))
            combine(list(parts), op, result)

    def all_gather(self, pieces: list[Tensor]) -> None:
        senders = [rank for rank, piece in enumerate(pieces) if len(piece)]
        longest = max(map(len, pieces))
        if len(senders) <= 2 or longest >= _LARGE_PIECE_BYTES:
            for rank in senders:
                options = dist.BroadcastOptions()
                options.rootRank = rank
                self._started.append(self._backend.broadcast([pieces[rank]], options))
            self.finish()
            return
        own = pieces[self._rank]
        padded, everyone = own.new_zeros(longest), own.new_empty(self._size, longest)
        padded[: len(own)] = own
        self._started.append(self._backend.allgather([list(everyone)], [padded]))
        self.finish()
        for rank in senders:
            if rank != self._rank:
                pieces[rank].copy_(everyone[rank, : len(pieces[rank])])

    def all_to_all(self, source: Tensor, result: Tensor, sizes: list[list[int]]) -> None:
        incoming, options = [row[self._rank] for row in sizes], dist.distributed_c10d.AllToAllOptions()
        self._started.append(
            self._backend.alltoall_base(result, source, incoming, sizes[self._rank], options)
        )
        self.finish()
