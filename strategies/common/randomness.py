"""Gives replicas that were seeded alike different random numbers."""

import random

import numpy as np
import torch


class Divergence:
    """Call it at each batch and backward. The chief keeps the user's stream."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.seed: int | None = None

    def __call__(self) -> None:
        # The seed differs from ours the first time, and whenever the loop has seeded torch again.
        if self._rank == 0 or torch.initial_seed() == self.seed:
            return
        # Each new seed is drawn from the stream that it replaces, so seeded runs stay repeatable.
        self.seed = self._mix(int(torch.randint(1 << 62, (), device="cpu")))
        torch.manual_seed(self.seed)
        np.random.seed(self._mix(int(np.random.randint(1 << 31))) % (1 << 32))
        random.seed(self._mix(random.getrandbits(62)))

    def _mix(self, draw: int) -> int:
        return int(np.random.SeedSequence([draw, self._rank]).generate_state(1, np.uint64)[0] >> 1)
