"""Notices when the ranks' learning rates drift apart, as they do if only the chief steps a scheduler."""

import itertools
import weakref
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchdist.collectives.numbering import numbers_in
from torchdist.collectives.transfers import Transfers
from torchdist.errors import ReplicaMismatchError, dissenters
from torchdist.strategies.common.soundness import Soundness

Rates = dict[int, list[float | None]]  # by the optimizer's number; None for a tensor on a GPU

_MOST_LISTED = 256


def _is_on_gpu(rate: Any) -> bool:
    return isinstance(rate, Tensor) and not rate.is_cpu


def _abridged(rates: list[float | None]) -> list[float | None]:
    """Of very many, the first few and a checksum."""
    if len(rates) <= _MOST_LISTED:
        return rates
    return [*rates[:4], *[None] * (None in rates), float(zlib.crc32(repr(rates).encode()))]


def _drift(by_rank: list[list[float | None]]) -> ReplicaMismatchError | None:
    if not (odd := dissenters(by_rank)):
        return None
    return ReplicaMismatchError(
        f"The learning rates have drifted apart: {by_rank[0]} on rank 0 but {by_rank[odd[0]]} on "
        f"rank {odd[0]}. Step schedulers on every rank, and give them a value that all share, as in "
        "scheduler.step(strategy.reduce(loss)).",
        odd,
    )


def _refuse_drift(by_rank: Tensor) -> None:
    if error := _drift(by_rank.tolist()):
        raise error


class LearningRates:
    """Reports this rank's learning rates with each step, and compares them with the others'."""

    def __init__(self, soundness: Soundness) -> None:
        self._soundness = soundness
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._reported: dict[int, list[Any]] = {}

    def watch(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers.values():
            self._optimizers[next(self._numbers)] = optimizer

    def regroup(self, term: int) -> None:
        self._numbers = numbers_in(term)

    def report(self) -> Rates:
        self._reported = {
            number: [
                each["lr"]
                for each in optimizer.param_groups
                if isinstance(each.get("lr"), Tensor | float | int)
            ]
            for number, optimizer in self._optimizers.items()
        }
        return {
            number: _abridged([None if _is_on_gpu(rate) else float(rate) for rate in rates])
            for number, rates in self._reported.items()
        }

    def compare(self, reports: list[Rates], transfers: Transfers) -> ReplicaMismatchError | None:
        """Rates on a GPU are exchanged there, and judged when they reach the host."""
        on_gpu: list[Tensor] = []
        for number, chiefs in reports[0].items():
            if error := _drift([theirs.get(number, chiefs) for theirs in reports]):
                return error
            if None in chiefs and transfers.size > 1 and all(number in theirs for theirs in reports):
                on_gpu += [
                    rate.detach().double().view(1) for rate in self._reported[number] if _is_on_gpu(rate)
                ]
        if on_gpu:
            everyones = torch.cat(on_gpu).repeat(transfers.size, 1)
            transfers.all_gather([everyones], [[everyones.shape[1]] * transfers.size])
            self._soundness.check(everyones, _refuse_drift, spoils=True)
        return None
