"""One shard of a growing table: which key has which row, and the optimizers' state that follows the rows."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdist.embedding import kernels
from torchdist.embedding.allocation import resized
from torchdist.embedding.growing.history import History
from torchdist.embedding.growing.keys import KeySet
from torchdist.embedding.hashing import Draw
from torchdist.embedding.kernels.forms import Array

# An optimizer's state has this entry only while its rows are not the table's: it says whose they are.
KEYS = "keys"

State = dict[str, Any]


def by_row(state: State) -> list[str]:
    """The names of an optimizer's entries that have something for each row."""
    return [name for name, value in state.items() if name != KEYS and len(getattr(value, "shape", ()))]


class KeyedRows:
    """Row `i` of the weight belongs to `admitted.keys[i]`. Keys short of `min_count` are in `waiting`."""

    def __init__(self, draw: Draw, max_rows: int | None, min_count: int) -> None:
        self.draw, self.max_rows, self.min_count = draw, max_rows, min_count
        self.admitted, self.waiting, self.history = KeySet(), KeySet(), History()
        self.name = "A growing table"
        self.total = 0  # rows on all shards, after the last update
        self.generation = 0  # changes whenever a key's row does
        self.is_lost = False  # the ranks have changed, and no checkpoint has been restored since
        self._optimizers = weakref.WeakKeyDictionary[Any, float]()  # with the first value of a row's state

    def options(self) -> State:
        """What `from_options` takes, for a server's shard, which leaves the limit to the workers."""
        return {"seed": self.draw.seed, "std": self.draw.std, "min_count": self.min_count, "name": self.name}

    @classmethod
    def from_options(cls, seed: int, std: float, min_count: int, name: str) -> "KeyedRows":
        rows = cls(Draw(seed, std), None, min_count)
        rows.name = name
        return rows

    def __getstate__(self) -> State:
        return {**vars(self), "_optimizers": None}

    def __setstate__(self, state: State) -> None:
        vars(self).update(state, _optimizers=weakref.WeakKeyDictionary())

    def follow_device(self, weight: Tensor) -> None:
        """The weight may have been moved, as by `model.to`."""
        held, device = self.admitted, kernels.index_device(weight)
        if held.uses.device != weight.device or held.keys.device != device:
            with torch.inference_mode(False):
                held.keys, held.slots = held.keys.to(device), held.slots.to(device)
                held.uses = held.uses.to(weight.device)

    def add_optimizer(self, optimizer: Any, first_value: float) -> None:
        self._optimizers[optimizer] = first_value

    def states(self, weight: Tensor) -> Iterator[tuple[State, str, float]]:
        """Each tensor of the optimizers' state that is in row order: where it is, and its first value."""
        for optimizer, first_value in list(self._optimizers.items()):
            state = optimizer.state.get(weight, {})
            for name in () if KEYS in state else by_row(state):
                yield state, name, first_value

    def order_states(self, weight: Tensor) -> None:
        """Before an update: put in row order the state that was loaded, or kept through a load."""
        self.follow_device(weight)
        for optimizer, first_value in list(self._optimizers.items()):
            if KEYS in (state := optimizer.state.get(weight, {})):
                self._put_in_order(state, first_value)

    def _put_in_order(self, state: State, first_value: float) -> None:
        held = self.admitted
        if not torch.equal(keys := state[KEYS].to(held.keys.device).contiguous(), held.keys):
            rows = held.find(keys).to(held.uses.device)
            for name in by_row(state):
                old = state[name].to(rows.device)
                state[name] = resized(old[:0], len(held)).fill_(first_value)
                for places, values in zip(rows.split(1 << 16), old.split(1 << 16), strict=True):
                    state[name][places[places >= 0]] = values[places >= 0]
        del state[KEYS]

    def clear(self, weight: Tensor) -> None:
        """The optimizers keep their state, for any of its keys that come back."""
        for optimizer in list(self._optimizers):
            if state := optimizer.state.get(weight):
                state.setdefault(KEYS, self.admitted.keys)
        self.admitted, self.waiting, self.total = KeySet(), KeySet(), 0
        weight.data = weight.new_empty(0, weight.shape[1])
        self.generation += 1
        self.follow_device(weight)

    def admit(self, absent: Tensor, stamp: int) -> Array:
        """Count an update for these distinct keys, which have no rows. Returns whether each is now due."""
        if self.min_count == 1:
            return np.ones(len(absent), bool)
        waiting = self.waiting
        places = waiting.find(absent)
        known, new = places[places >= 0], absent[places < 0]
        waiting.extend(new, torch.tensor([[1, stamp]], dtype=torch.int32, device="cpu"))
        counts = waiting.uses[known, 0] + 1
        is_due = counts >= self.min_count
        waiting.uses[known, 0], waiting.uses[known, 1] = counts * ~is_due, stamp
        waiting.left += int(is_due.sum()) - int((counts == 1).sum())
        if waiting.left > len(waiting) // 4 + 1024:
            waiting.keep(waiting.uses[:, 0] > 0)
        return (places >= 0).masked_scatter(places >= 0, is_due).numpy()

    def key_set(self, is_waiting: bool) -> KeySet:
        return self.waiting if is_waiting else self.admitted

    def evict(self, weight: Tensor, is_waiting: bool, stamp: int, least: int, total: int, most: int) -> None:
        """Keep only `KeySet.survivors`. The whole table loses `total` keys, and holds at most `most`."""
        held = self.key_set(is_waiting)
        is_kept = held.survivors(stamp, least)
        if is_waiting:
            held.keep(is_kept)
            return
        self.history.log(total, held.keys[~is_kept.to(held.keys.device)].cpu(), most)
        states = list(self.states(weight))
        weight.data, *kept = held.keep(
            is_kept, [weight.detach(), *(state[name] for state, name, _ in states)]
        )
        for (state, name, _), tensor in zip(states, kept, strict=True):
            state[name] = tensor
        self.generation += 1
