"""Runs DDP's communication hooks, on a channel whose waits end as all of ours do."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from torchdist.collectives.transports.backend import Backend

_COLLECTIVES = ("allreduce", "allgather", "broadcast", "reduce", "gather", "scatter", "alltoall", "barrier")


class _ProcessGroup:
    """What a hook gets in place of the default group. It forwards torch.distributed's collectives."""

    channel: Backend

    def rank(self) -> int:
        return self.channel.rank

    def size(self) -> int:
        return self.channel.size

    def __getattr__(self, name: str) -> Callable[..., dist.Work]:
        if not name.replace("_", "").startswith(_COLLECTIVES):
            raise AttributeError(
                f"The group that a comm_hook is given has collectives, rank() and size(), but no {name}. "
                "Pass comm_hook=(torch.distributed.group.WORLD, hook)."
            )
        return functools.partial(self.channel.start, name)


class CommHook:
    """`prepare`'s `comm_hook`: a hook, or a `(state, hook)` pair."""

    def __init__(self, given: object) -> None:
        pair = given if isinstance(given, tuple | list) else (None, given)
        if len(pair) != 2 or not callable(pair[1]):
            raise TypeError(
                "comm_hook takes one of DDP's hooks, such as default_hooks.bf16_compress_hook, or a "
                f"(state, hook) pair in that order, not {given!r:.120}."
            )
        self._state: Any = pair[0]
        self._function: Callable[[Any, dist.GradBucket], Any] = pair[1]
        self.name: str = getattr(self._function, "__name__", type(self._function).__name__)
        if self._state is None and "powerSGD" in self.name:
            raise TypeError(
                f"{self.name} needs its state. Pass comm_hook=(PowerSGDState(None), {self.name})."
            )

    @property
    def has_state(self) -> bool:
        return self._state is not None

    def refuse_loss_scaling(self) -> None:
        if hasattr(self._state, "error_dict"):
            raise ValueError(
                f"{self.name} carries gradients over to later steps, so after one overflow under "
                "precision='fp16' every step would be skipped. Use precision='bf16'."
            )

    def _state_on(self, channel: Backend) -> Any:
        """To DDP's hooks, None means the default group."""
        group = _ProcessGroup()
        group.channel = channel
        if self._state is None:
            return group
        if isinstance(getattr(self._state, "process_group", ...), _ProcessGroup | None):
            self._state.process_group = group
        return self._state

    def start(self, bucket: dist.GradBucket, channel: Backend) -> torch.futures.Future[Tensor]:
        bucket.buffer().mul_(channel.size)  # hooks average, where our weighted gradients are to be summed
        future = self._function(self._state_on(channel), bucket)
        if not isinstance(future, torch.Future):
            raise TypeError(
                f"The comm_hook {self.name} returned {type(future).__name__}. It must return a "
                "torch.futures.Future of the bucket's tensor."
            )
        return cast("torch.futures.Future[Tensor]", future)
