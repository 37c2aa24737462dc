"""The public face of a group: checks the arguments and hands each call to a communicator."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

from torchdist.arguments import keyword
from torchdist.collectives import operations
from torchdist.collectives.calls import Operation
from torchdist.collectives.communicator import Communicator, Key, Options
from torchdist.collectives.matching import Payload
from torchdist.collectives.peers import PeerCommunicator, check_timeout, key_text
from torchdist.collectives.transports.selection import TRANSPORTS, Transports
from torchdist.eager import eager

MAX_SIZE = 1_000_000


def check_transport(transport: object) -> str:
    if not isinstance(transport, str) or (name := keyword(transport)) not in TRANSPORTS:
        raise ValueError(f"Unknown transport {transport!r}. Use one of: {', '.join(TRANSPORTS)}.")
    if name == "nccl" and not (torch.cuda.is_available() and dist.is_nccl_available()):
        raise ValueError("transport='nccl' needs a GPU and a CUDA build of torch. Use transport='auto'.")
    return str(name)


def _is_whole(number: object) -> bool:
    return isinstance(number, numbers.Integral)


class Group:
    """One member of a group that makes collective calls. Members are processes of the job, or threads.

        total = td.Group("metrics", strategy.world_size, strategy.rank).all_reduce(counts)

    Args:
        key: A string or integer that names the group. Making a member does not block.
        size, rank: The number of members, and which of them this is.
        transport: "auto", "shm", "gloo" or "nccl".
        timeout: Seconds that a call may wait. By default it is the job's.

    Each call returns a new tensor, or fills `out=`. It takes `key=`, `timeout=`, `order=` and `async_op=`,
    which docs/collectives.md explains. If members disagree, stall or die, all get a `CollectiveError`.
    """

    def __init__(
        self, key: Key, size: int, rank: int, *, transport: str = "auto", timeout: float | None = None
    ) -> None:
        if not _is_whole(size) or not 1 <= size <= MAX_SIZE:
            raise ValueError(f"size must be a whole number from 1 to {MAX_SIZE}, not {size!r}.")
        if not _is_whole(rank) or not 0 <= rank < size:
            raise ValueError(f"rank must be a whole number from 0 to {size - 1}, not {rank!r}.")
        seconds = None if timeout is None else check_timeout(timeout)
        self._wrap(PeerCommunicator(key, int(size), int(rank), check_transport(transport), seconds), None)

    def _wrap(self, communicator: Communicator, on_tensor_call: Callable[[], None] | None) -> None:
        self.key, self._communicator = communicator.key, communicator
        self._call, self._transport, self._on_tensor_call = (
            communicator.call,
            communicator.transport,
            on_tensor_call,
        )

    @property
    def size(self) -> int:
        """The number of members."""
        return self._communicator.size

    @property
    def rank(self) -> int:
        """Which of them this is."""
        return self._communicator.rank

    def __repr__(self) -> str:
        return f"Group({key_text(self.key)}, size={self.size}, rank={self.rank})"

    def _check(self, tensor: object, role: str = "input") -> Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"The {role} must be a tensor, not {type(tensor).__name__}. Use torch.as_tensor.")
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise TypeError(
                f"The {role} must be a dense tensor. Convert it first, with to_dense() if it is sparse."
            )
        if not tensor.is_cpu and (not tensor.is_cuda or self._transport == "shm"):
            raise ValueError(
                f"transport={self._transport!r} cannot carry a tensor on {tensor.device}. Use .cpu()."
            )
        return tensor

    def _tensor_call(
        self,
        operation: Operation,
        like: Tensor,
        async_op: bool,
        options: Options,
        deliver: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Run it in the caller's modes, on whichever thread, and end it only when the GPU has.

        `Call.stream` is not enough: a user's tensor may be on another GPU than the current one.
        """
        if self._on_tensor_call is not None:
            self._on_tensor_call()
        inference = torch.is_inference_mode_enabled()
        stream = torch.cuda.current_stream(like.device) if like.is_cuda else None
        if stream is None and deliver is None and not (inference and async_op):
            return self._call(operation, async_op, **options)

        def run(payloads: list[Payload], transports: Transports) -> Any:
            if torch.is_inference_mode_enabled() != inference:
                with torch.inference_mode(inference):
                    return run(payloads, transports)
            if stream is not None and torch.cuda.current_stream(like.device) != stream:
                with torch.cuda.stream(stream):
                    return run(payloads, transports)
            result = operation.run(payloads, transports)
            if stream is not None:
                transports.await_gpu()
            return result if deliver is None else deliver(result)

        awaits_nccl = like.is_cuda and self._transport != "gloo" and self.size > 1
        return self._call(operation._replace(run=run, awaits_nccl=awaits_nccl), async_op, **options)

    def _into(self, out: Tensor | None, like: Tensor, shape: Sequence[int]) -> Callable[[Tensor], Any] | None:
        """Check `out` now, where -1 in `shape` is any length, and say how to fill it later."""
        if out is None:
            return None
        self._check(out, "out= argument")
        fits = out.dim() == len(shape) and all(
            size in (-1, has) for size, has in zip(shape, out.shape, strict=True)
        )
        if not fits or out.dtype != like.dtype or out.device != like.device:
            raise ValueError(
                f"out= must be {like.dtype} of shape {list(shape)} on {like.device}, "
                f"not {out.dtype} of shape {list(out.shape)} on {out.device}."
            )

        def deliver(result: Tensor) -> Tensor | ValueError:
            if result.shape != out.shape:
                return ValueError(
                    f"out= has shape {list(out.shape)}, but the result has {list(result.shape)}."
                )
            if result is out:
                torch.autograd.graph.increment_version(out)  # it may have been written behind torch's back
            else:
                out.detach().copy_(result)
            return out

        return deliver

    @eager
    def all_reduce(
        self,
        t: Tensor,
        op: str = "sum",
        *,
        out: Tensor | None = None,
        async_op: bool = False,
        **options: Unpack[Options],
    ) -> Any:
        """Combine the members' tensors by "sum", "mean", "min", "max" or "prod"."""
        deliver = self._into(out, self._check(t), t.shape)
        return self._tensor_call(operations.all_reduce(t, op, self.size, out), t, async_op, options, deliver)

    @eager
    def all_gather(
        self, t: Tensor, *, out: Tensor | None = None, async_op: bool = False, **options: Unpack[Options]
    ) -> Any:
        """Join the members' tensors along dimension 0, whose length may differ. Scalars are stacked."""
        deliver = self._into(out, self._check(t), (-1, *t.shape[1:])) or (lambda result: result)
        operation = operations.all_gather(t, self.size)
        return self._tensor_call(operation, t, async_op, options, lambda found: deliver(found[0]))

    @eager
    def broadcast(
        self,
        t: Tensor,
        src: int = 0,
        *,
        out: Tensor | None = None,
        async_op: bool = False,
        **options: Unpack[Options],
    ) -> Any:
        """Member `src`'s tensor. The others pass one of the same shape and dtype."""
        deliver = self._into(out, self._check(t), t.shape)
        return self._tensor_call(
            operations.broadcast(t, src, self.rank, self.size), t, async_op, options, deliver
        )

    @eager
    def reduce_scatter(
        self,
        t: Tensor,
        op: str = "sum",
        *,
        out: Tensor | None = None,
        async_op: bool = False,
        **options: Unpack[Options],
    ) -> Any:
        """This member's rows of `all_reduce(t, op)`, cut as `tensor_split` cuts."""
        operation = operations.reduce_scatter(self._check(t), op, self.size)
        rows = operations.share_sizes(len(t), self.size)[self.rank]
        return self._tensor_call(operation, t, async_op, options, self._into(out, t, (rows, *t.shape[1:])))

    @eager
    def all_to_all(
        self,
        tensors: Sequence[Tensor],
        *,
        out: Sequence[Tensor] | None = None,
        async_op: bool = False,
        **options: Unpack[Options],
    ) -> Any:
        """Send `tensors[r]` to member `r`. The result holds what each member sent to this one."""
        for value in (tensors, () if out is None else out):
            if not isinstance(value, list | tuple):
                raise TypeError(f"all_to_all takes lists of tensors, not {type(value).__name__}.")
        operation = operations.all_to_all([self._check(tensor) for tensor in tensors], self.size)
        like = tensors[0]
        if out is None:
            return self._tensor_call(operation, like, async_op, options)
        if len(out) != self.size:
            raise ValueError(f"out= must hold {self.size} tensors, one for each member, not {len(out)}.")
        fillers = [self._into(target, like, (-1, *like.shape[1:]) if like.dim() else ()) for target in out]

        def deliver(results: list[Tensor]) -> Sequence[Tensor] | ValueError:
            filled = [fill(result) for fill, result in zip(fillers, results, strict=True) if fill]
            return next((error for error in filled if isinstance(error, ValueError)), out)

        return self._tensor_call(operation, like, async_op, options, deliver)

    @eager
    def barrier(self, *, async_op: bool = False, **options: Unpack[Options]) -> Any:
        """Wait until every member has made this call."""
        return self._call(Operation("barrier()", b"", lambda payloads, transports: None), async_op, **options)


def group_of(communicator: Communicator, on_tensor_call: Callable[[], None]) -> Group:
    """A strategy's own communicator, as users get it."""
    group = Group.__new__(Group)
    group._wrap(communicator, on_tensor_call)
    return group
