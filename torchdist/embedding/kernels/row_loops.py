"""Numba's loops over rows. They take addresses, so that one call serves tensors of any number and size."""

from typing import Any

import numpy as np

from torchdist.embedding.kernels import key_loops
from torchdist.embedding.kernels.forms import BAGS, FIRST_BAG, FIRST_ID, IDS, PLACE, Rule
from torchdist.embedding.kernels.intrinsics import (
    VECTOR_BYTES,
    inlined,
    jit,
    load,
    pointer,
    prefetch,
    root,
    spread,
    store,
    total,
)

Array = Any

_SGD, _MOMENTUM, _NESTEROV, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM = map(int, Rule)
_AHEAD = 24  # rows; a table is far larger than the cache, so waiting for memory is most of the work
_DIGIT_BITS = 11


@inlined
def _fetch_row(address: int, row_bytes: int) -> None:
    for offset in range(0, min(row_bytes, 1024), 64):
        prefetch(address + offset)


@inlined
def _sum_rows(
    out: Any, base: int, stride: int, ids: Any, scales: Any, is_scaled: bool, start: int, stop: int,
    width: int, like: Array,
) -> None:  # fmt: skip
    """Row `i` is at `base + stride * ids[i]`. The sums stay in registers, four vectors at a time."""
    lanes, column = VECTOR_BYTES // _itemsize(like), 0
    zero, one, block = spread(like.dtype.type(0)), spread(like.dtype.type(1)), 4 * lanes
    while column + block <= width:
        first = second = third = fourth = zero
        for index in range(start, stop):
            row = pointer(base + stride * ids[index] + column * _itemsize(like), like)
            scale = spread(scales[index]) if is_scaled else one
            first = first + scale * load(row, 0, block)
            second = second + scale * load(row, lanes, block)
            third = third + scale * load(row, 2 * lanes, block)
            fourth = fourth + scale * load(row, 3 * lanes, block)
        store(out, column, column + block, first)
        store(out, column + lanes, column + block, second)
        store(out, column + 2 * lanes, column + block, third)
        store(out, column + 3 * lanes, column + block, fourth)
        column += block
    while column < width:
        first = zero
        for index in range(start, stop):
            scale = spread(scales[index]) if is_scaled else one
            first = first + scale * load(pointer(base + stride * ids[index], like), column, width)
        store(out, column, width, first)
        column += lanes


@inlined
def _itemsize(like: Array) -> Any:
    """`itemsize`, as a constant."""
    return np.int64(np.finfo(like.dtype).bits // 8)


@jit
def _with_first_values(
    ids: Array,
    keys: Array,
    base: int,
    stride: int,
    width: int,
    seed: int,
    std: float,
    levels: Array,
    like: Array,
) -> tuple[Array, Array]:
    """Each id's address, and the rows that were drawn for the negative ones. Both are empty if none is."""
    count = 0
    for index in range(len(ids)):
        count += ids[index] < 0
    addresses, drawn = np.empty(len(ids) if count else 0, np.int64), np.empty(count * width, like.dtype)
    free = np.int64(drawn.ctypes.data)
    for index in range(len(addresses)):
        addresses[index] = base + stride * ids[index] if ids[index] >= 0 else free
        if ids[index] < 0:
            key_loops.draw(keys[index], seed, std, levels, pointer(free, like), width)
            free += width * like.itemsize
    return addresses, drawn


@jit
def _pool_span(
    ids: Array, lengths: Array, scales: Array, divisors: Array, base: int, stride: int, width: int, out: int,
    held: Array,
) -> None:  # fmt: skip
    """`held` gives the dtype, and keeps drawn rows alive."""
    picks, weights = pointer(np.int64(ids.ctypes.data), ids), pointer(np.int64(scales.ctypes.data), held)
    row_bytes, start, fetched, is_scaled = width * _itemsize(held), 0, 0, len(scales) > 0
    for bag in range(len(lengths)):
        stop, sums = start + lengths[bag], pointer(out + bag * row_bytes, held)
        while fetched < min(stop + _AHEAD, len(ids)):
            _fetch_row(base + stride * picks[fetched], row_bytes)
            fetched += 1
        _sum_rows(sums, base, stride, picks, weights, is_scaled, start, stop, width, held)
        if len(divisors) and divisors[bag] != 1:
            divisor = spread(held.dtype.type(divisors[bag]))
            for column in range(0, width, VECTOR_BYTES // _itemsize(held)):
                store(sums, column, width, load(sums, column, width) / divisor)
        start = stop


@jit
def pool(
    matrices: Array, stds: Array, ids: Array, lengths: Array, scales: Array, spans: Array, outs: Array,
    divisors: Array, keys: Array, levels: Array,
) -> None:  # fmt: skip
    """A matrix is its address, stride, width and seed. `scales` gives the dtype even if it is empty."""
    size = scales.itemsize
    for number, first_id, id_count, first_bag, count, buffer, place, origin in spans:
        address, stride, width, seed = matrices[number]
        mine, bags = slice(first_id, first_id + id_count), slice(first_bag, first_bag + count)
        picks, base, stride, drawn = ids[mine], address - origin * stride * size, stride * size, scales[:0]
        if seed >= 0:
            addresses, drawn = _with_first_values(
                picks, keys[mine], base, stride, width, seed, stds[number], levels, scales
            )
            if len(addresses):
                picks, base, stride = addresses, 0, 1
        out = outs[buffer] + place * size
        _pool_span(picks, lengths[bags], scales[mine], divisors[bags], base, stride, width, out, drawn)


@jit
def _bits(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@jit
def _radix_sort(keys: Array, low: int, bits: int) -> Array:
    """Stable, by that many bits from bit `low` on."""
    passes, spare = -(-bits // _DIGIT_BITS), np.empty(len(keys), np.int64)
    digit_bits = -(-bits // max(passes, 1))
    mask = (1 << digit_bits) - 1
    for shift in range(low, low + passes * digit_bits, max(digit_bits, 1)):
        places, start = np.zeros(mask + 1, np.int64), 0
        for key in keys:
            places[np.uint64((key >> shift) & mask)] += 1
        for digit in range(mask + 1):
            places[digit], start = start, start + places[digit]
        for key in keys:
            at = np.uint64((key >> shift) & mask)
            spare[np.uint64(places[at])] = key
            places[at] += 1
        keys, spare = spare, keys
    return keys


@jit
def sort_terms(parts: Array, spans: Array, rows: int, width: int, padding: int, like: Array) -> Any:
    """The distinct rows, where each one's terms end, and the terms' vectors' addresses and scales.

    Each span has a part: the addresses of its ids, lengths, scales and vectors.
    """
    ids = bags = 0
    is_scaled = False
    for span in range(len(spans)):
        ids, bags, is_scaled = (
            ids + spans[span, IDS],
            bags + spans[span, BAGS],
            is_scaled or parts[span, 2] != 0,
        )
    # A key is a row above the number of an item: an id if there are scales, and otherwise a bag.
    items = ids if is_scaled else bags
    keys, addresses, factors = (
        np.empty(ids + 1, np.int64),
        np.empty(items, np.int64),
        np.ones(ids * is_scaled, like.dtype),
    )
    shift, count, item = _bits(items), 0, 0
    for span in range(len(spans)):
        picks, lengths, scales = (
            pointer(parts[span, 0], keys),
            pointer(parts[span, 1], keys),
            pointer(parts[span, 2], like),
        )
        index, vector = spans[span, FIRST_ID], parts[span, 3] + spans[span, PLACE] * like.itemsize
        for bag in range(spans[span, FIRST_BAG], spans[span, FIRST_BAG] + spans[span, BAGS]):
            for _ in range(lengths[bag]):
                keys[np.uint64(count)] = picks[index] << shift | item
                count += (picks[index] >= 0) & (picks[index] != padding)
                if is_scaled:
                    addresses[item], factors[item] = vector, scales[index] if parts[span, 2] else 1
                    item += 1
                index += 1
            if not is_scaled:
                addresses[np.uint64(item)] = vector
                item += 1
            vector += width * like.itemsize
    keys = _radix_sort(keys[:count], shift, _bits(max(rows - 1, 0)))
    found, ends = np.empty(count, np.int64), np.empty(count, np.int64)
    ordered, distinct, previous = np.empty(count * is_scaled, like.dtype), -1, -1
    for index in range(count):
        row, source = keys[index] >> shift, np.uint64(keys[index] & ((1 << shift) - 1))
        distinct += row != previous  # a branch would be mispredicted half the time
        found[np.uint64(distinct)], ends[np.uint64(distinct)], previous = row, index + 1, row
        keys[index] = addresses[source]
        if is_scaled:
            ordered[index] = factors[source]
    return found[: distinct + 1], ends[: distinct + 1], keys, ordered


@jit
def update(
    rule: int, step: Array, rows: Array, ends: Array, sources: Array, scales: Array, width: int,
    weight_at: int, state_at: int, second_at: int, uses_at: int, stamp: int,
) -> None:  # fmt: skip
    """Each row's gradient is summed in the cache and applied at once, so it is never stored."""
    rate, factor, decay, shrink = spread(step[0]), spread(step[1]), spread(step[2]), spread(step[3])
    eps, first, second = spread(step[4]), spread(step[5]), spread(step[6])
    lanes, row_bytes = VECTOR_BYTES // _itemsize(step), width * _itemsize(step)
    state_bytes = _itemsize(step) if rule == _ROWWISE_ADAGRAD else row_bytes * (rule != _SGD)
    scratch, small = np.empty(width, step.dtype), np.empty(0, np.int32)
    sums, uses = pointer(np.int64(scratch.ctypes.data), step), pointer(uses_at, small)
    vectors, weights = (
        pointer(np.int64(sources.ctypes.data), rows),
        pointer(np.int64(scales.ctypes.data), step),
    )
    start, fetched, is_scaled = 0, 0, len(scales) > 0
    for number in range(len(rows)):
        if number + _AHEAD < len(rows):
            coming = rows[np.uint64(number + _AHEAD)]
            _fetch_row(weight_at + coming * row_bytes, row_bytes)
            _fetch_row(state_at + coming * state_bytes, state_bytes)
            _fetch_row(second_at + coming * row_bytes, row_bytes * (rule == _ADAM))
            if uses_at:
                prefetch(uses_at + coming * 8)
        row, stop = rows[number], ends[number]
        fetched = max(fetched, stop)  # a popular row's vectors would not stay in the cache
        while fetched < min(stop + _AHEAD // 2, len(sources)):
            _fetch_row(vectors[fetched], row_bytes)
            fetched += 1
        _sum_rows(sums, 0, 1, vectors, weights, is_scaled, start, stop, width, step)
        weight, state = (
            pointer(weight_at + row * row_bytes, step),
            pointer(state_at + row * state_bytes, step),
        )
        pace, start = rate, stop
        if rule == _ROWWISE_ADAGRAD:
            squares = spread(step.dtype.type(0))
            for column in range(0, width, lanes):
                gradient = factor * load(sums, column, width) + decay * load(weight, column, width)
                squares = squares + gradient * gradient
            state[0] += total(squares) / step.dtype.type(width)
            pace = spread(step[0] / (np.sqrt(state[0]) + step[4]))
        for column in range(0, width, lanes):
            values = load(weight, column, width)
            change = gradient = factor * load(sums, column, width) + decay * values
            if rule != _SGD and rule != _ROWWISE_ADAGRAD:
                kept = load(state, column, width)
                if rule == _ADAGRAD:
                    kept = kept + gradient * gradient
                    change = gradient / (root(kept) + eps)
                elif rule == _ADAM:
                    moments = pointer(second_at + row * row_bytes, step)
                    kept, squares = kept + first * (gradient - kept), load(moments, column, width)
                    squares = squares + second * (gradient * gradient - squares)
                    store(moments, column, width, squares)
                    change = kept / (root(squares) + eps)
                else:
                    kept = first * kept + gradient
                    change = gradient + first * kept if rule == _NESTEROV else kept
                store(state, column, width, kept)
            store(weight, column, width, shrink * values - pace * change)
        if uses_at:
            uses[2 * row] += 1
            uses[2 * row + 1] = stamp
    scratch[0] = 0  # Numba frees an array after its last use, whatever points into it
