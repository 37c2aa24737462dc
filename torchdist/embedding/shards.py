"""A table's `Sharding`, and the interface of the store that keeps its rows."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.relayed import Alone
from torchdist.embedding.growing import state
from torchdist.embedding.growing.rows import KEYS, KeyedRows
from torchdist.embedding.growing.state import Tensors
from torchdist.embedding.kernels.forms import Feature
from torchdist.embedding.layout import Layout
from torchdist.regions import Region, Stored
from torchdist.sharding import Pieces, Sharding, sharding_of

REPLACED = "A sharded table's weight was replaced. Use load_state_dict or from_pretrained instead."


class Query(NamedTuple):
    """One table's part of a lookup. Its types and shapes are checked; `inputs.settle` checks its values."""

    weight: Tensor
    feature: Feature
    scales: Tensor | None  # a weight for each id
    averages: bool
    label: Callable[[], str]  # for errors
    is_unsigned: bool = False


Answer = Callable[[], Sequence[Tensor]]  # gives one matrix for each query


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
    global_step: Callable[[], int] | None = None
    may_lag = False  # whether an update may have begun before the last one did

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

    def prefetch(self, queries: Sequence[Query], signature: str) -> Answer:
        """`look_up` in two parts. The first does whatever does not depend on the rows."""
        kept = [query._replace(feature=query.feature.copied()) for query in queries]
        return functools.partial(self.look_up, kept, signature)

    @abstractmethod
    def gather(self, rows: Tensor, layout: Layout, to: int | None = None) -> Tensor:
        """The whole of something that is sharded like a table: on all ranks, or only on that one."""

    def refuse(self, error: Exception, weights: Sequence[Tensor], signature: str, is_async: bool) -> Answer:
        """In place of a lookup, on a rank whose input is bad. It or its answer raises."""
        raise error

    def pieces(self, shard: "Shard", rows: Tensor) -> Pieces:
        """What this rank saves."""
        return Sharding.pieces(shard, rows)

    def restore(self, shard: "Shard", weight: Tensor, source: Stored) -> Tensor:
        """Load a table from a checkpoint, and return this rank's rows."""
        return Sharding.load(shard, weight, source)

    def step_now(self, keyed: KeyedRows) -> int:
        """With no strategy, a table counts its own updates."""
        return keyed.history.clock - keyed.history.offset if self.global_step is None else self.global_step()

    def key_store(self) -> "KeyStore":
        raise ValueError(
            "A table that grows (num_embeddings=None) changes its shape, which XLA would compile anew at "
            "every step. Under the tpu strategy, give it a fixed size and take the ids modulo that."
        )

    def note_table(self, table: Any) -> None:  # noqa: B027 - optional
        """A new one, or a copy."""

    def regroup(self, term: int) -> None:  # noqa: B027 - optional
        """The ranks have changed. Tables get their new shapes, and a restore must give them values."""

    def separate_gradients(self, parameters: Iterable[Tensor]) -> None:  # noqa: B027 - optional
        """Before clipping: have each row's whole gradient on one rank, so that the ranks' norms add up."""

    @property
    def peers(self) -> Communicator:
        """The ranks that compare their tables as they make them. Other stores leave that to `prepare`."""
        return self.across if self.across is not None and self.rank >= 0 else Alone()


class KeyStore(ABC):
    """What a store does for the tables that grow."""

    @abstractmethod
    def read(self, shard: "Shard", weight: Tensor, since: int | None = None) -> list[Tensors]:
        """From every shard: `state.export`, or with `since`, `state.changes`."""

    @abstractmethod
    def own_part(self, shard: "Shard", weight: Tensor) -> list[Tensors]:
        """What this rank saves."""

    @abstractmethod
    def load(self, shard: "Shard", weight: Tensor, whole: dict[str, Any], is_checkpoint: bool) -> None:
        """From what `state.completed` gives, which every rank passes."""

    def after_update(self, tables: Sequence[tuple["Shard", Tensor]]) -> None:  # noqa: B027 - optional
        """Evict from those that are full."""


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
    keyed: KeyedRows | None = None  # if the table grows. Its layout then has no rows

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

    @property
    def is_keyed(self) -> bool:
        return self.keyed is not None

    @property
    def keys(self) -> KeyedRows:
        """`keyed`, of a table that is known to grow."""
        assert self.keyed is not None
        return self.keyed

    def own_rows(self, entries: dict[str, Any]) -> dict[str, Any]:
        if KEYS not in entries:
            raise ValueError("This optimizer's state is not of a table that grows: it has no keys.")
        is_cut = self.is_partial and self.store.rank >= 0
        return state.own_rows(entries, self.layout, self.store.rank) if is_cut else entries

    def global_shape(self, tensor: Tensor) -> torch.Size:
        return torch.Size((self.layout.rows, *tensor.shape[1:]))

    def pieces(self, tensor: Tensor) -> Pieces:
        return self.store.pieces(self, tensor)

    def load(self, tensor: Tensor, source: Stored) -> Tensor:
        return self.store.restore(self, tensor, source)

    def full(self, tensor: Tensor) -> Tensor:
        if self.is_keyed:  # an optimizer's state, whose keys are gathered in the same order
            return self.store.peers.all_gather(tensor.to(self.store.device), "state_dict(optimizer)")[0]
        is_whole = not self.is_partial and len(tensor) == self.layout.rows
        return tensor if is_whole else self.store.gather(tensor, self.layout)

    def hold(self, weight: Tensor, rows: Tensor, layout: Layout, padding: int | None) -> None:
        """Make these rows the weight. `padding` is the padding row's id."""
        span = layout.span(self.store.rank)
        weight.data, weight.grad, self.layout = rows, None, layout
        self.padding_row = span.index(padding) if padding is not None and padding in span else None

    def check_shape(self, weight: Tensor) -> None:
        """The kernels check no bounds, so this guards them against `weight.data = ...`."""
        expected = (
            self.store.rows_held(self.layout) if self.keyed is None else len(self.keyed.admitted),
            self.width,
        )
        if self.keyed is not None and self.keyed.is_lost:
            raise ValueError("its rows were lost with a rank. Pass its model to the Checkpointer")
        if not weight.is_contiguous():
            weight.data = weight.detach().contiguous()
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
