"""Slices for workers that never wait for each other: each draws the same batches, and keeps its own rows."""

import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torchdist import randomness
from torchdist.data import Slice, agreement, batches, sampling, sources
from torchdist.data.distributor import Distributor
from torchdist.data.reader import Reader, is_indexed
from torchdist.strategies.parameter_server.servers import Servers
from torchdist.strategies.setup import Setup

_AHEAD = 256  # lists of indices drawn at a time, since swapping the generators is slow


def _drawn_from(seed: int, iterable: Iterable[Any], ahead: int) -> Iterator[Any]:
    """Iterate with the global generators in a state of their own, which is the same on every worker."""
    state = {
        "host": [
            torch.Generator().manual_seed(seed).get_state().numpy(),
            np.random.RandomState(seed % (1 << 32)).get_state(legacy=False),
            randomness.state_of(random.Random(seed)),
        ]
    }
    iterator: Iterator[Any] | None = None
    while True:
        users = randomness.capture()
        randomness.restore(state)
        try:
            iterator = iter(iterable) if iterator is None else iterator
            drawn = deque(itertools.islice(iterator, ahead))
        finally:
            state = randomness.capture()
            randomness.restore(users)
        if not drawn:
            return
        while drawn:
            yield drawn.popleft()


class _OwnRows:
    """A batch sampler that keeps this rank's indices of each batch."""

    def __init__(self, sampler: Iterable[Any], source: "Alike") -> None:
        self._sampler, self._source = sampler, source
        self.sizes: deque[list[int]] = deque()  # of the latest pass's batches that are on their way

    def __iter__(self) -> Iterator[list[Any]]:
        self.sizes = deque()
        return self._slices(_drawn_from(self._source.seed, self._sampler, _AHEAD), self.sizes)

    def _slices(self, index_lists: Iterator[Any], queued: deque[list[int]]) -> Iterator[list[Any]]:
        for indices in map(sampling.index_list, index_lists):
            queued.append(sampling.divide(indices, self._source.ranks))
            yield indices[slice(*sampling.bounds(queued[-1], self._source.rank))]


class Alike(sources.Source):
    """A source that draws the same batches on every worker, from a seed that they agree on once."""

    def __init__(self, loader: Any, number: int, servers: Servers, ranks: int) -> None:
        self.rank, self.ranks, self._indexed = servers.rank, ranks, is_indexed(loader)
        super().__init__(Reader(loader, lambda sampler: _OwnRows(sampler, self)))
        if self._indexed:
            self.reader.seed_workers_apart(is_chief=False)
        self.reader.mark_rows()
        own = self.reader.sampler_generators() if self._indexed else self.reader.generators()
        mine: dict[str, Any] = {
            "rank": self.rank,
            "data": agreement.summarise(loader, self._indexed),
            "seed": randomness.mix(torch.initial_seed(), number),
            "generators": list(map(randomness.state_of, own)),
        }
        first = servers.call(0, "agree", key=f"loader {number}", value=mine)
        agreement.compare([(first["rank"], first["data"]), (self.rank, mine["data"])])
        for generator, state in zip(own, first["generators"], strict=False):
            randomness.set_state(generator, state)
        self._seeds = random.Random(first["seed"])
        self.seed = 0  # of the latest pass

    def all_agree(self, can: bool) -> bool:
        return False  # its draws are those of the whole pass, so it reads that again

    def generators(self) -> list[Any]:
        return [*super().generators(), self._seeds]

    def start(self) -> sources.Slices:
        self.seed = self._seeds.getrandbits(63)
        if not self._indexed:
            return map(self._cut, _drawn_from(self.seed, self.reader, 1))
        loaded, sizes = self.reader.start(), self.reader.sampler.sizes
        return self.with_slices(loaded, sizes, self.rank)

    def _cut(self, batch: Any) -> tuple[Any, Slice]:
        try:
            sizes = self.sizes_of(batch := self.bags.marked(batch), self.ranks)
        except ValueError as error:
            raise ValueError(sources.cannot_cut(error)) from None
        return batches.cut(batch, *sampling.bounds(sizes, self.rank), self.collated), Slice(sizes, self.rank)


class AsynchronousDistributor(Distributor):
    """Opens sources that need no call between the workers."""

    def __init__(self, setup: Setup, device: torch.device, servers: Servers) -> None:
        super().__init__(setup.mesh.batch, device, setup.tracker, setup.seeds)
        self._worker, self._servers, self._numbers = setup.mesh.step, servers, itertools.count()

    def open(self, loader: Any, sharded: bool) -> sources.Source:
        if sharded:
            return sources.Sharded(loader, self._worker)
        return Alike(loader, next(self._numbers), self._servers, self.comm.size)
