"""What `strategy.distribute` returns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from torchdist.data.distributor import Distributor
from torchdist.data.feed import Feed
from torchdist.data.position import Epochs
from torchdist.data.splitting import check_unsplit
from torchdist.eager import eager

T = TypeVar("T")


class DistributedLoader(Generic[T]):
    """Yields this replica's slice of each batch. Other attributes are the plain loader's."""

    def __init__(self, loader: Iterable[T], sharded: bool, distributor: Distributor) -> None:
        if isinstance(loader, DistributedLoader):
            raise ValueError(
                "This loader is already distributed. Call strategy.distribute once for each loader."
            )
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(
                f"distribute takes a DataLoader or an iterable of batches, not {type(loader).__name__}."
            )
        if not sharded:
            check_unsplit(loader, distributor.comm.rank, distributor.comm.size)
        self._feed = Feed(loader, sharded, distributor)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._feed.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and hasattr(self._feed.loader, name):
            raise AttributeError(
                f"Setting {name} here would have no effect. Set it on the plain loader, before distribute."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """The number of global batches in a pass."""
        self._feed.note_length_asked()
        return len(self._feed)

    @eager
    def __iter__(self) -> Iterator[T]:
        return self._feed.start()

    @property
    def local_rows(self) -> int:
        """The rows of the latest slice: 0 if it holds only a stand-in."""
        return self._feed.local_rows()

    @property
    def offset(self) -> int:
        """Where the latest slice starts in its global batch."""
        return self._feed.offset()

    @property
    def position(self) -> int:
        """How many batches this pass has yielded, those before a resume included."""
        return self._feed.batches_yielded()

    def epochs(self, n: int) -> Sequence[int]:
        """`range(n)`, starting at the epoch that a checkpoint has restored."""
        return Epochs(n, self._feed.position, self._feed.resume_between_passes)


def feed_of(loader: DistributedLoader[Any]) -> Feed:
    return loader._feed
