"""The kernels of `reference`, for contiguous float32 and float64 on the CPU: tensors in, loops called."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdist.embedding.kernels import loops, reference
from torchdist.embedding.kernels.reference import Rule, SparseRows, UpdateArgs

_NO_INDICES = np.empty(0, np.int64)


def _scales(scales: Tensor | None, like: Any) -> Any:
    """An empty array stands for None, so that one compilation serves both."""
    return np.empty(0, like.dtype) if scales is None else scales.contiguous().numpy()


def group(ids: Tensor) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, loops.group(ids.numpy())))


def bag_numbers(lengths: Tensor, total: int) -> Tensor:
    return torch.from_numpy(loops.bag_numbers(lengths.numpy(), total))


def split_bags(ids: Tensor, lengths: Tensor, shards: int) -> tuple[Any, ...]:
    *arrays, id_counts, bag_counts = loops.split_bags(ids.numpy(), lengths.numpy(), shards)
    return *map(torch.from_numpy, arrays), id_counts.tolist(), bag_counts.tolist()


def pool(weight: Tensor, ids: Tensor, lengths: Tensor | None, scales: Tensor | None, out: Tensor) -> None:
    rows = weight.numpy()
    loops.pool(
        rows,
        ids.numpy(),
        _NO_INDICES if lengths is None else lengths.numpy(),
        _scales(scales, rows),
        out.numpy(),
    )


def add_rows(out: Tensor, places: Tensor, rows: Tensor) -> None:
    loops.add_rows(out.numpy(), places.numpy(), rows.numpy())


sum_terms = functools.partial(reference.sum_terms, group=group, pool=pool)


def update(rule: Rule, step: UpdateArgs, terms: SparseRows, weight: Tensor, states: Sequence[Tensor]) -> None:
    rows = weight.numpy()
    arrays = [state.numpy().reshape(len(rows), -1) for state in states] + [np.empty((0, 0), rows.dtype)] * 2
    gradient = terms.sources.numpy(), _scales(terms.scales, rows), terms.vectors.numpy()
    loops.update(
        int(rule), np.array(step, rows.dtype), *loops.group(terms.ids.numpy()), *gradient, rows, *arrays[:2]
    )
