"""Checks that every replica was given the same dataset, without loading any row."""

import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from torchdist import trees
from torchdist.callsite import warn
from torchdist.collectives.communicator import Communicator
from torchdist.errors import ReplicaMismatchError, name_ranks

_SAMPLED_ROWS = 32
_SAMPLED_COLUMNS = 256
_SAME_SPLIT = (
    "Every rank must build the same dataset: seed the split with a generator of its own, as in "
    "random_split(..., generator=torch.Generator().manual_seed(0)) or train_test_split(..., seed=0). "
    "If each rank is meant to have "
    "its own data, pass sharded=True."
)


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _parts(rows: Any) -> Iterator[Any]:
    """The columns of a few rows."""
    for index in range(0, len(rows), max(1, len(rows) // _SAMPLED_ROWS)):
        row = rows[index]
        yield from [row] if isinstance(row, list) else (trees.fields(row) or {0: row}).values()


def _sample(rows: Any) -> list[float]:
    """A few numbers that change if the rows or their order do."""
    numbers = []
    for part in _parts(rows):
        if isinstance(part, Tensor) and part.layout == torch.strided and not part.is_meta:
            numbers.append(float(part.detach().reshape(-1)[:_SAMPLED_COLUMNS].cpu().abs().double().sum()))
        elif isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            numbers.append(float(np.abs(part.flat[:_SAMPLED_COLUMNS].astype(float)).sum()))
        elif isinstance(part, int | float | np.integer | np.floating):
            numbers.append(float(part))
    return numbers


def _checksum(value: Any) -> float:
    return zlib.crc32(repr(value).encode()) % 997  # small, since it is compared as a float


def _sample_text(rows: Any) -> list[float]:
    """The same for strings and lists of tokens. A path's folder may differ between hosts."""
    found = []
    for part in _parts(rows):
        if isinstance(part, str | os.PathLike):
            found.append(_checksum(os.path.basename(part)[:_SAMPLED_COLUMNS]))
        elif isinstance(part, list):
            found.append(_checksum([each for each in part[:_SAMPLED_COLUMNS] if isinstance(each, int)]))
    return found


def _fingerprint(dataset: Any) -> tuple[list[int], list[float], list[float]]:
    """Checksums of its splits; samples of its rows; samples of attributes that may be its rows."""
    if isinstance(dataset, Subset):
        splits, rows, hints = _fingerprint(dataset.dataset)
        indices = dataset.indices.cpu() if isinstance(dataset.indices, Tensor) else dataset.indices
        return [*splits, zlib.crc32(repr(np.asarray(indices).tolist()).encode())], rows, hints
    if isinstance(dataset, ConcatDataset):
        splits, rows, hints = (
            [x for part in parts for x in part]
            for parts in zip(*map(_fingerprint, dataset.datasets), strict=True)
        )
        return splits, rows, hints
    if isinstance(dataset, TensorDataset):
        return [], [number for tensor in dataset.tensors for number in _sample(tensor)], []
    if type(dataset) in (list, tuple, range) or isinstance(dataset, Tensor | np.ndarray):
        return [], _sample(dataset), _sample_text(dataset)
    if type(dataset).__module__ == "datasets.arrow_dataset":  # it has no public way to say which rows it kept
        table, order = dataset.data, dataset._indices
        kept = [] if order is None else [zlib.crc32(order.column(0).to_numpy().tobytes())]
        places = range(0, len(table), max(1, len(table) // _SAMPLED_ROWS))
        # A path or a vector may differ between hosts.
        return kept, [], [_checksum(table.slice(row, 1).to_pylist()) for row in places]
    size = length_of(dataset)
    columns = [
        value
        for value in getattr(dataset, "__dict__", {}).values()
        if isinstance(value, Tensor | np.ndarray | list) and length_of(value) == size
    ]
    return [], [], [number for column in columns for number in (*_sample(column), *_sample_text(column))]


def _close(first: list[float], second: list[float]) -> bool:
    # Hosts may round their preprocessing differently.
    return len(first) == len(second) and bool(
        np.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)
    )


def _check_lengths(lengths: list[tuple[int, int | None]]) -> None:
    (first, expected), *others = lengths
    if odd := {rank: length for rank, length in others if length != expected}:
        raise ReplicaMismatchError(
            f"The dataset has a different length on each rank: {expected} on rank {first} but "
            f"{odd[min(odd)]} on rank {min(odd)}. {_SAME_SPLIT}",
            odd,
        )


def check_same_length(dataset: Any, comm: Communicator) -> None:
    _check_lengths(list(enumerate(comm.gather_values(length_of(dataset), "iter(loader)"))))


def summarise(loader: Any, indexed: bool) -> list[Any]:
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    return [length_of(dataset), *(_fingerprint(dataset) if indexed else ([], [], []))]


def compare(summaries: list[tuple[int, list[Any]]]) -> None:
    """Each rank's with the first."""
    _check_lengths([(rank, summary[0]) for rank, summary in summaries])
    (first, (_, splits, rows, hints)), *others = summaries
    if odd := [rank for rank, theirs in others if theirs[1] != splits or not _close(theirs[2], rows)]:
        raise ReplicaMismatchError(
            f"The dataset on {name_ranks(odd)} was split or generated differently from rank {first}'s: the "
            f"same index holds another row. {_SAME_SPLIT}",
            odd,
        )
    if odd := [rank for rank, theirs in others if not _close(theirs[3], hints)]:
        warn(
            f"The dataset's attributes on {name_ranks(odd)} hold other values than on rank {first}. "
            f"{_SAME_SPLIT}"
        )


def is_same(first: list[Any], second: list[Any]) -> bool:
    """Of two summaries. Unlike `compare`, it gives the attributes no benefit of the doubt."""
    return first[:2] == second[:2] and all(map(_close, first[2:], second[2:]))


def check_same_data(loader: Any, indexed: bool, comm: Communicator) -> None:
    compare(list(enumerate(comm.gather_values(summarise(loader, indexed), "distribute()"))))
