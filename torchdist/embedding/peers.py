"""The store in which the training ranks hold the rows themselves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.relayed import Alone
from torchdist.embedding.layout import Layout
from torchdist.embedding.lookup import Lookup, LookupFunction, raise_complaints
from torchdist.embedding.packing import SendBuffer
from torchdist.embedding.shards import FirstRows, Query, Shard


class PeerStore:
    def __init__(
        self,
        device: torch.device,
        team: Communicator | None = None,
        gradient_factor: Callable[[], float] = lambda: 1.0,
    ) -> None:
        """The ranks' gradients are summed, and then multiplied by `gradient_factor()`."""
        self.device, self._gradient_factor = device, gradient_factor
        self._team = team if team is not None and team.size > 1 else Alone()
        self.rank, self.shards = self._team.rank, self._team.size
        self.holds_all = self.shards == 1

    def __deepcopy__(self, memo: Any) -> "PeerStore":
        return self

    def __reduce__(self) -> Any:
        if not self.holds_all:
            raise RuntimeError(
                "This rank holds only a part of a sharded table, so it cannot be pickled. "
                "Call strategy.state_dict(model) on every rank, and save that."
            )
        return PeerStore, (self.device,)

    def rows_held(self, layout: Layout) -> int:
        return len(layout.span(self.rank))

    def agree(self, value: Any, signature: str) -> list[Any]:
        return self._team.gather_values(value, signature)

    def create(self, shard: Shard, first: FirstRows) -> Tensor:
        return first.make(self.rank, self.device)

    def load(self, shard: Shard, whole: Tensor) -> Tensor:
        return shard.layout.cut(whole, self.rank)

    def look_up(self, queries: Sequence[Query] | Exception, signature: str) -> Sequence[Tensor]:
        if isinstance(queries, Exception):
            complaint = type(queries).__name__, str(queries)
            raise_complaints(
                SendBuffer([[]] * self.shards, self.rank, self.device).send(self._team, signature, complaint)[
                    1
                ]
            )
            raise queries
        inputs = [query.weight for query in queries] + [query.scales for query in queries]
        outputs: Sequence[Tensor] = LookupFunction.apply(
            Lookup(queries, self._team, signature), self._gradient_factor, *inputs
        )
        return outputs

    def gather(self, rows: Tensor, layout: Layout, to: int | None = None) -> Tensor:
        rows = rows.detach()
        if self.holds_all:
            return rows.clone()
        parts = self._team.all_to_all(
            [rows if to in (None, rank) else rows[:0] for rank in range(self.shards)], "full_weight"
        )
        if to not in (None, self.rank):
            return rows.new_empty(0, *rows.shape[1:])
        whole = rows.new_empty(layout.rows, *rows.shape[1:])
        for rank, part in enumerate(parts):
            layout.cut(whole, rank).copy_(part)
        return whole

    def scatter(self, whole: Tensor, layout: Layout) -> Tensor:
        parts = [layout.cut(whole, rank) if self.rank == 0 else whole[:0] for rank in range(self.shards)]
        return self._team.all_to_all(parts, "from_pretrained")[0]

    def all_reduce(self, tensor: Tensor, op: str, name: str) -> Tensor:
        return self._team.all_reduce(tensor, op, name)
