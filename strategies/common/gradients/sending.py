"""Sends every model's buckets over one channel, in an order that all ranks share."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from torchdist.collectives import ordering
from torchdist.errors import CollectiveError, CollectiveMismatchError
from torchdist.strategies.common.gradients.overlap import Overlap

_OUT_OF_STEP = (
    "Some ranks are sending gradients that the others are not. Every rank must keep the same prepared "
    "models, and enter no_sync() in the same steps."
)


class _Slot(NamedTuple):
    """One bucket of one model."""

    overlap: Overlap
    number: int

    def is_full(self) -> bool:
        return self.number < len(self.overlap.full)

    def buffer(self) -> Tensor:
        return self.overlap.full[self.number].buffer()


def _slots(overlaps: list[Overlap]) -> list[_Slot]:
    return [_Slot(overlap, number) for overlap in overlaps for number in range(len(overlap.layout))]


class BucketQueue:
    """Sends each bucket once it is full and its turn has come, with no check that the others are as far.

    The backward pass may also make calls, as batch norm does, and NCCL needs all ranks to launch the same
    buckets before each. A rank whose bucket is not full by then sends zeros, and it is summed again later.
    """

    def __init__(self, rank: int) -> None:
        self.regroup(rank)

    def regroup(self, rank: int) -> None:
        self._rank = rank
        self._passes_make_calls = False  # then hooks wait for the calls, since they cannot be run twice
        self.clear()

    def clear(self) -> None:
        self._slots: list[_Slot] = []
        self._in_pass = False
        self._launched = 0
        self._hooked: list[tuple[_Slot, torch.futures.Future[Tensor]]] = []
        self._again: dict[_Slot, bool] = {}  # and whether another rank will supply what this one holds

    @property
    def has_launched(self) -> bool:
        return self._launched > 0

    def begin_pass(self, overlaps: list[Overlap]) -> None:
        """Every rank gives the same models' buckets, in the same order. Others wait for `finish`."""
        self._slots, self._in_pass = _slots(overlaps), True

    def end_pass(self) -> None:
        self._in_pass = False

    def hooked(self) -> set[Overlap]:
        return {slot.overlap for slot in self._slots if slot.overlap.hook is not None}

    def _await_hook(self) -> None:
        """Over gloo a hook makes calls from its callbacks, which the next hook's must not overtake."""
        for slot, future in self._hooked[-1:]:
            slot.overlap.channel.watchdog.wait_until(future.done)

    def _launch_next(self, zeros: bool = False) -> None:
        slot = self._slots[self._launched]
        overlap, self._launched = slot.overlap, self._launched + 1
        if zeros:
            overlap.channel.start_all_reduce(overlap.zeros_like(slot.number))
        elif overlap.hook is None:
            overlap.channel.start_all_reduce(slot.buffer())
        else:
            self._hooked.append((slot, overlap.hook.start(overlap.full[slot.number], overlap.channel)))

    def _launch_until(self, count: int) -> None:
        while self._launched < count:
            self._await_hook()
            self._launch_next()

    def launch_full(self) -> None:
        """Those that can leave now. It never waits."""
        with contextlib.suppress(CollectiveError):  # the group has failed, which its next call raises
            while self._launched < len(self._slots) and (slot := self._slots[self._launched]).is_full():
                is_held = slot.overlap.hook is not None and self._in_pass and self._passes_make_calls
                if is_held or ordering.is_contended() or not all(f.done() for _, f in self._hooked[-1:]):
                    return
                self._launch_next()

    # For the calls that a backward pass makes

    def progress(self) -> tuple[int, int]:
        if not self._in_pass:
            return 0, 0
        reach = self._launched
        while reach < len(self._slots) and self._slots[reach].is_full():
            reach += 1
        return self._launched, reach

    def catch_up(self, everyones: list[tuple[int, int]]) -> None:
        self._passes_make_calls |= self._in_pass
        launched, reaches = zip(*everyones, strict=True)
        count = max(*launched, min(reaches))
        if count > len(self._slots):
            raise CollectiveMismatchError(_OUT_OF_STEP, [self._rank])
        for place in range(min(reaches), count):
            if (hook := self._slots[place].overlap.hook) is not None:
                raise CollectiveMismatchError(
                    f"The comm_hook {hook.name} had begun on some ranks when the backward pass made its "
                    "first collective call ever, and on others it cannot begin yet. Make that call in the "
                    "first step too, or pass no comm_hook.",
                    [rank for rank, reach in enumerate(reaches) if reach <= place],
                )
            senders = [rank for rank, reach in enumerate(reaches) if reach > place]
            self._again[self._slots[place]] = self._rank in senders[1:]
        self._launch_until(min(count, reaches[self._rank]))
        while self._launched < count:  # also for a later model's full bucket, since it is counted as unsent
            self._launch_next(zeros=True)

    # Inside the call that ends the pass

    def finish_from(self, overlap: Overlap, first: int) -> None:
        """For buckets that were added after `finish` had summed the earlier ones."""
        self._slots, self._launched = _slots([overlap]), first
        self.finish([overlap])

    def finish(self, overlaps: list[Overlap]) -> None:
        """Sum these models' buckets, all of which are full."""
        early = list(dict.fromkeys(slot.overlap for slot in self._slots))
        if any(slot.overlap not in overlaps for slot in self._slots[: self._launched]):
            raise CollectiveMismatchError(_OUT_OF_STEP, [self._rank])
        self._slots = _slots([each for each in dict.fromkeys(early + overlaps) if each in overlaps])
        self._launch_until(len(self._slots))
        self._await_hook()
        channels = dict.fromkeys(overlap.channel for overlap in overlaps)
        for channel in channels:
            channel.finish()
        for slot, is_duplicate in self._again.items():
            slot.overlap.channel.start_all_reduce(slot.buffer().zero_() if is_duplicate else slot.buffer())
        for channel in channels:
            channel.finish()
        for slot, future in self._hooked:
            result = future.wait()
            result = result if isinstance(result, Tensor) else result[0]
            if result.data_ptr() != slot.buffer().data_ptr():
                slot.buffer().copy_(result)
        for overlap in overlaps:
            overlap.disarm()
        self.clear()
