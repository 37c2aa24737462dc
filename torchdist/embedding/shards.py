"""A table's `Sharding`, and the interface of the store that keeps its rows."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.relayed import Alone
from torchdist.embedding.layout import Layout
from torchdist.regions import Region, Stored
from torchdist.sharding import Pieces, Sharding, sharding_of

REPLACED = "A sharded table's weight was replaced. Use load_state_dict or from_pretrained instead."


class Query(NamedTuple):
    """One table's part of a lookup, already checked. Bags hold no padding."""

    weight: Tensor
    ids: Tensor  # flat, int64
    lengths: Tensor | None  # of the bags, which are summed; None for one vector for each id
    scales: Tensor | None  # a weight for each id


class FirstRows(NamedTuple):
    """A new table's values."""

    make: Callable[[int, torch.device], Tensor]  # that shard's
    seed: int | None  # if `initial.fill_normal` draws them
    padding: int | None
    dtype: torch.dtype
    declaration: str


class TableStore(ABC):
    """Where tables' rows are kept and how they are exchanged. Each strategy supplies one."""

    rank = -1  # of this process's shard, or -1 if no shard is its own
    shards: int
    tables_made = 0
    across: Communicator | None = None  # None if a weight here has all of its rows, and then perhaps padding
    device: torch.device  # of a new table

    def __deepcopy__(self, memo: Any) -> "TableStore":
        return self

    @abstractmethod
    def rows_held(self, layout: Layout) -> int:
        """How many rows a weight has in this process."""

    @abstractmethod
    def create(self, shard: "Shard", first: FirstRows) -> Tensor:
        """Give a new table its values, and return this rank's rows."""

    @abstractmethod
    def load(self, shard: "Shard", whole: Tensor) -> Tensor:
        """The same for new values, which every rank passes."""

    @abstractmethod
    def look_up(self, queries: Sequence[Query], signature: str) -> Sequence[Tensor]:
        """One matrix for each query."""

    @abstractmethod
    def gather(self, rows: Tensor, layout: Layout, to: int | None = None) -> Tensor:
        """The whole of something that is sharded like a table: on all ranks, or only on that one."""

    def refuse(self, error: Exception, signature: str) -> NoReturn:
        """In place of `look_up`, on a rank whose input is bad. Ranks that wait for it raise too."""
        raise error

    def pieces(self, shard: "Shard", rows: Tensor) -> Pieces:
        """What this rank saves."""
        return Sharding.pieces(shard, rows)

    def restore(self, shard: "Shard", weight: Tensor, source: Stored) -> Tensor:
        """Load a table from a checkpoint, and return this rank's rows."""
        return Sharding.load(shard, weight, source)

    def note_table(self, table: Any) -> None:  # noqa: B027 - optional
        """A new one, or a copy."""

    def regroup(self) -> None:  # noqa: B027 - optional
        """The ranks have changed. Tables get their new shapes, and a restore must give them values."""

    def separate_gradients(self, parameters: Iterable[Tensor]) -> None:  # noqa: B027 - optional
        """Before clipping: have each row's whole gradient on one rank, so that the ranks' norms add up."""

    @property
    def peers(self) -> Communicator:
        """The ranks that compare their tables as they make them. Other stores leave that to `prepare`."""
        return self.across if self.across is not None and self.rank >= 0 else Alone()


@dataclass
class Shard(Sharding):
    """A table's sharding. Pickled tables hold these fields by name."""

    store: TableStore
    layout: Layout
    width: int
    sparse: bool
    padding_row: int | None  # in this shard
    updater: "weakref.ref[Any] | None" = None  # an optimizer that takes gradients row by row
    place: Any = None  # the store's own note of where the rows are
    uses: Tensor | None = None  # of each row since the last update, from a store whose gradients are dense
    number: int = 0  # among its store's tables, so that two with one name and shape are told apart
    loads: int = 0  # `prepare` compares these counts, since a rank can load only its own rows

    def __str__(self) -> str:
        return str(self.layout)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "updater": None, "uses": None}

    @property
    def across(self) -> Communicator | None:
        return self.store.across

    @property
    def region(self) -> Region | None:
        return Region(self.layout.span(self.store.rank), True) if self.is_partial else None

    def global_shape(self, tensor: Tensor) -> torch.Size:
        return torch.Size((self.layout.rows, *tensor.shape[1:]))

    def pieces(self, tensor: Tensor) -> Pieces:
        return self.store.pieces(self, tensor)

    def load(self, tensor: Tensor, source: Stored) -> Tensor:
        return self.store.restore(self, tensor, source)

    def full(self, tensor: Tensor) -> Tensor:
        is_whole = not self.is_partial and len(tensor) == self.layout.rows
        return tensor if is_whole else self.store.gather(tensor, self.layout)

    def hold(self, weight: Tensor, rows: Tensor, layout: Layout, padding: int | None) -> None:
        """Make these rows the weight. `padding` is the padding row's id."""
        span = layout.span(self.store.rank)
        weight.data, weight.grad, self.layout = rows, None, layout
        self.padding_row = span.index(padding) if padding is not None and padding in span else None

    def check_shape(self, weight: Tensor) -> None:
        """The kernels check no bounds, so this guards them against `weight.data = ...`."""
        expected = self.store.rows_held(self.layout), self.width
        if weight.shape != expected:
            raise ValueError(
                f"its weight has shape {list(weight.shape)} where this rank's shard needs {list(expected)}. "
                "Set a table's values with load_state_dict or from_pretrained"
            )


def shard_of(parameter: Tensor) -> Shard | None:
    """None unless it is a table's weight."""
    sharding = sharding_of(parameter)
    return sharding if isinstance(sharding, Shard) else None


def table_shard(weight: Tensor) -> Shard:
    """The shard of a parameter that must be a table's weight."""
    if (shard := shard_of(weight)) is None:
        raise RuntimeError(REPLACED)
    return shard
