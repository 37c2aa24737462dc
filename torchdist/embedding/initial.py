"""A table's first values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchdist.embedding import hashing

_CHUNK = 1 << 16  # elements; the scratch tensors stay in the cache


def fill_normal(shard: Tensor, span: range, seed: int) -> None:
    """N(0, 1), each value a hash (SplitMix64) of the seed and its place in the whole table.

    So one seed gives one table however it is cut, and a rank computes only its own rows.
    """
    width = shard.shape[1]
    step = max(1, (_CHUNK if shard.is_cpu else 64 * _CHUNK) // width)
    columns = torch.arange(width, device=shard.device)
    for start in range(0, len(span), step):
        part = span[start : start + step]
        rows = torch.arange(part.start, part.stop, part.step, device=shard.device)
        bits = (rows[:, None] * width + columns).mul_(hashing.signed(hashing.GOLDEN)).add_(seed)
        uniform = (hashing.scramble_(bits) >> 12).double().add_(0.5).mul_(2.0**-51)  # in (-1, 1)
        shard[start : start + step] = uniform.erfinv_().mul_(math.sqrt(2))


def clear_padding(shard: Tensor, span: range, padding: int | None) -> None:
    if padding is not None and padding in span:
        shard[span.index(padding)] = 0


def fill_by(initializer: Callable[[Tensor], Any], shard: Tensor, seed: int) -> None:
    """On a stream of its own: ranks seeded alike would repeat each other's rows, and then drift apart."""
    if not len(shard):
        return
    with torch.random.fork_rng([shard.device] if shard.is_cuda else []):
        torch.default_generator.manual_seed(seed)
        if shard.is_cuda:
            torch.cuda.default_generators[shard.device.index].manual_seed(seed)
        result = initializer(shard.zero_())
    if isinstance(result, Tensor) and result.data_ptr() != shard.data_ptr():
        shard.copy_(result.detach())  # it returned the values instead
