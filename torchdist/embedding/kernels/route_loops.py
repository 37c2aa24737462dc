"""Numba's loops for `route`. Each feature is sorted by owner, and then the owners' parts are put together."""

from typing import Any

import numba
import numpy as np

from torchdist.embedding.kernels import key_loops
from torchdist.embedding.kernels.forms import Cuts
from torchdist.embedding.kernels.intrinsics import jit, pointer

Array = Any

_NONE, _EVEN, _OFFSETS, _LENGTHS = map(int, Cuts)


@jit
def order_by(numbers: Array, count: int) -> tuple[Array, Array]:
    """The stable order that sorts numbers below `count`, and how often each occurs."""
    sizes, places = np.zeros(count, np.int64), np.empty(count, np.int64)
    order, start = np.empty(len(numbers), np.int64), 0
    for number in numbers:
        sizes[number] += 1
    for number in range(count):
        places[number] = start
        start += sizes[number]
    for index in range(len(numbers)):
        order[places[numbers[index]]] = index
        places[numbers[index]] += 1
    return order, sizes


@jit
def _measure(ids: Array, kind: int, cuts: Array, rows: int, lengths: Array) -> bool:
    """Fill in the bags' lengths, and say whether all values are good."""
    count, is_bad, total = len(ids), kind == _OFFSETS and len(lengths) > 0 and cuts[0] != 0, 0
    even = count // max(len(lengths), 1)
    for bag in range(len(lengths)):
        if kind == _OFFSETS:
            length = (cuts[bag + 1] if bag + 1 < len(cuts) else count) - cuts[bag]
        else:
            length = cuts[bag] if kind == _LENGTHS else even
        is_bad |= np.uint64(length) > np.uint64(count)
        lengths[bag] = length
        total += length
    if rows:
        for index in range(count):
            is_bad |= np.uint64(ids[index]) >= np.uint64(rows)
    return total == count and not is_bad


@jit
def _drop(ids: Array, lengths: Array, dropped: int) -> tuple[Array, Array]:
    """The other ids, and where they were. The lengths shrink."""
    kept, places, index, count = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64), 0, 0
    for bag in range(len(lengths)):
        before = count
        for _ in range(lengths[bag]):
            kept[count], places[count] = ids[index], index
            count += ids[index] != dropped
            index += 1
        lengths[bag] = count - before
    return kept[:count], places[:count]


@jit
def _locate(ids: Array, is_fixed: bool, target: int, shards: int) -> tuple[Array, Array]:
    """Each id's owner, and what the owner calls it."""
    owners = np.empty(len(ids), np.int64)
    if target >= 0 or not is_fixed:
        for index in range(len(ids)):
            owners[index] = target if target >= 0 else key_loops.owner(ids[index], shards)
        return owners, ids
    rows = np.empty(len(ids), np.int64)
    for index in range(len(ids)):
        rows[index] = np.uint64(ids[index]) // np.uint64(shards)
        owners[index] = ids[index] - rows[index] * shards
    return owners, rows


@jit
def _filled(count: int, start: int, step: int) -> Array:
    values = np.empty(count, np.int64)
    for index in range(count):
        values[index] = start + step * index
    return values


@jit
def _picked(values: Array, places: Array) -> Array:
    found = np.empty(len(places), np.int64)
    for index in range(len(places)):
        found[index] = values[np.uint64(places[index])]
    return found


# These two give a feature's ids, its requests' lengths and numbers of links, its links, and its ids' order.


@jit
def _split_bags(owners: Array, rows: Array, lengths: Array, counts: Array, keeps_order: bool) -> Any:
    shards, count = len(counts), len(rows)
    for owner in owners:
        counts[np.uint64(owner), 0] += 1
    places, start = np.empty(shards, np.int64), 0
    for owner in range(shards):
        places[owner] = start
        start += counts[owner, 0]
    sent, bags, index = np.empty(count, np.int64), np.empty(count, np.int64), 0
    order = np.empty(count if keeps_order else 0, np.int64)
    for bag in range(len(lengths)):
        for _ in range(lengths[bag]):
            owner = np.uint64(owners[np.uint64(index)])
            place = np.uint64(places[owner])
            places[owner] += 1
            sent[place], bags[place] = rows[np.uint64(index)], bag
            if keeps_order:
                order[place] = index
            index += 1
    sizes, found = owners, -1
    for shard in range(shards):
        previous, run, before = -1, 0, found
        for at in range(places[shard] - counts[shard, 0], places[shard]):
            new = int(bags[np.uint64(at)] != previous)  # a branch would be mispredicted half the time
            found += new
            run, previous = run * (1 - new) + 1, bags[np.uint64(at)]
            bags[np.uint64(found)], sizes[np.uint64(found)] = previous, run
        counts[shard, 1] = counts[shard, 2] = found - before
    return sent, sizes[: found + 1], _filled(found + 1, 1, 0), bags[: found + 1], order


@jit
def _distinct_rows(ids: Array, is_fixed: bool, target: int, counts: Array) -> Any:
    found, numbers = key_loops.distinct(ids)
    owners, rows = _locate(found, is_fixed, target, len(counts))
    by_owner, _ = order_by(owners, len(counts))
    requests = np.empty(len(found), np.int64)
    for request in range(len(found)):
        requests[by_owner[request]] = request
    links, repeats = order_by(_picked(requests, numbers), len(found))
    order, start = np.empty(len(found), np.int64), 0
    for request in range(len(found)):
        owner, order[request] = owners[by_owner[request]], links[start]
        counts[owner, 0] += 1
        counts[owner, 1] += 1
        counts[owner, 2] += repeats[request]
        start += repeats[request]
    return _picked(rows, by_owner), _filled(len(found), 1, 0), repeats, links, order


@jit
def _copy(source: Array, start: int, count: int, added: int, out: Array, place: int) -> None:
    values, target = source[start : start + count], out[place : place + count]
    for index in range(len(values)):
        target[index] = values[index] + added


@jit
def _replies_by_bag(counts: Array, widths: Array, rank: int, links: Array, repeats: Array, bags: int) -> Any:
    sizes, ends, own, start = np.zeros(bags, np.int64), np.empty(bags, np.int64), 0, 0
    for bag in links:
        sizes[np.uint64(bag)] += 1
    for bag in range(bags):
        ends[bag] = start
        start += sizes[bag]
    for feature in range(len(widths)):
        own += counts[rank, feature, 1] * widths[feature]
    places, request, link, others = np.empty(len(links), np.int64), 0, 0, own
    for owner in range(len(counts)):
        place = 0 if owner == rank else others
        for feature in range(len(widths)):
            for _ in range(counts[owner, feature, 1]):
                for _ in range(repeats[np.uint64(request)]):
                    linked = np.uint64(links[np.uint64(link)])
                    places[np.uint64(ends[linked])] = place
                    ends[linked] += 1
                    link += 1
                request += 1
                place += widths[feature]
        others = others if owner == rank else place
    return places, sizes


@jit
def route(features: Array, shards: int, rank: int, keeps_order: bool) -> Any:
    """A feature is `Feature.numbers`, and then the addresses of its ids and cuts."""
    count, bags = len(features), 0
    for feature in range(count):
        bags += features[feature, 3]
    flat, sizes = np.zeros(shards * count * 3 + 1, np.int64), np.empty(bags, np.int64)
    counts, nothing = flat[:-1].reshape(shards, count, 3), np.empty(0, np.int64)
    parts, first_bag, totals = [], 0, np.zeros(3, np.int64)
    for feature in range(count):
        id_count, kind, cut_count, bag_count, rows, _, target, drops, dropped, ids_at, cuts_at = features[
            feature
        ]
        ids, lengths = numba.carray(pointer(ids_at, flat), id_count), sizes[first_bag : first_bag + bag_count]
        if not _measure(ids, kind, numba.carray(pointer(cuts_at, flat), cut_count), rows, lengths):
            flat[-1] = 1
            return flat, nothing, nothing, nothing, nothing, nothing, nothing, nothing, nothing
        places, own = nothing, np.zeros((shards, 3), np.int64)
        if drops:
            ids, places = _drop(ids, lengths, dropped)
        if kind == _NONE:
            sent, lengths, repeats, links, order = _distinct_rows(ids, rows > 0, target, own)
            links = _picked(places, links) if drops else links
        elif target >= 0:
            own[target, 0], own[target, 1], own[target, 2] = len(ids), bag_count, bag_count
            sent, repeats, links = ids, _filled(bag_count, 1, 0), _filled(bag_count, 0, 1)
            order = _filled(len(ids) * keeps_order, 0, 1)
        else:
            owners, local = _locate(ids, rows > 0, target, shards)
            sent, lengths, repeats, links, order = _split_bags(owners, local, lengths, own, keeps_order)
        parts.append((sent, lengths, repeats, links, _picked(places, order) if drops else order))
        for owner in range(shards):
            for column in range(3):
                counts[owner, feature, column] = own[owner, column]
                totals[column] += own[owner, column]
        first_bag += bag_count

    sent, order = np.empty(totals[0], np.int64), np.empty(totals[0] * keeps_order, np.int64)
    lengths, repeats, links = (
        np.empty(totals[1], np.int64),
        np.empty(totals[1], np.int64),
        np.empty(totals[2], np.int64),
    )
    taken, filled = np.zeros((count, 3), np.int64), np.zeros(3, np.int64)
    for owner in range(shards):
        first_id = first_bag = 0
        for feature in range(count):
            part, start, size = parts[feature], taken[feature], counts[owner, feature]
            _copy(part[0], start[0], size[0], np.int64(0), sent, filled[0])
            _copy(part[1], start[1], size[1], np.int64(0), lengths, filled[1])
            _copy(part[2], start[1], size[1], np.int64(0), repeats, filled[1])
            _copy(part[3], start[2], size[2], first_bag, links, filled[2])
            _copy(part[4], start[0], size[0] * keeps_order, first_id, order, filled[0])
            for column in range(3):
                start[column] += size[column]
                filled[column] += size[column]
            first_id += features[feature, 0]
            first_bag += features[feature, 3]
    places, replies = _replies_by_bag(counts, features[:, 5], rank, links, repeats, bags)
    return flat, sent, lengths, order, links, repeats, places, replies, sizes
