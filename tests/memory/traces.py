"""Seeded histories of allocations that leave the allocator fragmented, for tests and benchmarks alike."""

import math
import random

import numpy as np
import torch
from torch import nn

from tests.memory import device
from tests.memory.device import MIB
from torchdist import memory

SIZE = 512 * MIB
_STAMP = 4096  # bytes at each end of a buffer. The rest costs the stand-in nothing until it moves


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


class Buffer:
    def __init__(self, size, seed, whole=False):
        self.tensor, self._seed, self._whole = empty(size), seed, whole
        for part, values in self._parts():
            part.copy_(values)

    def _parts(self):
        draw, size = np.random.default_rng(self._seed), len(self.tensor)
        parts = (
            [self.tensor]
            if self._whole or size <= 2 * _STAMP
            else [self.tensor[:_STAMP], self.tensor[-_STAMP:]]
        )
        for part in parts:
            words = draw.integers(1 << 63, size=len(part) // 8 + 1)
            yield part, torch.from_numpy(words.view(np.uint8)[: len(part)])

    def fill(self):
        """Every byte, from now on."""
        self._whole = True
        for part, values in self._parts():
            part.copy_(values)

    def is_intact(self):
        return all(torch.equal(part.cpu(), values) for part, values in self._parts())


def fits(size):
    try:
        empty(size)
    except torch.OutOfMemoryError:
        return False
    return True


def history(seed):
    """The live buffers, and a request that the free memory exceeds by 10% or more. It may or may not fit."""
    draw, live = random.Random(seed), []
    largest = draw.choice([8, 24, 64, 160]) * MIB
    least = draw.choice([4096, MIB // 2, 2 * MIB])
    if draw.random() < 0.3:
        empty(int(SIZE * draw.uniform(0.3, 0.95)))
    for number in range(draw.randint(100, 500)):
        try:
            live.append(Buffer(int(math.exp(draw.uniform(math.log(least), math.log(largest)))), number))
        except torch.OutOfMemoryError:
            draw.shuffle(live)
            del live[: 1 + int(len(live) * draw.uniform(0.05, 0.4))]
    live = [each for each in live if draw.random() < 0.8]
    return live, int((SIZE - sum(len(each.tensor) for each in live)) / draw.uniform(1.1, 1.6))


def rescue(size):
    with memory.auto_defrag():
        return empty(size)


def holds_batch(rows, run, expandable=False):
    """A small language model with a large vocabulary, on sequences of varying length."""
    draw = random.Random(0)
    with device.sized(256 * MIB, expandable), device.computing() as place:
        torch.manual_seed(0)
        layers = (
            nn.Embedding(8192, 64),
            nn.Linear(64, 512),
            nn.GELU(),
            nn.Linear(512, 64),
            nn.Linear(64, 8192),
        )
        model = nn.Sequential(*layers).to(place)
        optimizer = torch.optim.AdamW(model.parameters())

        def step(tokens):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()

        try:
            for length in (*(draw.randint(16, 64) for _ in range(11)), 64):
                run(step, torch.randint(8192, (rows, length), device=place))
        except torch.OutOfMemoryError:
            return False
        return True
