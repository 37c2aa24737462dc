"""The kernels in torch operations, for any device and dtype."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Rule(enum.IntEnum):
    """An optimizer's formula for one row."""

    SGD = 0
    MOMENTUM = 1
    NESTEROV = 2
    ADAGRAD = 3
    ROWWISE_ADAGRAD = 4
    ADAM = 5


class UpdateArgs(NamedTuple):
    """The numbers of one update. The gradient is `factor * sum + decay * weight`."""

    rate: float
    factor: float = 1.0
    decay: float = 0.0
    shrink: float = 1.0  # decoupled weight decay
    eps: float = 0.0
    first: float = 0.0  # momentum, or 1 - beta1
    second: float = 0.0  # 1 - beta2


class SparseRows(NamedTuple):
    """A gradient that is not yet summed: row `ids[i]` gets `scales[i] * vectors[sources[i]]`."""

    ids: Tensor
    sources: Tensor
    scales: Tensor | None
    vectors: Tensor

    @classmethod
    def of(cls, ids: Tensor, vectors: Tensor) -> "SparseRows":
        return cls(ids, torch.arange(len(ids), device=ids.device), None, vectors)


def group(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The stable order that sorts them, the distinct ones, and how often each occurs."""
    ordered, order = ids.sort(stable=True)
    distinct, counts = ordered.unique_consecutive(return_counts=True)
    return order, distinct, counts


def bag_numbers(lengths: Tensor, total: int) -> Tensor:
    return torch.repeat_interleave(lengths, output_size=total)


def split_bags(
    ids: Tensor, lengths: Tensor, shards: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, list[int], list[int]]:
    """Cut each bag into one for each shard that holds any of its ids, and sort by shard.

    Returns the ids' order and local rows, the new bags' lengths and origins, and each shard's numbers of
    ids and of bags.
    """
    owners, order = (ids % shards).sort(stable=True)
    bags = max(len(lengths), 1)
    keys, new_lengths = (owners * bags + bag_numbers(lengths, len(ids))[order]).unique_consecutive(
        return_counts=True
    )
    counts = [torch.bincount(each, minlength=shards).tolist() for each in (owners, keys // bags)]
    return order, ids[order] // shards, new_lengths, keys % bags, counts[0], counts[1]


def pool(weight: Tensor, ids: Tensor, lengths: Tensor | None, scales: Tensor | None, out: Tensor) -> None:
    """Sum each bag's rows into `out`. With no lengths, each id is a bag."""
    if not len(ids):
        out.zero_()
    elif lengths is None:
        torch.index_select(weight, 0, ids, out=out)
    else:
        out.copy_(
            F.embedding_bag(ids, weight, lengths.cumsum(0) - lengths, mode="sum", per_sample_weights=scales)
        )


def add_rows(out: Tensor, places: Tensor, rows: Tensor) -> None:
    out.index_add_(0, places, rows)


def sum_terms(
    terms: SparseRows, group: Callable[..., Any] = group, pool: Callable[..., None] = pool
) -> tuple[Tensor, Tensor]:
    """The distinct rows, sorted, and the gradient of each."""
    order, rows, counts = group(terms.ids)
    sums = terms.vectors.new_empty(len(rows), terms.vectors.shape[1])
    pool(
        terms.vectors,
        terms.sources[order],
        counts,
        None if terms.scales is None else terms.scales[order],
        sums,
    )
    return rows, sums


def update(rule: Rule, step: UpdateArgs, terms: SparseRows, weight: Tensor, states: Sequence[Tensor]) -> None:
    """Change the rows that have a gradient, and their state, and nothing else."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    scales = None if terms.scales is None else terms.scales.to(dtype)
    rows, sums = sum_terms(terms._replace(scales=scales, vectors=terms.vectors.to(dtype)))
    new = [state[rows] for state in states]
    weight[rows] = _updated(rule, step, sums, weight[rows].to(dtype), new).to(weight.dtype)
    for state, part in zip(states, new, strict=True):
        state[rows] = part


def update_where(
    used: Tensor, rule: Rule, step: UpdateArgs, sums: Tensor, weight: Tensor, states: Sequence[Tensor]
) -> None:
    """The same from a dense gradient and a mask of rows, with no shape that depends on the ids."""
    dtype, new = torch.promote_types(weight.dtype, torch.float32), [state.clone() for state in states]
    values = _updated(rule, step, sums.to(dtype), weight.to(dtype), new).to(weight.dtype)
    for old, changed in zip([weight, *states], [values, *new], strict=True):
        old.copy_(torch.where(used if old.dim() == 1 else used[:, None], changed, old))


def _updated(rule: Rule, step: UpdateArgs, sums: Tensor, values: Tensor, new: list[Tensor]) -> Tensor:
    """The rows' new values. `new` holds their state, and is changed in place."""
    change = gradient = step.factor * sums + step.decay * values
    if rule in (Rule.MOMENTUM, Rule.NESTEROV):
        change = new[0].mul_(step.first).add_(gradient)
        change = gradient + step.first * change if rule == Rule.NESTEROV else change
    elif rule == Rule.ADAGRAD:
        change = gradient / (new[0].add_(gradient.square()).sqrt() + step.eps)
    elif rule == Rule.ROWWISE_ADAGRAD:
        change = gradient / (new[0].add_(gradient.square().mean(1)).sqrt() + step.eps)[:, None]
    elif rule == Rule.ADAM:
        change = new[0].lerp_(gradient, step.first) / (
            new[1].lerp_(gradient.square(), step.second).sqrt() + step.eps
        )
    return step.shrink * values - step.rate * change
