"""A growing table's clock, and its log of evicted keys."""

import collections
from typing import NamedTuple

import torch
from torch import Tensor

LEAST_LOG = 1 << 16  # keys


class Eviction(NamedTuple):
    """The keys that this shard lost, when the whole table lost `total`."""

    stamp: int
    total: int
    keys: Tensor


class History:
    """Each update has a stamp, later than the last one's, and at least `global_step + offset`.

    So stamps order the keys for eviction whatever `global_step` does, and `changes` misses no row.
    """

    def __init__(self) -> None:
        self.clock = 0  # the latest stamp
        self.step = 0  # the `global_step` that the latest update led to
        self.offset = 0
        self.horizon = 0  # the log has every eviction after this stamp
        self.evictions = collections.deque[Eviction]()
        self.served: int | None = None  # the stamp up to which `changes` last answered, in this process
        self.is_rewound = False  # whether a copy may hold what the table has since forgotten
        self.is_loaded = False  # and not yet updated
        self._logged = 0
        # After a load, a copy from later than this stamp may be of a lost run, unless it was made here.
        self._loaded_at: int | None = None
        self._answered: set[int] = set()

    def _align(self, step: int, may_lag: bool) -> None:
        """`global_step` goes back when it is reset, or when a new run loads the table."""
        if step < self.step and (self.is_loaded or not may_lag):
            self.step, self.offset = step, self.clock - step
            self.horizon, self.is_rewound = self.clock, self.served is not None
        if self.is_loaded and self._loaded_at is None and not may_lag:
            self._loaded_at = max(self.clock, step + self.offset)

    def tick(self, step: int, may_lag: bool) -> int:
        """The stamp of an update that began at that step. An asynchronous worker's step may lag."""
        self._align(step, may_lag)
        self.step, self.is_loaded = max(self.step, step), False
        self.clock = max(self.clock + 1, step + 1 + self.offset)
        return self.clock

    def serve(self, since: int, now: int, may_lag: bool) -> int | None:
        """The stamp after which a copy needs the changes, or None if the log cannot tell what it lacks."""
        self._align(now, may_lag)
        stamp = since + self.offset
        is_doubtful = self._loaded_at is not None and stamp > self._loaded_at and stamp not in self._answered
        if since and (self.is_rewound or is_doubtful or stamp < self.horizon):
            return None
        if self._loaded_at is not None:
            self._answered.add(now + self.offset)
        # A late update must still be newer than what this copy has.
        self.served = self.clock = max(self.clock, now + self.offset)
        self.is_rewound = False
        return stamp if since else -1

    def log(self, total: int, keys: Tensor, most: int) -> None:
        """It forgets by the whole table's counts, and so alike on any number of ranks."""
        self.add(Eviction(max(self.clock, (self.served or 0) + 1), total, keys))
        while self._logged - self.evictions[0].total >= max(most, LEAST_LOG):
            oldest = self.evictions.popleft()
            self.horizon, self._logged = max(self.horizon, oldest.stamp), self._logged - oldest.total

    def add(self, eviction: Eviction) -> None:
        self.evictions.append(eviction)
        self._logged += eviction.total

    def removed_after(self, stamp: int) -> tuple[Tensor, Tensor]:
        """The keys, and the stamp of each one's eviction."""
        chosen = [each for each in self.evictions if each.stamp > stamp]
        keys = torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *(each.keys for each in chosen)])
        facts = torch.tensor(
            [(each.stamp, len(each.keys)) for each in chosen], dtype=torch.int32, device="cpu"
        )
        stamps, sizes = facts.view(-1, 2).unbind(1)
        return keys, stamps.repeat_interleave(sizes)
