"""Finds ragged bags in a batch: flat values, with lengths or offsets that say which row each belongs to.

docs/embeddings.md has the forms. `Bags.marked` replaces them with columns that count and cut by rows.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdist import trees

Kind = Literal["offsets", "offsets with the last", "lengths"]
Path = tuple[Any, ...]

_CUTS = re.compile(r"(.*?)[\W_]*(offsets?|lengths?|lens)", re.IGNORECASE)
_VALUES = re.compile(r"(.*?)[\W_]*(values|ids|indices|weights|per_sample_weights)?", re.IGNORECASE)

_BAGS_OWN = re.compile(r"(values|indices)$", re.IGNORECASE)


class Column:
    """Values, or their offsets, as something with a length and slices that go by rows."""

    def __init__(self, held: Any, edges: Tensor, kind: Kind | None) -> None:
        """`kind` is None for the values."""
        self._held, self._edges, self._kind = held, edges, kind

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, rows: slice) -> Any:
        start, stop, _ = rows.indices(len(self))
        first, last = int(self._edges[start]), int(self._edges[stop])
        if self._kind is None:
            return self._held[first:last]
        offsets, held = self._edges[start : stop + (self._kind != "offsets")] - first, self._held
        return offsets.to(held) if isinstance(held, Tensor) else offsets.numpy().astype(held.dtype)


class Bag(NamedTuple):
    """Where one ragged feature is in a batch."""

    container: Path
    cuts: Any  # its key there
    kind: Kind
    values: tuple[Any, ...]  # their keys: the ids, and perhaps weights


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _are_integers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    is_flat = isinstance(value, Tensor) and value.dim() == 1
    return is_flat and not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)


def _edges(cuts: Any, kind: Kind, total: int) -> Tensor | None:
    """Where each bag starts, and then the total. None if these are not that kind of cuts for that total."""
    edges = torch.tensor(cuts.tolist(), dtype=torch.int64, device="cpu")
    if kind != "offsets with the last":
        start, end = edges.new_zeros(1), edges.new_full((1,), total)
        edges = torch.cat([edges, end] if kind == "offsets" else [start, edges.cumsum(0)])
    return (
        edges if len(edges) and edges[0] == 0 and edges[-1] == total and (edges.diff() >= 0).all() else None
    )


def _containers(value: Any, path: Path = ()) -> Iterator[tuple[Path, dict[Any, Any]]]:
    if isinstance(value, str | bytes) or (contents := trees.fields(value)) is None:
        return
    if hasattr(value, "_fields"):
        contents = value._asdict()
    yield path, contents
    for key, item in contents.items():
        yield from _containers(item, (*path, key))


def _stem(pattern: re.Pattern[str], key: Any) -> str | None:
    return found[1].lower() if isinstance(key, str) and (found := pattern.fullmatch(key)) else None


def _named(path: Path, contents: dict[Any, Any], rows: int) -> Iterator[Bag]:
    """Values go with the cuts whose name they share. With one set of cuts, any of another length do."""
    cuts = [key for key, item in contents.items() if _stem(_CUTS, key) is not None and _are_integers(item)]
    arrays = [key for key, item in contents.items() if key not in cuts and _is_array(item)]
    for key in cuts:
        longer = [each for each in arrays if len(contents[each]) != rows] if len(cuts) == 1 else []
        values = longer or [each for each in arrays if _stem(_VALUES, each) == _stem(_CUTS, key)]
        kinds: tuple[Kind, ...] = (
            ("offsets", "offsets with the last") if "offset" in key.lower() else ("lengths",)
        )
        # A column of ids beside one of lengths is common, so with one for each row the names must say more.
        is_plain = not longer and len(contents[key]) == rows and not key.lower().endswith("offsets")
        if any(
            _are_integers(contents[each])
            and not (is_plain and len(contents[each]) == rows and not _BAGS_OWN.search(each))
            for each in values
        ):
            yield from (Bag(path, key, kind, tuple(values)) for kind in kinds)


def _in_turn(path: Path, contents: dict[Any, Any], rows: int) -> Iterator[Bag]:
    """`(ids, cuts)` or `(ids, cuts, weights)`, alone or among other items."""
    for key in range(1, len(contents)):
        ids, cuts, after = (contents.get(key + step) for step in (-1, 0, 1))
        if not (_are_integers(ids) and _are_integers(cuts)):
            continue
        is_alone = bool(path) and key == 1 and len(contents) <= 3
        if len(contents[key - 1]) != rows or (is_alone and contents[key].tolist() == list(range(rows))):
            has_weights = (
                _is_array(after)
                and not _are_integers(after)
                and contents[key + 1].shape == contents[key - 1].shape
            )
            kinds: tuple[Kind, ...] = ("offsets", "offsets with the last", "lengths")
            yield from (Bag(path, key, kind, (key - 1, key + 1)[: 1 + has_weights]) for kind in kinds)


class Bags:
    """Finds the bags of one loader's batches.

    It remembers them, since a batch that happens to have as many values as rows shows no sign of its own.
    """

    def __init__(self) -> None:
        self._known: list[Bag] = []

    def marked(self, batch: Any) -> Any:
        """The batch with `Column`s for its bags, or as it is if it has none that make its rows agree."""
        containers = dict(_containers(batch))
        lengths = {
            len(item) for contents in containers.values() for item in contents.values() if _is_array(item)
        }
        has_names = any(_stem(_CUTS, key) is not None for contents in containers.values() for key in contents)
        if len(lengths) < 2 and not self._known and not has_names:
            return batch
        readings = []
        counts = lengths | {length - 1 for length in lengths if length > 1}
        for rows, known in itertools.product(counts, (self._known, [])[: 1 + bool(self._known)]):
            bags, columns = _read(containers, rows, len(lengths) > 1, known)
            arrays = [
                (path, key, item) for path, contents in containers.items() for key, item in contents.items()
            ]
            if bags and all(
                len(item) == rows
                for path, key, item in arrays
                if _is_array(item) and (*path, key) not in columns
            ):
                # Offsets leave out the last one, as in torch, unless another column says otherwise.
                rank = -sum(each in self._known for each in bags), len(columns), -rows
                readings.append((rank, bags, columns))
        if not readings:
            return batch
        _, bags, columns = min(readings, key=lambda each: each[0])
        for bag in (each for each in bags if each not in self._known):
            _refuse_if_unclear(bag, containers[bag.container])
        self._known = list(dict.fromkeys([*bags, *self._known]))
        return _replaced(batch, columns, ())


def _read(
    containers: dict[Path, dict[Any, Any]], rows: int, is_uneven: bool, known: list[Bag]
) -> tuple[list[Bag], dict[Path, Any]]:
    """The bags that fit that number of rows. Unnamed ones count only in a batch that needs them."""
    candidates, bags, columns = list(known), [], dict[Path, Any]()
    for path, contents in containers.items():
        candidates += _named(path, contents, rows)
        if is_uneven and 0 in contents:
            candidates += _in_turn(path, contents, rows)
    for bag in candidates:
        contents, keys = containers.get(bag.container, {}), (bag.cuts, *bag.values)
        if any((*bag.container, key) in columns or not _is_array(contents.get(key)) for key in keys):
            continue
        totals, cuts = {len(contents[key]) for key in bag.values}, contents[bag.cuts]
        edges = _edges(cuts, bag.kind, min(totals)) if len(totals) == 1 and _are_integers(cuts) else None
        if edges is not None and len(edges) == rows + 1:
            bags.append(bag)
            columns |= {(*bag.container, key): Column(contents[key], edges, None) for key in bag.values}
            columns[(*bag.container, bag.cuts)] = (
                cuts if bag.kind == "lengths" else Column(cuts, edges, bag.kind)
            )
    return bags, columns


def _refuse_if_unclear(bag: Bag, contents: dict[Any, Any]) -> None:
    if bag.kind == "offsets" and isinstance(bag.cuts, int):
        cuts, total = contents[bag.cuts], len(contents[bag.values[0]])
        if total and _edges(cuts, "lengths", total) is not None:
            raise ValueError(
                f"item {bag.cuts} could be a bag's offsets or its lengths. Put them in a dict, by that name"
            )


def _replaced(value: Any, columns: dict[Path, Any], path: Path) -> Any:
    if path in columns or not any(place[: len(path)] == path for place in columns):
        return columns.get(path, value)
    contents = trees.fields(value) or {}
    names = getattr(value, "_fields", contents)
    return trees.rebuild(
        value,
        {
            key: _replaced(item, columns, (*path, name))
            for name, (key, item) in zip(names, contents.items(), strict=True)
        },
    )
