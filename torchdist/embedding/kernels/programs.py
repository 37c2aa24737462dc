"""Triton's programs. Each reads addresses and sizes from small arrays, so one launch serves all tables."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton reads a parameter's annotation as its type on the GPU, so only the constants have one.

import triton
import triton.language as tl

from torchdist.embedding import hashing
from torchdist.embedding.kernels.forms import Rule

GOLDEN = tl.constexpr(hashing.signed(hashing.GOLDEN))
FIRST_MULTIPLIER = tl.constexpr(hashing.signed(hashing.FIRST_MULTIPLIER))
SECOND_MULTIPLIER = tl.constexpr(hashing.signed(hashing.SECOND_MULTIPLIER))
LEVEL_BITS, LEVEL_MASK = tl.constexpr(hashing.LEVEL_BITS), tl.constexpr((1 << hashing.LEVEL_BITS) - 1)
SGD, MOMENTUM, NESTEROV, ADAGRAD, ROWWISE_ADAGRAD, ADAM = (tl.constexpr(int(each)) for each in Rule)
# A lane adds one vector at a time, and waits for memory each time. So a longer sum than this, such as a
# frequent id's gradient, is left to the whole program, which adds WIDER vectors for each lane at once.
LONG, WIDER = tl.constexpr(32), tl.constexpr(4)


@triton.jit
def _mix(keys):
    bits = keys + GOLDEN
    bits = (bits ^ ((bits >> 30) & 0x3FFFFFFFF)) * FIRST_MULTIPLIER
    bits = (bits ^ ((bits >> 27) & 0x1FFFFFFFFF)) * SECOND_MULTIPLIER
    return bits ^ ((bits >> 31) & 0x1FFFFFFFF)


@triton.jit
def _job(jobs, blocks, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's row of `jobs`, its lanes' numbers in that job, and which of them have work.

    `blocks` has each program's job. A job's row starts with its first program and its size.
    """
    job = jobs + tl.load(blocks + tl.program_id(0)) * COLUMNS
    lanes = (tl.program_id(0) - tl.load(job)) * BLOCK + tl.arange(0, BLOCK)
    return job + 2, lanes, lanes < tl.load(job + 1)


@triton.jit
def _first(is_chosen, BLOCK: tl.constexpr):
    """A mask of the first of those lanes."""
    lanes = tl.arange(0, BLOCK)
    return lanes == tl.min(tl.where(is_chosen, lanes, BLOCK))


@triton.jit
def _rows(
    job, index, is_live, ids, scales, keys, levels,
    DTYPE: tl.constexpr, EXACT: tl.constexpr, IS_SCALED: tl.constexpr, DRAWS: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """For `pool`: the scaled rows of the ids in those places."""
    matrix, stride, width = tl.load(job).to(tl.pointer_type(DTYPE)), tl.load(job + 1), tl.load(job + 2)
    row, columns = tl.load(ids + index, mask=is_live, other=0), tl.arange(0, WIDTH).to(tl.int64)[None, :]
    is_held = (is_live & (row >= 0))[:, None] & (columns < width)
    values = tl.load(matrix + row[:, None] * stride + columns, mask=is_held, other=0.0).to(EXACT)
    if DRAWS:  # noqa: SIM102 - the first is decided as it compiles
        if tl.min(row) < 0:
            stream = _mix(tl.load(keys + index, mask=is_live, other=0)) ^ tl.load(job + 5)
            bits = _mix(stream[:, None] + (columns >> 2) * GOLDEN)
            level = tl.load(levels + ((bits >> (columns & 3) * LEVEL_BITS) & LEVEL_MASK))
            first = level.to(tl.float64) * tl.load(job + 6).to(tl.float64, bitcast=True)
            values = tl.where(row[:, None] < 0, first.to(EXACT).to(DTYPE).to(EXACT), values)
    if IS_SCALED:
        values *= tl.load(scales + index, mask=is_live, other=0.0).to(EXACT)[:, None]
    return values


@triton.jit
def pool(
    jobs, blocks, ids, lengths, ends, scales, divisors, keys, levels,
    DTYPE: tl.constexpr, EXACT: tl.constexpr, IS_SCALED: tl.constexpr, DIVIDES: tl.constexpr,
    DRAWS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A lane sums one bag. A job: its matrix, stride, width, first bag, out, seed, and std as bits."""
    job, lanes, is_bag = _job(jobs, blocks, 9, BLOCK)
    width, bag, columns = tl.load(job + 2), tl.load(job + 3) + lanes, tl.arange(0, WIDTH)[None, :]
    stop, length = tl.load(ends + bag, mask=is_bag, other=0), tl.load(lengths + bag, mask=is_bag, other=0)
    sums, is_long = tl.zeros([BLOCK, WIDTH], EXACT), length > LONG
    index = tl.where(is_long, stop, stop - length)
    while tl.max(stop - index) > 0:
        is_live = index < stop
        sums += _rows(job, index, is_live, ids, scales, keys, levels, DTYPE, EXACT, IS_SCALED, DRAWS, WIDTH)
        index += 1
    while tl.max(is_long.to(tl.int32)) > 0:
        is_next = _first(is_long, BLOCK)
        start, end = tl.sum(tl.where(is_next, stop - length, 0)), tl.sum(tl.where(is_next, stop, 0))
        parts = tl.zeros([WIDER * BLOCK, WIDTH], EXACT)
        while start < end:
            run = start + tl.arange(0, WIDER * BLOCK)
            parts += _rows(
                job, run, run < end, ids, scales, keys, levels, DTYPE, EXACT, IS_SCALED, DRAWS, WIDTH
            )
            start += WIDER * BLOCK
        sums = tl.where(is_next[:, None], tl.sum(parts, 0)[None, :], sums)
        is_long &= ~is_next
    if DIVIDES:
        sums /= tl.load(divisors + bag, mask=is_bag, other=1).to(EXACT)[:, None]
    out = tl.load(job + 4).to(tl.pointer_type(DTYPE)) + lanes[:, None] * width + columns
    tl.store(out, sums.to(DTYPE), mask=is_bag[:, None] & (columns < width))


@triton.jit
def list_terms(jobs, blocks, keys, sources, factors, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    """A lane writes one bag's terms: each id's row, counted through all tables, or -1; its vector; its scale.

    A job: the addresses of its ids, its bags' lengths and ends, and its scales and vectors; a vector's bytes;
    its table's first row and padding row; and what turns an id's place into its term's.
    """
    job, lanes, is_bag = _job(jobs, blocks, 11, BLOCK)
    ids, scales = tl.load(job).to(tl.pointer_type(tl.int64)), tl.load(job + 3)
    stop = tl.load(tl.load(job + 2).to(tl.pointer_type(tl.int64)) + lanes, mask=is_bag, other=0)
    index = stop - tl.load(tl.load(job + 1).to(tl.pointer_type(tl.int64)) + lanes, mask=is_bag, other=0)
    vector, shift = tl.load(job + 4) + lanes * tl.load(job + 5), tl.load(job + 8)
    while tl.max(stop - index) > 0:
        is_live = index < stop
        row = tl.load(ids + index, mask=is_live, other=0)
        key = tl.where((row >= 0) & (row != tl.load(job + 7)), row + tl.load(job + 6), -1)
        scale = tl.load(scales.to(tl.pointer_type(DTYPE)) + index, mask=is_live & (scales != 0), other=1.0)
        tl.store(keys + shift + index, key, mask=is_live)
        tl.store(sources + shift + index, vector, mask=is_live)
        tl.store(factors + shift + index, scale, mask=is_live)
        index += 1


@triton.jit
def _step(steps, number: tl.constexpr, EXACT: tl.constexpr):
    return tl.load(steps + number).to(tl.float64, bitcast=True).to(EXACT)[:, None]


@triton.jit
def _terms(index, is_live, is_column, order, sources, factors, DTYPE: tl.constexpr, EXACT: tl.constexpr):
    """For `update`: the scaled vectors of the terms in those places."""
    term, columns = tl.load(order + index, mask=is_live, other=0), tl.arange(0, is_column.shape[1])[None, :]
    vector = tl.load(sources + term, mask=is_live, other=0).to(tl.pointer_type(DTYPE))[:, None] + columns
    scale = tl.load(factors + term, mask=is_live, other=0.0).to(EXACT)[:, None]
    return scale * tl.load(vector, mask=is_column & is_live[:, None], other=0.0).to(EXACT)


@triton.jit(do_not_specialize=["count"])
def update(
    tables, table_of, keys, order, sources, factors, count,
    RULE: tl.constexpr, DTYPE: tl.constexpr, EXACT: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The keys are sorted. The lane at a row's first term sums them all, and updates the row.

    A table: its first row, width, the addresses of its weight, states and uses, its stamp, and `UpdateArgs`.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + index, mask=index < count, other=-1)
    leads = (key >= 0) & (key != tl.load(keys + index - 1, mask=(index > 0) & (index < count), other=-1))
    table = tables + tl.load(table_of + index, mask=leads, other=0) * 14
    row, width, columns = key - tl.load(table), tl.load(table + 1), tl.arange(0, WIDTH)[None, :]
    inside = leads[:, None] & (columns < width[:, None])
    is_long = leads & (tl.load(keys + index + LONG, mask=index + LONG < count, other=-1) == key)
    sums, is_live, place = tl.zeros([BLOCK, WIDTH], EXACT), leads & ~is_long, index
    while tl.max(is_live.to(tl.int32)) > 0:
        sums += _terms(place, is_live, inside, order, sources, factors, DTYPE, EXACT)
        place += 1
        is_live &= tl.load(keys + place, mask=is_live & (place < count), other=-1) == key
    while tl.max(is_long.to(tl.int32)) > 0:
        is_next = _first(is_long, BLOCK)
        start, wanted = tl.sum(tl.where(is_next, index, 0)), tl.sum(tl.where(is_next, key, 0))
        is_column, parts = (
            columns < tl.sum(tl.where(is_next, width, 0)),
            tl.zeros([WIDER * BLOCK, WIDTH], EXACT),
        )
        while tl.load(keys + start, mask=start < count, other=-1) == wanted:
            run = start + tl.arange(0, WIDER * BLOCK)
            is_same = tl.load(keys + run, mask=run < count, other=-1) == wanted
            parts += _terms(run, is_same, is_column, order, sources, factors, DTYPE, EXACT)
            start += WIDER * BLOCK
        sums = tl.where(is_next[:, None], tl.sum(parts, 0)[None, :], sums)
        is_long &= ~is_next

    places, steps = (row * width)[:, None] + columns, table + 7
    weight = tl.load(table + 2).to(tl.pointer_type(DTYPE))[:, None] + places
    state = tl.load(table + 3).to(tl.pointer_type(EXACT))[:, None]
    values, eps, first = (
        tl.load(weight, mask=inside, other=0.0).to(EXACT),
        _step(steps, 4, EXACT),
        _step(steps, 5, EXACT),
    )
    gradient = _step(steps, 1, EXACT) * sums + _step(steps, 2, EXACT) * values
    change = gradient
    if RULE == ROWWISE_ADAGRAD:
        squares = tl.load(state + row[:, None], mask=leads[:, None], other=1.0)
        squares += (tl.sum(gradient * gradient, 1) / width.to(EXACT))[:, None]
        change = gradient / (tl.sqrt(squares) + eps)
    elif RULE != SGD:
        kept = tl.load(state + places, mask=inside, other=1.0)
        if RULE == ADAGRAD:
            kept += gradient * gradient
            change = gradient / (tl.sqrt(kept) + eps)
        elif RULE == ADAM:
            moments = tl.load(table + 4).to(tl.pointer_type(EXACT))[:, None] + places
            kept += first * (gradient - kept)
            second = tl.load(moments, mask=inside, other=1.0)
            second += _step(steps, 6, EXACT) * (gradient * gradient - second)
            change = kept / (tl.sqrt(second) + eps)
        else:
            kept = first * kept + gradient
            change = gradient + first * kept if RULE == NESTEROV else kept
    has_uses = leads & (tl.load(table + 5) != 0)
    uses = tl.load(table + 5).to(tl.pointer_type(tl.int32)) + 2 * row
    counts = tl.load(uses, mask=has_uses, other=0)
    tl.debug_barrier()  # several threads may read one value, and all must have before one writes it
    tl.store(
        weight, (_step(steps, 3, EXACT) * values - _step(steps, 0, EXACT) * change).to(DTYPE), mask=inside
    )
    if RULE == ROWWISE_ADAGRAD:
        tl.store(state + row[:, None], squares, mask=leads[:, None])
    elif RULE != SGD:
        tl.store(state + places, kept, mask=inside)
    if RULE == ADAM:
        tl.store(moments, second, mask=inside)
    tl.store(uses, counts + 1, mask=has_uses)
    tl.store(uses + 1, tl.load(table + 6).to(tl.int32), mask=has_uses)


@triton.jit
def find(jobs, blocks, keys, out, BLOCK: tl.constexpr):
    """A job: the addresses of its slots and keys, its number of slots, and the place of its first key."""
    job, lanes, is_key = _job(jobs, blocks, 6, BLOCK)
    slots, held = tl.load(job).to(tl.pointer_type(tl.int32)), tl.load(job + 1).to(tl.pointer_type(tl.int64))
    mask, index = tl.load(job + 2) - 1, tl.load(job + 3) + lanes
    key = tl.load(keys + index, mask=is_key, other=0)
    slot, found, pending = _mix(key), tl.full([BLOCK], -1, tl.int64), is_key
    while tl.max(pending.to(tl.int32)) > 0:
        place = tl.load(slots + (slot & mask), mask=pending, other=0).to(tl.int64) - 1
        is_hit = (place >= 0) & (tl.load(held + place, mask=place >= 0, other=0) == key)
        found = tl.where(is_hit, place, found)
        pending = (place >= 0) & ~is_hit
        slot += 1
    tl.store(out + index, found, mask=is_key)


@triton.jit
def insert(jobs, blocks, BLOCK: tl.constexpr):
    """Jobs are as in `find`. The keys are distinct, so a lane only has to win an empty slot."""
    job, lanes, pending = _job(jobs, blocks, 6, BLOCK)
    slots, held = tl.load(job).to(tl.pointer_type(tl.int32)), tl.load(job + 1).to(tl.pointer_type(tl.int64))
    mask, place = tl.load(job + 2) - 1, tl.load(job + 3) + lanes
    slot = _mix(tl.load(held + place, mask=pending, other=0))
    while tl.max(pending.to(tl.int32)) > 0:
        # atomic_cas takes no mask, so idle lanes expect a value that no slot holds.
        expected = tl.where(pending, 0, -1).to(tl.int32)
        pending &= tl.atomic_cas(slots + (slot & mask), expected, (place + 1).to(tl.int32)) != 0
        slot += 1
