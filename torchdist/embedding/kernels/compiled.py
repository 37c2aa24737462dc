"""The kernels of `reference`, for float32 and float64 on the CPU: tensors in, Numba's loops called."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchdist.embedding import hashing
from torchdist.embedding.kernels import key_loops, reference, route_loops, row_loops
from torchdist.embedding.kernels.forms import (
    FIRST_ID,
    IDS,
    MATRIX,
    Absent,
    Array,
    Bags,
    Feature,
    Index,
    Routed,
    Terms,
    Update,
    one_span,
)

# An empty array stands for None, so that one compilation serves both.
_NOTHING: dict[torch.dtype, Array] = {
    torch.int64: np.empty(0, np.int64),
    torch.float32: np.empty(0, np.float32),
    torch.float64: np.empty(0, np.float64),
}


def _array(tensor: Tensor | None, dtype: torch.dtype = torch.int64) -> Array:
    return _NOTHING[dtype] if tensor is None else tensor.numpy()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _plain(ids: Tensor) -> Tensor:
    return ids if ids.dtype == torch.int64 and ids.is_contiguous() else ids.long().contiguous()


def route(features: Sequence[Feature], shards: int, rank: int, keeps_order: bool) -> Routed:
    held = [(_plain(each.ids), None if each.cuts is None else _plain(each.cuts)) for each in features]
    facts = [
        (*each.numbers(), ids.data_ptr(), _address(cuts))
        for each, (ids, cuts) in zip(features, held, strict=True)
    ]
    counts, ids, lengths, order, links, repeats, places, replies, sizes = map(
        torch.from_numpy, route_loops.route(np.array(facts, np.int64), shards, rank, keeps_order)
    )
    return Routed(counts, Bags(ids, lengths), order, Bags(links, repeats), Bags(places, replies), sizes)


def pool(
    matrices: Sequence[Tensor],
    bags: Bags,
    spans: Array,
    outs: Sequence[Tensor],
    divisors: Tensor | None = None,
    absent: Absent | None = None,
) -> None:
    draws = [each or (-1, 0.0) for each in ([None] * len(matrices) if absent is None else absent.draws)]
    facts = [
        (each.data_ptr(), each.stride(0), each.shape[1], draw[0])
        for each, draw in zip(matrices, draws, strict=True)
    ]
    row_loops.pool(
        np.array(facts, np.int64),
        np.array([draw[1] for draw in draws], np.float64),
        bags.ids.numpy(),
        bags.lengths.numpy(),
        _array(bags.scales, outs[0].dtype),
        spans[spans[:, MATRIX].argsort(kind="stable")],  # so that a table's popular rows stay in the cache
        np.array([each.data_ptr() for each in outs], np.int64),
        _array(divisors),
        _array(None if absent is None else absent.keys),
        _array(None if absent is None else hashing.levels(bags.ids.device), torch.float32),
    )


def sum_terms(terms: Sequence[Terms], width: int) -> tuple[Tensor, Tensor]:
    ids, sources, scales, vectors = reference.flatten(terms, width)
    distinct, numbers = key_loops.distinct(ids.numpy())
    ranks, by_id = np.empty_like(distinct), distinct.argsort()
    ranks[by_id] = np.arange(len(distinct))
    order, counts = map(torch.from_numpy, route_loops.order_by(ranks[numbers], len(distinct)))
    sums = vectors.new_empty(len(distinct), width)
    bags = Bags(sources[order], counts, None if scales is None else scales[order])
    pool([vectors], bags, one_span(len(ids), len(distinct)), [sums])
    return torch.from_numpy(distinct[by_id]), sums


def update(updates: Sequence[Update]) -> None:
    for rule, step, terms, weight, states, padding, uses, stamp in updates:
        (rows, width), like = weight.shape, _NOTHING[weight.dtype]
        parts = [(*map(_address, each.bags), each.vectors.data_ptr()) for each in terms]
        by_span = [part for part, each in zip(parts, terms, strict=True) for _ in range(len(each.spans))]
        spans = np.concatenate([each.spans for each in terms])
        ordered = row_loops.sort_terms(np.array(by_span, np.int64), spans, rows, width, padding, like)
        held = map(_address, (weight, *(*states, None, None)[:2], uses))
        row_loops.update(int(rule), np.array(step, like.dtype), *ordered, width, *held, stamp)


def find(indexes: Sequence[Index], keys: Tensor, spans: Array, out: Tensor) -> None:
    facts = np.array([(slots.data_ptr(), held.data_ptr(), len(slots)) for slots, held in indexes], np.int64)
    by_index = spans[spans[:, MATRIX].argsort(kind="stable")][:, [MATRIX, FIRST_ID, IDS]]
    key_loops.find(facts, keys.numpy(), np.ascontiguousarray(by_index), out.numpy())


def insert(indexes: Sequence[Index], firsts: Sequence[int]) -> None:
    for (slots, held), first in zip(indexes, firsts, strict=True):
        key_loops.insert(slots.numpy(), held.numpy(), first)
