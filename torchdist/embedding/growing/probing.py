"""Turns the keys of a lookup into rows, once, and keeps the result for the update."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdist import gpu
from torchdist.embedding import kernels
from torchdist.embedding.growing.rows import KeyedRows
from torchdist.embedding.kernels.forms import FIRST_ID, IDS, MATRIX, Absent, Array, Bags, one_span

Tables = Sequence[tuple[Tensor, KeyedRows | None]]  # each one's weight, and its keys if it grows


class Probe:
    """`rows` is the ids, with each key of a growing table replaced by its row, or by -1."""

    def __init__(self, tables: Tables, ids: Tensor, spans: Array, is_for_update: bool) -> None:
        """A span's matrix is its place in `tables`."""
        growing = {number: table for number, table in enumerate(tables) if table[1] is not None}
        sets, self._generations = [], {}
        for weight, keyed in growing.values():
            assert keyed is not None
            keyed.follow_device(weight)
            sets.append(keyed.admitted)
            self._generations[keyed] = keyed.generation
        numbers = np.full(len(tables), -1)
        numbers[list(growing)] = range(len(growing))
        spans = spans[numbers[spans[:, MATRIX]] >= 0]
        spans[:, MATRIX] = numbers[spans[:, MATRIX]]
        keys = ids.to(sets[0].keys.device)
        rows = torch.empty_like(keys) if len(growing) == len(tables) else keys.clone()
        kernels.for_tensor(keys).find([each.index for each in sets], keys, spans, rows)
        self.rows, self._is_patched = gpu.to_device(rows, ids.device), False
        self.absent = Absent(ids, [None if keyed is None else keyed.draw for _, keyed in tables])
        # Admission is decided on the host. By the time of the update, these have long arrived.
        self._on_host: Any = None
        if is_for_update:
            self._on_host = gpu.Arrival(torch.stack([keys, rows])) if keys.is_cuda else (keys, rows)

    def is_good_for(self, keyed: KeyedRows) -> bool:
        return self._on_host is not None and self._generations.get(keyed) == keyed.generation

    def missing(self, spans: Array, offset: int) -> tuple[Array, Array]:
        """The places of the keys that have no row, and those keys, in spans that start from that offset."""
        if isinstance(self._on_host, gpu.Arrival):
            self._on_host = self._on_host.read().unbind()
        keys, rows = (each.numpy() for each in self._on_host)
        runs = [(offset + first, count) for first, count in spans[:, [FIRST_ID, IDS]].tolist()]
        places = np.concatenate(
            [first + (rows[first : first + count] < 0).nonzero()[0] for first, count in runs]
        )
        return places, keys[places]

    def patch(self, places: Array, rows: Array) -> None:
        self._on_host[1].numpy()[places] = rows
        self._is_patched = True

    def patched_rows(self) -> Tensor:
        if self._is_patched:
            self.rows, self._is_patched = gpu.to_device(self._on_host[1], self.rows.device), False
        return self.rows


def read_rows(weight: Tensor, keyed: KeyedRows | None, ids: Tensor) -> Tensor:
    """Those rows of this shard, or those keys'."""
    if keyed is None:
        return weight.detach().index_select(0, ids)
    spans, out = one_span(len(ids), len(ids)), weight.new_empty(len(ids), weight.shape[1])
    probe = Probe([(weight, keyed)], ids.contiguous(), spans, False)
    bags = Bags(probe.rows, torch.ones_like(ids))
    kernels.for_tensor(weight).pool([weight.detach()], bags, spans, [out.view(-1)], None, probe.absent)
    return out
