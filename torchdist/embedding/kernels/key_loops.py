"""Numba's loops over keys: the functions of `hashing`, and the index."""

from typing import Any

import numpy as np

from torchdist.embedding import hashing
from torchdist.embedding.kernels.intrinsics import jit, pointer, prefetch

Array = Any

_GOLDEN, _FIRST, _SECOND = map(
    np.uint64, (hashing.GOLDEN, hashing.FIRST_MULTIPLIER, hashing.SECOND_MULTIPLIER)
)
_LEVEL_BITS = hashing.LEVEL_BITS
_AHEAD = 32  # keys


@jit
def mix(key: Any) -> Any:
    bits = np.uint64(key) + _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return np.int64(bits ^ (bits >> np.uint64(31)))


@jit
def owner(key: int, shards: int) -> Any:
    return ((mix(key) >> 32) & 0xFFFFFFFF) * shards >> 32


@jit
def draw(key: int, seed: int, std: float, levels: Array, out: Any, width: int) -> None:
    stream, bits = np.uint64(mix(key) ^ seed), 0
    for column in range(width):
        if column & 3 == 0:
            bits = mix(stream + np.uint64(column >> 2) * _GOLDEN)
        out[column] = levels[bits & (len(levels) - 1)] * std
        bits >>= _LEVEL_BITS


@jit
def find(indexes: Array, keys: Array, spans: Array, out: Array) -> None:
    """`indexes` has each one's addresses of slots and keys, and its number of slots.

    Waiting for memory is most of the work. So each round looks at one slot for every key still sought,
    with no branch on what it finds, and asks early for what it will read.
    """
    small = np.empty(0, np.int32)
    for number, first, count in spans:
        slots_at, keys_at, mask = indexes[number, 0], indexes[number, 1], indexes[number, 2] - 1
        slots, sought = pointer(slots_at, small), np.empty(count, np.uint64)
        asked, found = keys[first : first + count], out[first : first + count]
        for place in range(count):
            found[place], sought[place] = mix(asked[place]) & mask, place
        while count:
            left = 0
            for turn in range(-2 * _AHEAD, count):
                if turn + 2 * _AHEAD < count:
                    prefetch(slots_at + 4 * found[sought[np.uint64(turn + 2 * _AHEAD)]])
                if 0 <= turn + _AHEAD < count:
                    prefetch(keys_at + 8 * (slots[found[sought[np.uint64(turn + _AHEAD)]]] - 1))
                if turn >= 0:
                    at = sought[np.uint64(turn)]
                    row = np.int64(slots[found[at]] - 1)
                    held = pointer(keys_at + 8 * row if row >= 0 else slots_at, keys)[0]
                    is_another = (row >= 0) & (held != asked[at])
                    found[at] = (found[at] + 1) & mask if is_another else row
                    sought[np.uint64(left)] = at
                    left += is_another
            count = left


@jit
def insert(slots: Array, keys: Array, first: int) -> None:
    mask, slots_at = len(slots) - 1, np.int64(slots.ctypes.data)
    for place in range(first, len(keys)):
        if place + _AHEAD < len(keys):
            prefetch(slots_at + 4 * (mix(keys[place + _AHEAD]) & mask))
        slot = mix(keys[place]) & mask
        while slots[slot]:
            slot = (slot + 1) & mask
        slots[slot] = place + 1


@jit
def distinct(ids: Array) -> tuple[Array, Array]:
    """The distinct ids as they first come, and each id's place among them."""
    size, count = 16, 0
    while size < 2 * len(ids):
        size *= 2
    slots, found, numbers = (
        np.zeros(size, np.int32),
        np.empty(len(ids), np.int64),
        np.empty(len(ids), np.int64),
    )
    for place in range(len(ids)):
        slot = mix(ids[place]) & (size - 1)
        while slots[slot] and found[slots[slot] - 1] != ids[place]:
            slot = (slot + 1) & (size - 1)
        if not slots[slot]:
            found[count] = ids[place]
            count += 1
            slots[slot] = count
        numbers[place] = slots[slot] - 1
    return found[:count], numbers
