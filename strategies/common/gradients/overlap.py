"""One model's gradients in flat buckets, which fill while the backward pass is still running."""

from collections.abc import Callable, Collection

import torch
import torch.distributed as dist
from torch import Tensor

from torchdist.collectives.transfers import Transfers, plan_buckets
from torchdist.strategies.common.gradients import ddp_reducer
from torchdist.strategies.common.gradients.comm_hooks import CommHook

# DDP's sizes: a small first bucket starts the network early, and large ones keep it efficient.
_FIRST_BUCKET_BYTES = 1 << 20
_BUCKET_BYTES = 25 << 20
_CPU_BUCKET_BYTES = 10 << 20  # gloo gains more from starting early, but each call costs CPU time

Layout = list[list[int]]  # each bucket's parameters, by their indices in the model


def bucket_bytes(device: torch.device, hook: CommHook | None) -> int:
    """A hook's result may depend on the buckets, so it gets DDP's."""
    return _CPU_BUCKET_BYTES if device.type == "cpu" and hook is None else _BUCKET_BYTES


def lay_out(parameters: list[Tensor], order: list[int], hook: CommHook | None) -> Layout:
    """`order` is that in which the gradients arrive."""
    buckets = plan_buckets(parameters, order, bucket_bytes(parameters[0].device, hook), _FIRST_BUCKET_BYTES)
    places = {index: place for place, index in enumerate(order)}
    return sorted(buckets, key=lambda bucket: places[bucket[-1]])


class Overlap:
    """One model's buckets, laid out alike on every rank. They fill in order, for a `BucketQueue`."""

    def __init__(
        self,
        parameters: list[Tensor],
        layout: Layout,
        hook: CommHook | None,
        transfers: Transfers,
        on_full: Callable[[], None],
    ) -> None:
        self.layout, self.hook, self._on_full = layout, hook, on_full
        self.members = {
            index: place for place, index in enumerate(index for each in layout for index in each)
        }
        self.full: list[dist.GradBucket] = []  # in this pass
        self.armed = False
        self._ordered = [parameters[index] for index in self.members]
        self.channel = transfers.channel(self._ordered[0].device)
        self._reducer = self._new_reducer()

    def _new_reducer(self) -> ddp_reducer.Reducer:
        places = [[self.members[index] for index in bucket] for bucket in self.layout]
        full, on_full = self.full, self._on_full

        def note(bucket: dist.GradBucket) -> None:  # no method: a cycle through C++ is never collected
            full.append(bucket)
            on_full()

        return ddp_reducer.Reducer(self._ordered, places, note)

    def zeros_like(self, bucket: int) -> Tensor:
        held = [self._ordered[self.members[index]] for index in self.layout[bucket]]
        return held[0].new_zeros(sum(parameter.numel() for parameter in held))

    def rehook(self) -> None:
        """The other ranks need not know, since the layout stays the same."""
        self._reducer.close()
        self._reducer = self._new_reducer()

    def arm(self) -> None:
        self._reducer.arm()
        self.armed = True
        self.full.clear()

    def fill(self, arrived: Collection[int]) -> None:
        """Complete every bucket. A parameter that this replica did not use contributes zeros."""
        if not self.armed:
            self.arm()
            arrived = ()
        if len(self.full) < len(self.layout):
            self._reducer.mark_ready(sorted(self.members[index] for index in self.members.keys() - arrived))

    def disarm(self) -> None:
        if self.armed:
            self._reducer.disarm()
        self.armed = False
        self.full.clear()

    def close(self) -> None:
        self._reducer.close()
