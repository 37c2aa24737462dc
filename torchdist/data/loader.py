"""What `strategy.distribute` returns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from torchdist.callsite import user_line
from torchdist.collectives.team import Team
from torchdist.data import agreement, batches, sources
from torchdist.data.passes import Pass, Passes, Slice
from torchdist.eager import eager

T = TypeVar("T")


@dataclass
class Position:
    """How far the loop has got, in terms that do not depend on the number of replicas."""

    epoch: int = 0
    batches: int = 0  # global batches yielded by the latest pass


class _Epochs(Sequence[int]):
    """A range that notes in the loader's position which epoch is under way."""

    def __init__(self, epochs: range, position: Position) -> None:
        self._epochs, self._position = epochs, position

    def __len__(self) -> int:
        return len(self._epochs)

    def __getitem__(self, index: Any) -> Any:
        return self._epochs[index]

    def __iter__(self) -> Iterator[int]:
        for epoch in self._epochs:
            self._position.epoch, self._position.batches = epoch, 0
            yield epoch


class DistributedLoader(Generic[T]):
    """Yields this replica's slice of each batch. Other attributes are the plain loader's."""

    def __init__(
        self,
        loader: Iterable[T],
        sharded: bool,
        device: torch.device,
        team: Team,
        passes: Passes,
        diverge: Callable[[], None],
    ) -> None:
        if isinstance(loader, DistributedLoader):
            raise ValueError(
                "This loader is already distributed. Call strategy.distribute once for each loader."
            )
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(
                f"distribute takes a DataLoader or an iterable of batches, not {type(loader).__name__}."
            )
        if not sharded:
            agreement.refuse_distributed_sampler(loader)
        self._loader, self._sharded, self._device = loader, sharded, device
        self._team, self._passes, self._diverge = team, passes, diverge
        self._position = Position()
        self._first_epoch = 0
        self._slice: Slice | None = None
        self._whole_batch: list[Any] = [()]  # the latest, where batches are not cut
        self._lengths: list[int | None] = []  # of every replica's own loader, if sharded
        self._source: sources.Indexed | sources.Cut | sources.Sharded | None = None
        if not self._is_whole():
            self._open()

    def _is_whole(self) -> bool:
        return self._team.size == 1 or self._team.refusing

    def _open(self) -> "sources.Indexed | sources.Cut | sources.Sharded":
        loader: Any = self._loader
        if self._sharded:
            self._lengths = self._team.gather_values(agreement.length_of(loader), "distribute(sharded=True)")
            self._source = sources.Sharded(loader, self._team)
        else:
            indexed = sources.is_indexed(loader)
            agreement.check_same_data(loader, indexed, self._team)
            self._source = (sources.Indexed if indexed else sources.Cut)(loader, self._team)
        return self._source

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and hasattr(self._loader, name):
            raise AttributeError(
                f"Setting {name} here would have no effect. Set it on the plain loader, before distribute."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """The number of global batches in a pass."""
        lengths = (
            self._lengths if self._lengths and not self._is_whole() else [agreement.length_of(self._loader)]
        )
        if None in lengths:
            raise TypeError("This loader has no length, because the iterable that it was made from has none.")
        return max(length or 0 for length in lengths)

    @property
    def local_rows(self) -> int:
        """The rows of the latest slice: 0 if it holds only a stand-in."""
        if self._slice is None or self._is_whole():
            return batches.guess_rows(self._whole_batch[0])
        self._slice.rows_seen = True
        return self._slice.rows

    @property
    def offset(self) -> int:
        """Where the latest slice starts in its global batch."""
        return 0 if self._slice is None or self._is_whole() else self._slice.offset

    def epochs(self, n: int) -> Sequence[int]:
        """`range(n)`, starting at the restored epoch."""
        return _Epochs(range(self._first_epoch, n), self._position)

    @eager
    def __iter__(self) -> Iterator[T]:
        if self._is_whole():
            return self._whole_batches(
                iter(self._loader), Position() if self._team.refusing else self._position
            )
        self._diverge()
        current = self._passes.begin(self, user_line())
        self._position.batches = 0
        return self._slices((self._source or self._open()).start(), current)

    def _whole_batches(self, loaded: Iterator[T], position: Position) -> Iterator[T]:
        position.batches = 0
        latest, device = self._whole_batch, self._device
        for latest[0] in loaded:
            position.batches += 1
            yield batches.move(latest[0], device)

    def _slices(self, source: sources.Slices, current: Pass) -> Iterator[T]:
        exhausted = False
        try:
            # No name here may hold a batch: whether the loop still holds one tells if it looks ahead.
            while box := self._next_slice(source, current):
                yield box.pop()
            exhausted = True
        finally:
            self._passes.end(current, exhausted)

    def _next_slice(self, source: sources.Slices, current: Pass) -> list[T]:
        self._team.check_allowed("A pass that began outside local()")
        self._diverge()
        if (pair := next(source, None)) is None:
            return []
        batch = batches.move(pair[0], self._device)
        self._slice = Slice(pair[1], self._team.rank)
        self._passes.advance(current, self._slice, batch)
        self._position.batches += 1
        return [batch]
