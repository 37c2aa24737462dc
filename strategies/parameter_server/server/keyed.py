"""A server's shards of the tables that grow."""

from typing import Any

import torch
from torch import Tensor

from torchdist.embedding.allocation import extended
from torchdist.embedding.gradients import RowGradient
from torchdist.embedding.growing import state
from torchdist.embedding.growing.rows import KEYS, KeyedRows, by_row
from torchdist.embedding.kernels.forms import Terms
from torchdist.embedding.layout import DISTRIBUTED, Layout
from torchdist.embedding.peers import PeerStore
from torchdist.embedding.shards import Shard, table_shard
from torchdist.sharding import mark

_ALL_HERE = Layout(0, 1, DISTRIBUTED)


class KeyedTables:
    """Each is an ordinary table of one shard with no limit. The workers say when to evict, and what."""

    def __init__(self) -> None:
        self.weights: dict[str, Tensor] = {}
        self.global_step = 0  # at which the update under way began
        self._thresholds: dict[str, Any] = {}  # of each one's last eviction
        self._store = PeerStore(torch.device("cpu"))
        self._store.global_step, self._store.may_lag = lambda: self.global_step, True

    def rows(self, key: str) -> KeyedRows:
        return table_shard(self.weights[key]).keys

    def make(self, key: str, width: int, dtype: torch.dtype, grows: dict[str, Any]) -> Tensor:
        weight = self.weights[key] = torch.empty(0, width, dtype=dtype, device="cpu")
        mark(weight, Shard(self._store, _ALL_HERE, width, False, None, keyed=KeyedRows.from_options(**grows)))
        return weight

    def gradient(self, key: str, parts: list[list[Tensor]]) -> RowGradient:
        gradient = RowGradient(self.weights[key], None)
        gradient.parts = [
            Terms.of(keys.contiguous(), vectors.to(gradient.dtype).contiguous()) for keys, vectors in parts
        ]
        return gradient

    def sizes(self, key: str) -> list[int]:
        rows = self.rows(key)
        return [len(rows.admitted), len(rows.waiting), rows.history.clock]

    def evict(self, key: str, **threshold: Any) -> None:
        if self._thresholds.get(key) != threshold:  # or a broken connection had it sent again
            self.rows(key).evict(self.weights[key], **threshold)
            self._thresholds[key] = threshold

    def changes(self, key: str, since: int, now: int) -> state.Tensors:
        return state.changes(self.rows(key), self.weights[key], since, now, True)

    def clear(self, key: str, header: Tensor, is_checkpoint: bool) -> None:
        self._thresholds.pop(key, None)
        state.begin_load(self.rows(key), self.weights[key], header, is_checkpoint)

    def write(self, key: str, chunk: state.Tensors) -> None:
        state.load_chunk(self.rows(key), self.weights[key], chunk)

    def export(self, key: str) -> state.Tensors:
        return state.export(self.rows(key), self.weights[key], True)

    def read_state(
        self, key: str, entries: dict[str, Any], part: int, parts: int
    ) -> tuple[dict[str, Any], state.Tensors]:
        """An optimizer's other entries; and that part of its rows, with their keys."""
        if not (names := by_row(entries)):
            return entries, {}
        blocks = {KEYS: entries.pop(KEYS, self.rows(key).admitted.keys)} | {
            name: entries.pop(name) for name in names
        }
        return entries, state.part_of(blocks, part, parts, {KEYS: names})

    @staticmethod
    def write_state(entries: dict[str, Any], start: int, blocks: state.Tensors) -> None:
        entries.update({name: extended(entries[name][:start], block) for name, block in blocks.items()})

    def snapshot(self) -> dict[str, Any]:
        return {
            key: {
                "recipe": {
                    "width": weight.shape[1],
                    "dtype": weight.dtype,
                    "grows": self.rows(key).options(),
                },
                "state": self.export(key),
                "history": {
                    name: getattr(self.rows(key).history, name)
                    for name in ("served", "is_rewound", "is_loaded")
                },
            }
            for key, weight in self.weights.items()
        }

    def resume(self, snapshot: dict[str, Any]) -> None:
        for key, saved in snapshot.items():
            self.make(key, **saved["recipe"])
            self.clear(key, saved["state"][state.HEADER], True)
            for _, chunk in state.table_chunks(saved["state"], _ALL_HERE, [0]):
                self.write(key, chunk)
            vars(self.rows(key).history).update(saved["history"])
