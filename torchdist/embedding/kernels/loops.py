"""Numba's loops, compiled on first use and cached on disk. They check no bounds: their callers have."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from torchdist.embedding.kernels.reference import Rule

Array = Any

_SGD, _MOMENTUM, _NESTEROV, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM = map(int, Rule)
_AHEAD = 16  # rows; a table is far larger than the cache, so waiting for memory is most of the work
_DIGIT_BITS = 11

# Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
_jit: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(
    cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy"
)


def _prefetch_signature(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), number(0), number(3), number(1)])
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


_prefetch: Any = intrinsic(_prefetch_signature)


@_jit
def _fetch_row(base: int, row_bytes: int, row: int) -> None:
    for offset in range(0, min(row_bytes, 512), 64):
        _prefetch(base + row * row_bytes + offset)


@_jit
def group(ids: Array) -> tuple[Array, Array, Array]:
    """A radix sort, whose time depends on the number of ids and hardly on their range."""
    count = len(ids)
    keys, order = ids.copy(), np.arange(count)
    spare_keys, spare_order = np.empty_like(keys), np.empty_like(order)
    largest, shift, mask = ids.max() if count else 0, 0, (1 << _DIGIT_BITS) - 1
    while shift < 63 and largest >> shift:
        starts: Array = np.zeros(mask + 2, np.int64)
        for key in keys:
            starts[((key >> shift) & mask) + 1] += 1
        starts = np.cumsum(starts)
        for index in range(count):
            digit = (keys[index] >> shift) & mask
            place = starts[digit]
            starts[digit] = place + 1
            spare_keys[place], spare_order[place] = keys[index], order[index]
        keys, spare_keys, order, spare_order = spare_keys, keys, spare_order, order
        shift += _DIGIT_BITS
    distinct, counts, found, previous, run = spare_keys, spare_order, -1, -1, 0
    for key in keys:  # without a branch, which would be mispredicted half the time
        new = int(key != previous)
        found += new
        run = run * (1 - new) + 1
        distinct[found], counts[found], previous = key, run, key
    return order, distinct[: found + 1], counts[: found + 1]


@_jit
def bag_numbers(lengths: Array, total: int) -> Array:
    numbers, place = np.empty(total, np.int64), 0
    for bag in range(len(lengths)):
        for _ in range(lengths[bag]):
            numbers[place] = bag
            place += 1
    return numbers


@_jit
def split_bags(ids: Array, lengths: Array, shards: int) -> tuple[Array, ...]:
    count = len(ids)
    quotients, id_counts = np.empty(count, np.int64), np.zeros(shards, np.int64)
    for index in range(count):
        quotients[index] = np.uint64(ids[index]) // np.uint64(shards)
        id_counts[ids[index] - quotients[index] * shards] += 1
    places = np.cumsum(id_counts) - id_counts
    order, rows, bags = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.int64)
    index = 0
    for bag in range(len(lengths)):
        for _ in range(lengths[bag]):
            owner = ids[index] - quotients[index] * shards
            place = places[owner]
            places[owner] = place + 1
            order[place], rows[place], bags[place] = index, quotients[index], bag
            index += 1
    new_lengths, bag_counts, found = quotients, np.zeros(shards, np.int64), -1
    for owner in range(shards):
        previous, run, before = -1, 0, found
        for place in range(places[owner] - id_counts[owner], places[owner]):
            bag = bags[place]
            new = int(bag != previous)
            found += new
            run = run * (1 - new) + 1
            bags[found], new_lengths[found], previous = bag, run, bag
        bag_counts[owner] = found - before
    return order, rows, new_lengths[: found + 1], bags[: found + 1], id_counts, bag_counts


@_jit
def pool(weight: Array, ids: Array, lengths: Array, scales: Array, out: Array) -> None:
    width, base, one = weight.shape[1], np.int64(weight.ctypes.data), weight.dtype.type(1)
    index = 0
    for bag in range(len(out)):
        for column in range(width):
            out[bag, column] = 0
        for _ in range(lengths[bag] if len(lengths) else 1):
            if index + _AHEAD < len(ids):
                _fetch_row(base, width * weight.itemsize, ids[index + _AHEAD])
            row, scale = np.uint64(ids[index]), scales[index] if len(scales) else one
            for column in range(width):
                out[bag, column] += scale * weight[row, column]
            index += 1


@_jit
def add_rows(out: Array, places: Array, rows: Array) -> None:
    for index in range(len(places)):
        place = np.uint64(places[index])
        for column in range(out.shape[1]):
            out[place, column] += rows[index, column]


@_jit
def update(
    rule: int, step: Array, order: Array, rows: Array, counts: Array, sources: Array, scales: Array,
    vectors: Array, weight: Array, state: Array, second_state: Array,
) -> None:  # fmt: skip
    """Each row's gradient is summed in the cache and applied at once, so it is never stored."""
    rate, factor, decay, shrink, eps, first, second = step
    width, size = weight.shape[1], weight.itemsize
    bases = [np.int64(array.ctypes.data) for array in (weight, state, second_state, vectors)]
    gradient, ordered, index = np.empty(width, weight.dtype), sources[order], 0
    for number in range(len(rows)):
        if number + _AHEAD < len(rows):
            coming = rows[number + _AHEAD]
            _fetch_row(bases[0], width * size, coming)
            _fetch_row(bases[1], state.shape[1] * size, coming)
            _fetch_row(bases[2], second_state.shape[1] * size, coming)
        row = np.uint64(rows[number])
        for column in range(width):
            gradient[column] = decay * weight[row, column]
        for _ in range(counts[number]):
            if index + _AHEAD < len(ordered):
                _fetch_row(bases[3], width * size, ordered[index + _AHEAD])
            source, scale = (
                np.uint64(ordered[index]),
                factor * scales[order[index]] if len(scales) else factor,
            )
            for column in range(width):
                gradient[column] += scale * vectors[source, column]
            index += 1
        pace = rate
        if rule == _ROWWISE_ADAGRAD:
            squares = weight.dtype.type(0)
            for column in range(width):
                squares += gradient[column] * gradient[column]
            state[row, 0] += squares / weight.dtype.type(width)
            pace = rate / (np.sqrt(state[row, 0]) + eps)
        elif rule == _ADAGRAD:
            for column in range(width):
                state[row, column] += gradient[column] * gradient[column]
                gradient[column] /= np.sqrt(state[row, column]) + eps
        elif rule == _ADAM:
            for column in range(width):
                state[row, column] += first * (gradient[column] - state[row, column])
                square = gradient[column] * gradient[column]
                second_state[row, column] += second * (square - second_state[row, column])
                gradient[column] = state[row, column] / (np.sqrt(second_state[row, column]) + eps)
        elif rule != _SGD:
            for column in range(width):
                velocity = state[row, column] = first * state[row, column] + gradient[column]
                gradient[column] = gradient[column] + first * velocity if rule == _NESTEROV else velocity
        for column in range(width):
            weight[row, column] = shrink * weight[row, column] - pace * gradient[column]
