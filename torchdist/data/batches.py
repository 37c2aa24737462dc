"""Counting, cutting and moving the rows of a batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdist import gpu, trees
from torchdist.data import ragged

_SCALARS = (str, bytes, int, float, type(None), np.generic)


class ListOfRows(list[Any]):
    """Marks a list that has one item for each row, whatever those hold. Its slices are plain lists."""


class TupleOfRows(tuple[Any, ...]):
    """The same for a tuple."""


def _has_one_for_each(value: Sequence[Any], samples: Sequence[Any]) -> bool:
    if len(value) != len(samples) or not _holds_arrays(value):
        return False
    if all(
        item is sample or any(item is part for part in (trees.fields(sample) or {}).values())
        for item, sample in zip(value, samples, strict=True)
    ):
        return True
    # New items. Two or three may as well be (x, y), and so may any whose dimension 0 is the rows.
    tensors = list(trees.tensors(value))
    forms = {tuple((each.dim(), each.dtype) for each in trees.tensors(item)) for item in value}
    return len(value) > 3 and len(forms) == 1 and any(each.shape[:1] != (len(value),) for each in tensors)


def mark_rows(
    batch: Any, samples: Sequence[Any], known: set[tuple[Any, ...]], place: tuple[Any, ...] = ()
) -> Any:
    """What a collate_fn made of these samples, with its lists of rows marked.

    `known` keeps the places of such lists, since a short last batch is harder to judge.
    """
    if type(batch) in (list, tuple) and (
        (place in known and len(batch) == len(samples)) or _has_one_for_each(batch, samples)
    ):
        known.add(place)
        return ListOfRows(batch) if isinstance(batch, list) else TupleOfRows(batch)
    contents = trees.fields(batch) or {}
    marked = {
        key: item if isinstance(item, _SCALARS) else mark_rows(item, samples, known, (*place, key))
        for key, item in contents.items()
    }
    return (
        batch if all(marked[key] is item for key, item in contents.items()) else trees.rebuild(batch, marked)
    )


def unmarked(batch: Any) -> Any:
    if isinstance(batch, ListOfRows | TupleOfRows):
        return batch[:]
    contents = trees.fields(batch) or {}
    plain = {key: item if isinstance(item, _SCALARS) else unmarked(item) for key, item in contents.items()}
    return batch if all(plain[key] is item for key, item in contents.items()) else trees.rebuild(batch, plain)


def padding_of(batch: Any) -> list[int] | None:
    """The width of a batch that has an attention mask and no positions, and whether any row starts masked."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) and "position_ids" not in batch else None
    if not (isinstance(mask, Tensor) and mask.is_cpu and mask.dim() == 2 and mask.numel()):
        return None
    return [mask.shape[1], int(not mask[:, 0].all())]


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, _SCALARS):
        return False
    contents = trees.fields(value)
    return contents is None or any(map(_holds_arrays, contents.values()))


def _is_column(value: Any, collated: bool) -> bool:
    """Whether its items are rows: a tensor, an array, or a list of plain values such as texts."""
    if isinstance(value, ListOfRows | TupleOfRows | ragged.Column):
        return True
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    if not isinstance(value, list | tuple) or hasattr(value, "_fields") or _holds_arrays(value):
        return False
    # (texts, labels) is two columns, and so is [texts, labels] from default_collate. Other lists are rows.
    return (isinstance(value, list) and not collated) or all(isinstance(item, _SCALARS) for item in value)


def _lengths(value: Any, path: str, collated: bool = False) -> Iterator[tuple[str, int]]:
    if _is_column(value, collated):
        yield path, len(value)
    elif (contents := trees.fields(value)) is not None:
        for key, item in contents.items():
            yield from _lengths(item, f"{path}[{key!r}]", collated)
    elif not isinstance(value, (*_SCALARS, Tensor, np.ndarray)):
        raise ValueError(f"{path} is a {type(value).__name__}, which has no rows")


def count_rows(batch: Any, collated: bool) -> int:
    """The length of dimension 0. Raises ValueError, saying why, if the batch has no single one."""
    lengths = list(_lengths(batch, "batch", collated))
    if not lengths:
        raise ValueError("it holds nothing with a dimension 0")
    for path, length in lengths:
        if length != lengths[0][1]:
            raise ValueError(f"{lengths[0][0]} has {lengths[0][1]} rows but {path} has {length}")
    return lengths[0][1]


def guess_rows(batch: Any) -> int:
    """For a batch that stays whole, and so may have any form."""
    try:
        return next(_lengths(batch, "batch"), ("", 1))[1]
    except ValueError:
        return len(batch) if hasattr(batch, "__len__") else 1


def map_columns(function: Callable[[Any], Any], batch: Any, collated: bool) -> Any:
    """Scalars belong to the whole batch, and stay."""
    if _is_column(batch, collated):
        return function(batch)
    contents = trees.fields(batch)
    if contents is None:
        return batch
    return trees.rebuild(
        batch, {key: map_columns(function, item, collated) for key, item in contents.items()}
    )


def columns(batch: Any, collated: bool) -> list[Any]:
    found: list[Any] = []
    map_columns(lambda column: found.append(column) or column, batch, collated)  # type: ignore[func-returns-value]
    return found


def cut(batch: Any, start: int, stop: int, collated: bool) -> Any:
    return map_columns(lambda column: column[start:stop], batch, collated)


def join(like: Any, parts: Sequence[Any]) -> Any:
    """Their rows, end to end."""
    if isinstance(like, Tensor | np.ndarray):
        return torch.cat(list(parts)) if isinstance(like, Tensor) else np.concatenate(parts)
    return type(like)(row for part in parts for row in part)


def move(batch: Any, device: torch.device, is_fresh: bool = False) -> Any:
    if type(batch) is list:  # the usual batch, with no call for what is in place already
        return [
            item if type(item) is Tensor and item.device == device else move(item, device, is_fresh)
            for item in batch
        ]
    if isinstance(batch, Tensor):
        return gpu.send_ahead(batch, device, is_fresh)
    if isinstance(batch, _SCALARS):
        return batch
    if callable(getattr(batch, "to", None)) and not isinstance(batch, Mapping):
        return batch.to(device)  # packed sequences and graphs know which of their parts may move
    contents = trees.fields(batch)
    if contents is None:
        return batch
    return trees.rebuild(batch, {key: move(item, device, is_fresh) for key, item in contents.items()})
