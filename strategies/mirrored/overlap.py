"""Sums gradients over gloo or NCCL in buckets, while the backward pass is still running."""

from collections.abc import Collection

import torch
from torch import Tensor

from torchdist.collectives.transports.routes import Routes
from torchdist.strategies.mirrored import engine

# DDP's sizes: a small first bucket starts the network early, and large ones keep it efficient.
_FIRST_BUCKET_BYTES = 1 << 20
_BUCKET_BYTES = 25 << 20
_CPU_BUCKET_BYTES = 4 << 20  # gloo gains more from starting early


def _buckets(parameters: list[Tensor]) -> list[list[int]]:
    limit = _CPU_BUCKET_BYTES if parameters[0].is_cpu else _BUCKET_BYTES
    full: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, parameter in enumerate(parameters):
        bucket, size = filling.pop(parameter.dtype, ([], 0))
        bucket.append(index)
        if size + parameter.nbytes >= (limit if full else _FIRST_BUCKET_BYTES):
            full.append(bucket)
        else:
            filling[parameter.dtype] = bucket, size + parameter.nbytes
    return sorted(full + [bucket for bucket, _ in filling.values()], key=lambda bucket: bucket[-1])


class Overlap:
    """Every rank sends the same buckets in the same order, whether early or after the pass."""

    def __init__(self, parameters: dict[int, Tensor], routes: Routes) -> None:
        """`parameters` are by their index in the model, in the order in which their gradients arrive."""
        self.routes = routes
        self.members = {index: place for place, index in enumerate(parameters)}
        self.armed = False
        self._complete = False
        self._ordered = list(parameters.values())
        self._lane = routes.open_lane(self._ordered[0].device)
        self._reducer = self._new_reducer()

    def _new_reducer(self) -> engine.Reducer:
        return engine.Reducer(self._ordered, _buckets(self._ordered), self._lane.start_all_reduce)

    def rehook(self) -> None:
        """The other ranks need not know: the buckets and the connection stay the same."""
        self._reducer.close()
        self._reducer = self._new_reducer()

    def arm(self) -> None:
        self._reducer.arm()
        self.armed, self._complete = True, False

    def launch_rest(self, arrived: Collection[int]) -> None:
        """A parameter that this replica did not use contributes zeros."""
        if self.armed and not self._complete:
            self._complete = True
            if missing := self.members.keys() - arrived:
                self._reducer.mark_ready(sorted(self.members[index] for index in missing))

    def finish(self) -> None:
        if not self.armed:
            self.arm()
            self.launch_rest(())
        self._lane.finish()
        self.armed = False

    def abandon(self) -> bool:
        """Give up on this pass. True if buckets are already on their way."""
        if not self.armed:
            return False
        self._reducer.disarm()
        self.armed = False
        return self._lane.is_busy()

    def close(self) -> None:
        self._reducer.close()
        self.routes.close_lane(self._lane)
