"""Cuts one query into a request for each rank that holds some of its rows, and joins the replies."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchdist.embedding import kernels
from torchdist.embedding.layout import DISTRIBUTED, Layout
from torchdist.embedding.shards import Query
from torchdist.raw import split_into


class Request(NamedTuple):
    """What one shard is asked for. Its reply has a vector for each bag, or else for each row."""

    rows: Tensor
    lengths: Tensor | None
    scales: Tensor | None

    @property
    def vectors(self) -> int:
        return (self.rows if self.lengths is None else self.lengths).shape[0]


class WholeBags:
    """Routes bags of a table that one rank holds. They go as they are."""

    def __init__(self, query: Query, owner: int) -> None:
        self._owner = owner
        self.requests = {owner: Request(query.ids, query.lengths, query.scales)}

    def join(self, replies: dict[int, Tensor]) -> Tensor:
        return replies[self._owner]

    def split(self, gradient: Tensor, outs: dict[int, Tensor]) -> None:
        outs[self._owner].copy_(gradient)

    def restore_order(self, values: Tensor) -> Tensor:
        return values


class SplitBags:
    """Routes bags of a distributed table. Each rank that has rows of a bag sums them."""

    def __init__(self, query: Query, shards: int) -> None:
        assert query.lengths is not None
        self._bags = len(query.lengths)
        cut = kernels.for_tensor(query.ids).split_bags(query.ids, query.lengths, shards)
        self._order, rows, lengths, origins, id_counts, bag_counts = cut
        scales = (
            [None] * shards if query.scales is None else query.scales[self._order].split_with_sizes(id_counts)
        )
        self._origins = origins.split_with_sizes(bag_counts)
        parts = zip(
            rows.split_with_sizes(id_counts), lengths.split_with_sizes(bag_counts), scales, strict=True
        )
        self.requests = {owner: Request(*part) for owner, part in enumerate(parts)}

    def join(self, replies: dict[int, Tensor]) -> Tensor:
        out = replies[0].new_zeros(self._bags, replies[0].shape[1])
        for owner, origins in enumerate(self._origins):
            kernels.for_tensor(out).add_rows(out, origins, replies[owner])
        return out

    def split(self, gradient: Tensor, outs: dict[int, Tensor]) -> None:
        gradient = gradient.contiguous()
        for owner, origins in enumerate(self._origins):
            kernels.for_tensor(gradient).pool(gradient, origins, None, None, outs[owner])

    def restore_order(self, values: Tensor) -> Tensor:
        """From one value for each id of the requests, to one for each of the query's."""
        return torch.empty_like(values).index_copy_(0, self._order, values)


class DistinctRows:
    """Routes plain ids. Each row is asked for once, and its gradients are summed before they leave."""

    def __init__(self, query: Query, layout: Layout) -> None:
        ids, stride = query.ids, len(layout.span(0))
        spread = layout.target == DISTRIBUTED
        keys = ids % layout.shards * stride + ids // layout.shards if spread else ids  # by owner, then by row
        self._order, distinct, self._counts = kernels.for_tensor(keys).group(keys)
        if spread:
            sizes = torch.bincount(distinct // stride, minlength=layout.shards).tolist()
            self.requests = {
                owner: Request(rows, None, None)
                for owner, rows in enumerate((distinct % stride).split(sizes))
            }
        else:
            self.requests = {layout.target: Request(distinct, None, None)}

    def join(self, replies: dict[int, Tensor]) -> Tensor:
        numbers = kernels.for_tensor(self._counts).bag_numbers(self._counts, len(self._order))
        places = torch.empty_like(numbers).index_copy_(0, self._order, numbers)
        return torch.cat([replies[owner] for owner in self.requests]).index_select(0, places)

    def split(self, gradient: Tensor, outs: dict[int, Tensor]) -> None:
        gradient = gradient.contiguous()
        sums = gradient.new_empty(len(self._counts), gradient.shape[1])
        kernels.for_tensor(gradient).pool(gradient, self._order, self._counts, None, sums)
        split_into(sums, [outs[owner] for owner in self.requests])

    def restore_order(self, values: Tensor) -> Tensor:
        raise AssertionError("only bags have weights")


Route = WholeBags | SplitBags | DistinctRows


def route(query: Query, layout: Layout) -> Route:
    if query.lengths is None:
        return DistinctRows(query, layout)
    if layout.target == DISTRIBUTED and layout.shards > 1:
        return SplitBags(query, layout.shards)
    return WholeBags(query, max(layout.target, 0))
