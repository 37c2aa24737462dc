"""The store in which the training ranks hold the rows themselves."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.relayed import Alone
from torchdist.embedding.layout import Layout
from torchdist.embedding.lookup import Lookup, LookupFunction, raise_complaints
from torchdist.embedding.packing import SendBuffer
from torchdist.embedding.shards import FirstRows, Query, Shard, TableStore, table_shard


class PeerStore(TableStore):
    """Each rank holds a shard, and answers the others' lookups. A lone rank holds everything."""

    def __init__(
        self,
        device: torch.device,
        comm: Communicator | None = None,
        gradient_factor: Callable[[], float] = lambda: 1.0,
        seat: tuple[int, int] | None = None,
    ) -> None:
        """The ranks' gradients are summed, and then multiplied by `gradient_factor()`.

        A joiner gives the rank and size to assume until it is admitted, so that it never holds a whole table.
        """
        self.device, self._gradient_factor = device, gradient_factor
        self._comm = comm if comm is not None and comm.is_plural else Alone()
        self.rank, self.shards = self._comm.rank, self._comm.size
        if seat is not None:
            self.rank, self.shards = min(seat[0], seat[1] - 1), seat[1]
        self.across = self._comm if self._comm.is_plural else None
        self._tables = weakref.WeakKeyDictionary[Any, int | None]()  # each one's target in the first group

    def note_table(self, table: Any) -> None:
        self._tables[table] = None

    def regroup(self) -> None:
        self.rank, self.shards = self._comm.rank, self._comm.size
        for table, first in list(self._tables.items()):
            weight, shard = table.weight, table_shard(table.weight)
            target = self._tables[table] = shard.layout.target if first is None else first
            layout = Layout(shard.layout.rows, self.shards, target if target < 0 else target % self.shards)
            weight.data = weight.new_empty(0, shard.width)  # first, or both would be in memory
            # Not zeros: a table that no checkpoint restores must not pass for one that has values.
            rows = weight.new_full((self.rows_held(layout), shard.width), torch.nan)
            shard.hold(weight, rows, layout, table.padding_idx)

    def _check_admitted(self) -> None:
        if self.shards != self._comm.size:
            raise RuntimeError(
                "A process that joins a job cannot read a table in its set-up, since the other ranks hold "
                "the rows. Move that into the function that checkpointer.run calls."
            )

    def __reduce__(self) -> Any:
        if self.shards > 1:
            raise RuntimeError(
                "This rank holds only a part of a sharded table, so it cannot be pickled. "
                "Call strategy.state_dict(model) on every rank, and save that."
            )
        return PeerStore, (self.device,)

    def rows_held(self, layout: Layout) -> int:
        return len(layout.span(self.rank))

    def create(self, shard: Shard, first: FirstRows) -> Tensor:
        return first.make(self.rank, self.device)

    def load(self, shard: Shard, whole: Tensor) -> Tensor:
        return shard.layout.cut(whole, self.rank)

    def refuse(self, error: Exception, signature: str) -> NoReturn:
        nothing = SendBuffer([[]] * self.shards, self.rank, self.device)
        raise_complaints(nothing.send(self._comm, signature, (type(error).__name__, str(error)))[1])
        raise error

    def look_up(self, queries: Sequence[Query], signature: str) -> Sequence[Tensor]:
        self._check_admitted()
        inputs = [query.weight for query in queries] + [query.scales for query in queries]
        outputs: Sequence[Tensor] = LookupFunction.apply(
            Lookup(queries, self._comm, signature), self._gradient_factor, *inputs
        )
        return outputs

    def gather(self, rows: Tensor, layout: Layout, to: int | None = None) -> Tensor:
        self._check_admitted()
        rows = rows.detach()
        if self.shards == 1:
            return rows.clone()
        parts = self._comm.all_to_all(
            [rows if to in (None, rank) else rows[:0] for rank in range(self.shards)], "full_weight"
        )
        if to not in (None, self.rank):
            return rows.new_empty(0, *rows.shape[1:])
        whole = rows.new_empty(layout.rows, *rows.shape[1:])
        for rank, part in enumerate(parts):
            layout.cut(whole, rank).copy_(part)
        return whole
