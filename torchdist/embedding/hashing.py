"""What a key decides: its owner, and its row's first values. Checkpoints rely on these never changing."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from torchdist import gpu

# SplitMix64's constants.
GOLDEN, FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
LEVEL_BITS = 16  # one hash picks four first values, each from this many bits


class Draw(NamedTuple):
    """How a growing table draws its rows' first values."""

    seed: int
    std: float


def signed(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def _top(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift).bitwise_and_((1 << 64 - shift) - 1)  # torch shifts the sign in


def scramble_(bits: Tensor) -> Tensor:
    """SplitMix64's last stage, in place."""
    for shift, multiplier in ((30, FIRST_MULTIPLIER), (27, SECOND_MULTIPLIER)):
        bits.bitwise_xor_(_top(bits, shift)).mul_(signed(multiplier))
    return bits.bitwise_xor_(_top(bits, 31))


def mix(keys: Tensor) -> Tensor:
    """A hash that gives no two keys the same value."""
    return scramble_(keys + signed(GOLDEN))


def owners(keys: Tensor, shards: int) -> Tensor:
    """By the hash's high bits, since the index uses its low ones."""
    return _top(mix(keys), 32).mul_(shards) >> 32


@functools.cache
def levels(device: torch.device) -> Tensor:
    """Evenly spaced quantiles of N(0, 1). Picking among them gives every kind of kernel the same values."""
    count = 1 << LEVEL_BITS
    middles = (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) * (2 / count) - 1
    return gpu.to_device(middles.erfinv_().mul_(math.sqrt(2)).float(), device)


def first_values(keys: Tensor, draw: Draw, width: int, dtype: torch.dtype) -> Tensor:
    columns = torch.arange(width, device=keys.device)
    bits = mix((mix(keys) ^ draw.seed)[:, None] + columns // 4 * signed(GOLDEN))
    picks = (bits >> columns % 4 * LEVEL_BITS) & ((1 << LEVEL_BITS) - 1)
    return (levels(keys.device)[picks].double() * draw.std).to(dtype)


def _hash(text: Any) -> int:
    if not isinstance(text, str | bytes):
        raise TypeError(
            f"hash_ids takes strings or bytes, not {text!r:.60} ({type(text).__name__}). Integers are ids "
            "already. Replace missing values with a string first."
        )
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass") if isinstance(text, str) else text)


def hash_ids(strings: str | bytes | Iterable[Any]) -> Tensor:
    """Return int64 ids for strings or bytes, the same in every process and release, in the input's shape.

        vectors = users(td.hash_ids(["ada@example.com", "bob@example.com"]))

    An id is the XXH3 64-bit hash of the UTF-8 bytes, read as signed. Raises TypeError for any other value.
    """
    is_stream = isinstance(strings, Iterable) and not isinstance(strings, str | bytes | np.ndarray)
    texts = np.array(list(strings) if is_stream else strings, dtype=object)
    hashes = np.fromiter(map(_hash, texts.flat), np.uint64, texts.size)
    return torch.from_numpy(hashes.view(np.int64).reshape(texts.shape))
