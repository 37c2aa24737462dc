"""What the rest of torchdist knows about a parameter that is one rank's shard of a table."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchdist.embedding.layout import Layout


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


class TableStore(Protocol):
    """Where rows are kept and how they are exchanged. Each strategy supplies one."""

    rank: int  # of this process's shard, or -1 if it has none
    shards: int
    holds_all: bool  # whether each weight here has all of its table's rows, and then perhaps padding
    device: torch.device  # of a new table

    def rows_held(self, layout: Layout) -> int:
        """Of a weight here."""

    def agree(self, value: Any, signature: str) -> list[Any]:
        """Every rank's value."""

    def create(self, shard: "Shard", first: FirstRows) -> Tensor:
        """Give a new table its values, and return this rank's rows."""

    def load(self, shard: "Shard", whole: Tensor) -> Tensor:
        """The same for new values, which every rank passes."""

    def look_up(self, queries: Sequence[Query] | Exception, signature: str) -> Sequence[Tensor]:
        """One matrix for each query. If any rank passes an exception instead, all raise it."""

    def gather(self, rows: Tensor, layout: Layout, to: int | None = None) -> Tensor:
        """The whole of something that is sharded like a table: on all ranks, or only on that one."""

    def scatter(self, whole: Tensor, layout: Layout) -> Tensor:
        """This rank's rows of the chief's tensor."""

    def all_reduce(self, tensor: Tensor, op: str, name: str) -> Tensor: ...


@dataclass
class Shard:
    store: TableStore
    layout: Layout
    width: int
    sparse: bool
    padding_row: int | None  # in this shard
    updater: "weakref.ref[Any] | None" = None  # an optimizer that takes gradients row by row
    place: Any = None  # the store's own note of where the rows are
    uses: Tensor | None = None  # of each row since the last update, from a store whose gradients are dense

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "updater": None, "uses": None}

    def check_shape(self, weight: Tensor) -> None:
        """The kernels check no bounds, so this guards them against `weight.data = ...`."""
        expected = self.store.rows_held(self.layout), self.width
        if weight.shape != expected:
            raise ValueError(
                f"its weight has shape {list(weight.shape)} where this rank's shard needs {list(expected)}. "
                "Set a table's values with load_state_dict or from_pretrained"
            )

    @property
    def is_partial(self) -> bool:
        return not self.store.holds_all


def shard_of(parameter: Tensor) -> Shard | None:
    shard: Shard | None = vars(parameter).get("_torchdist_shard")
    return shard


def partial_shard_of(parameter: Tensor) -> Shard | None:
    """As `shard_of`, but None where one rank holds everything."""
    shard = shard_of(parameter)
    return shard if shard is not None and shard.is_partial else None


def mark(parameter: Tensor, shard: Shard) -> None:
    vars(parameter)["_torchdist_shard"] = shard
