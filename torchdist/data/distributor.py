"""The part of a strategy that opens loaders and puts their slices on the device."""

import itertools
import weakref
from typing import Any

import torch

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.numbering import numbers_in
from torchdist.data import batches, sources
from torchdist.data.slices import SliceTracker
from torchdist.randomness import RankSeeds


class Distributor:
    """How one strategy's replicas get their batches. In this base class they fetch each batch together."""

    def __init__(
        self, comm: Communicator, device: torch.device, tracker: SliceTracker, seeds: RankSeeds
    ) -> None:
        self.comm, self.device, self.tracker, self.seeds = comm, device, tracker, seeds
        self.numbers = itertools.count()  # of the loaders, which all ranks open in one order
        self.feeds = weakref.WeakKeyDictionary[Any, None]()  # each a Feed, in that order

    def regroup(self, term: int) -> None:
        """The ranks have changed, and the loop is to be entered again."""
        self.numbers = numbers_in(term)
        self.tracker.abandon()
        self.seeds.regroup(self.comm.rank, term)

    def open(self, loader: Any, sharded: bool) -> sources.Source:
        return sources.open_source(loader, sharded, self.comm)

    def begin_pass(self, generators: list[Any]) -> None:
        """Before a pass draws from these, its loader's, or from the usual ones."""

    def send(self, batch: Any, is_fresh: bool) -> Any:
        """Put a slice on the device. Nothing else will write to the tensors of one that `is_fresh`."""
        return batches.move(batch, self.device, is_fresh)
