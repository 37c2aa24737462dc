"""The oracle for tables that grow: a plain dictionary in one process, which shares no code with them."""

import statistics

import torch
import torch.nn.functional as F
from torch import nn

MASK, GOLDEN = 2**64 - 1, 0x9E3779B97F4A7C15


def signed(number):
    return (number + 2**63) % 2**64 - 2**63


def mix(number):
    bits = (number + GOLDEN) & MASK
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & MASK
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & MASK
    return bits ^ bits >> 31


def first_values(key, seed, width, std):
    picks = [mix((mix(key) ^ seed) + n // 4 * GOLDEN) >> n % 4 * 16 & 0xFFFF for n in range(width)]
    levels = [statistics.NormalDist().inv_cdf((pick + 0.5) / 65536) for pick in picks]
    return torch.tensor(levels, dtype=torch.float32).double() * std


def sgd(gradient, row, state, updates):
    return 0.1 * gradient


def nesterov(gradient, row, state, updates):
    gradient = gradient + 0.01 * row
    state["velocity"] = 0.9 * state.get("velocity", 0) + gradient
    return 0.1 * (gradient + 0.9 * state["velocity"])


def adagrad(gradient, row, state, updates):
    state["sum"] = state.get("sum", 0.1) + gradient.square()
    return 0.1 / (1 + (updates - 1) * 0.05) * gradient / (state["sum"].sqrt() + 1e-10)


def rowwise(gradient, row, state, updates):
    state["sum"] = state.get("sum", 0) + gradient.square().mean()
    return 0.1 * gradient / (state["sum"].sqrt() + 1e-10)


def adam(gradient, row, state, updates):
    state["first"] = 0.9 * state.get("first", 0) + 0.1 * gradient
    state["second"] = 0.999 * state.get("second", 0) + 0.001 * gradient.square()
    rate = 0.02 * (1 - 0.999**updates) ** 0.5 / (1 - 0.9**updates)
    return rate * state["first"] / (state["second"].sqrt() + 1e-8)


class Dictionary(nn.Module):
    def __init__(self, width, pooling=None, max_rows=None, min_count=1, std=1.0, padding_idx=None):
        super().__init__()
        self.seed = int(torch.randint(1 << 62, ()))
        self.width, self.pooling, self.std, self.padding = width, pooling, std, padding_idx
        self.max_rows, self.min_count = max_rows, min_count
        self.rows, self.waiting, self.leaves, self.updates = {}, {}, {}, 0

    def _leaf(self, key):
        if key == self.padding:
            return torch.zeros(self.width, dtype=torch.float64)
        if key not in self.leaves:
            row = (
                self.rows[key]["row"]
                if key in self.rows
                else first_values(key, self.seed, self.width, self.std)
            )
            self.leaves[key] = row.clone().requires_grad_()
        return self.leaves[key]

    def forward(self, ids, offsets=None, weights=None):
        keys, inverse = ids.unique(return_inverse=True)
        # The last row keeps the result in the graph even if there are no ids.
        self.used = self.leaves.setdefault(
            None, torch.zeros(self.width, dtype=torch.float64, requires_grad=True)
        )
        table = torch.stack([*map(self._leaf, keys.tolist()), self.used])
        if self.pooling is None:
            return F.embedding(inverse, table)
        padding = keys.tolist().index(self.padding) if self.padding in keys.tolist() else None
        return F.embedding_bag(
            inverse, table, offsets, mode=self.pooling, per_sample_weights=weights, padding_idx=padding
        )

    def gradients(self):
        return {key: leaf.grad for key, leaf in self.leaves.items() if leaf.grad is not None}

    def step(self, rule, stamp, set_to_none):
        """As in torch, a gradient that was only zeroed still counts as a step."""
        gradients, self.leaves = self.gradients(), {}
        if gradients.pop(None, None) is None and (set_to_none or not self.updates):
            return
        self.updates += 1
        for key, gradient in gradients.items():
            entry = self.rows.get(key) or self.waiting.setdefault(key, {"count": 0})
            entry.update(count=entry["count"] + 1, updated=stamp)
            if key not in self.rows and entry["count"] >= self.min_count:
                self.rows[key] = self.waiting.pop(key)
                entry["row"] = first_values(key, self.seed, self.width, self.std)
            if key in self.rows:
                entry["row"] = entry["row"] - rule(gradient, entry["row"], entry, self.updates)
        for held in (self.rows, self.waiting):
            if self.max_rows is not None and len(held) > self.max_rows:
                ranked = sorted(held, key=lambda key: (held[key]["updated"], signed(mix(~key))))
                for key in ranked[: -max(self.max_rows * 9 // 10, 1)]:
                    del held[key]

    def contents(self):
        """What a table's state_dict must have."""
        found = {}
        for prefix, held in (("", self.rows), ("waiting_", self.waiting)):
            keys = sorted(held)
            found[f"{prefix}keys"] = torch.tensor(keys, dtype=torch.int64)
            found[f"{prefix}counts"] = torch.tensor([held[key]["count"] for key in keys], dtype=torch.int32)
            found[f"{prefix}updated"] = torch.tensor(
                [held[key]["updated"] for key in keys], dtype=torch.int32
            )
        rows = [self.rows[key]["row"] for key in sorted(self.rows)]
        return found | {
            "weight": torch.stack(rows) if rows else torch.empty(0, self.width, dtype=torch.float64)
        }
