"""Sharded tables as one padded tensor whose rows XLA cuts into blocks. Ids are checked on the host."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdist.embedding import inputs
from torchdist.embedding.kernels import reference
from torchdist.embedding.layout import Layout
from torchdist.embedding.shards import FirstRows, Query, Shard, TableStore, table_shard
from torchdist.strategies.tpu import placing
from torchdist.strategies.tpu.runtime import Runtime


def _note_use(weight: Tensor, shard: Shard, ids: Tensor, counts: Tensor, gradient: Tensor | None) -> None:
    """For td.optim, which leaves the other rows alone."""
    if gradient is not None and shard.updater is not None:
        if shard.uses is None or weight.grad is None:
            shard.uses = counts.new_zeros(len(weight))
        shard.uses = shard.uses.index_add(0, ids, counts)


class XlaStore(TableStore):
    """Keeps each table as one tensor, which is whole to the loop. XLA exchanges its rows."""

    device = torch.device("cpu")  # `prepare` moves a table, as it does any layer

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.shards = runtime, runtime.devices

    def create(self, shard: Shard, first: FirstRows) -> Tensor:
        layout, shard.place = shard.layout, first.padding
        whole = torch.empty(layout.rows, shard.width, dtype=first.dtype, device="cpu")
        for rank in range(self.shards):
            layout.cut(whole, rank).copy_(first.make(rank, self.device))
        return placing.padded(whole, 0, self.shards)

    def load(self, shard: Shard, whole: Tensor) -> Tensor:
        return placing.padded(whole, 0, self.shards)

    def rows_held(self, layout: Layout) -> int:
        return layout.rows + -layout.rows % self.shards

    def gather(self, rows: Tensor, layout: Layout, to: int | None = None) -> Tensor:
        return rows.detach()[: layout.rows].clone()

    def look_up(self, queries: Sequence[Query], signature: str) -> Sequence[Tensor]:
        settled = list(map(inputs.settle, queries))
        return [
            inputs.averaged(query, each, self._look_up(query.weight, each))
            for query, each in zip(queries, settled, strict=True)
        ]

    def _look_up(self, weight: Tensor, query: inputs.Settled) -> Tensor:
        ids, shard = query.ids, table_shard(weight)
        columns = [
            ids,
            torch.ones(len(ids), device="cpu") if shard.place is None else (ids != shard.place).float(),
        ]
        # XLA aborts on indices that it cannot cut evenly. Each new number of ids in bags would also be a new
        # program, so that is rounded up further. The extra ids go in a bag of their own.
        count = len(ids) if query.lengths is None else max(64, 1 << (len(ids) - 1).bit_length())
        extra = count + -count % self.shards - len(ids)
        columns = [F.pad(each, (0, extra)) for each in columns]
        if query.lengths is not None:
            bags = len(query.lengths)
            columns.append(F.pad(reference.bag_numbers(query.lengths, len(ids)), (0, extra), value=bags))
        if weight.device.type == "xla":
            columns = self._runtime.send(columns, 0)
        vectors = F.embedding(columns[0], weight, padding_idx=shard.place)
        if vectors.requires_grad:
            vectors.register_hook(functools.partial(_note_use, weight, shard, *columns[:2]))
        if query.lengths is None:
            return self._first_rows(vectors, len(ids))
        if query.scales is not None:
            scales = self._confined(F.pad(self._confined(query.scales, None), (0, extra)), None)
            vectors = vectors * scales[:, None]
        sums = vectors.new_zeros(bags + 1, shard.width).index_add(0, columns[2], vectors)
        return self._first_rows(sums, bags)

    def _first_rows(self, vectors: Tensor, rows: int) -> Tensor:
        if rows % self.shards:
            vectors = self._confined(vectors, None)  # XLA miscompiles a slice that one device holds alone
        return self._confined(vectors[:rows], 0)

    def _confined(self, tensor: Tensor, dim: int | None) -> Tensor:
        """A copy that is cut evenly along that dimension, or not at all, as its gradient will be.

        Left alone, the table's own cut would spread to operations whose indices may not divide.
        """
        copy = tensor.clone()
        if copy.device.type == "xla":
            self._runtime.shard_evenly(copy, dim)
            if copy.requires_grad:
                copy.register_hook(lambda gradient: self._confined(gradient, dim))
        return copy
