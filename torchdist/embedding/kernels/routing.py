"""Routing in torch operations. Their number does not depend on the features', and none waits for a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchdist import gpu
from torchdist.embedding import hashing
from torchdist.embedding.kernels.forms import Array, Bags, Cuts, Feature, Routed, own_first, starts


def _before(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))


def _chosen(values: Tensor, kept: Tensor, places: Tensor) -> Tensor:
    """`values[kept]`, and then zeros. `places` is `_before(kept)`."""
    return values.new_zeros(len(values) + 1).scatter_(0, places[:-1].where(kept, len(values)), values)[:-1]


def _tally(places: Tensor, kept: Tensor, count: int) -> Tensor:
    return places.new_zeros(count).index_add_(0, places, kept.long())


def upload(values: Array, device: torch.device) -> Tensor:
    return gpu.to_device(torch.from_numpy(np.ascontiguousarray(values, np.int64)), device)


def _numbered(counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For runs of those lengths: each item's place, and its run. repeat_interleave is slow for long ones."""
    places = torch.arange(total, device=counts.device)
    return places, torch.searchsorted(counts.cumsum(0), places, right=True)


def _is_outside(ids: Tensor, rows: Tensor) -> Tensor:
    return ((rows > 0) & ((ids < 0) | (ids >= rows))).any()


def _lengths(features: Sequence[Feature], facts: Tensor, feature_of: Tensor) -> tuple[Tensor, Tensor]:
    """Of all the bags, and whether any offset or length is bad."""
    id_counts, _, cut_counts, bag_counts = facts[:4]
    ids, kind, cuts, bags = facts[:4, feature_of]
    given = [each.cuts for each in features if each.cuts is not None]
    values = F.pad(torch.cat(given).long() if given else feature_of[:0], (0, 2))
    number = torch.arange(len(feature_of), device=facts.device) - _before(bag_counts)[feature_of]
    place = (_before(cut_counts)[feature_of] + number).where(cuts > 0, 0)
    value, following = values[place], values[place + 1].where(number + 1 < cuts, ids)
    lengths = (following - value).where(kind == Cuts.OFFSETS, value.where(kind == Cuts.LENGTHS, ids // bags))
    is_bad = (lengths < 0) | (lengths > ids) | ((kind == Cuts.OFFSETS) & (number == 0) & (value != 0))
    is_bad |= (number == bags - 1) & (lengths.cumsum(0) != id_counts.cumsum(0)[feature_of])
    return lengths, is_bad.any()


def _route_whole_bags(features: Sequence[Feature], shards: int, rank: int, keeps_order: bool) -> Routed:
    """Where every bag goes whole to its table's one owner. The host knows the order, so nothing is sorted."""
    numbers, device = np.array([each.numbers() for each in features], np.int64).T, features[0].ids.device
    id_counts, _, _, bag_counts, _, widths, targets = numbers[:7]
    every, by_owner = np.arange(len(features)), targets.argsort(kind="stable")
    counts = np.zeros((shards, len(features), 3), np.int64)
    counts[targets, every] = np.stack([id_counts, bag_counts, bag_counts], 1)
    replies = own_first(counts[..., 1] * widths, rank)[targets, every] - starts(bag_counts) * widths
    # What turns the place of a feature's id, or of its bag, from that in the requests into that in the input.
    moves = [starts(each)[by_owner] - starts(each[by_owner]) for each in (id_counts, bag_counts)]
    facts = np.vstack([numbers[:6, by_owner], replies[by_owner], *moves])
    sent = upload(np.concatenate([facts.ravel(), counts.ravel()]), device)
    known, features = sent[: facts.size].view(facts.shape), [features[each] for each in by_owner]
    ids = torch.cat([each.ids for each in features]).long()
    (places, of_id), (bags, of_bag) = _numbered(known[0], len(ids)), _numbered(known[3], bag_counts.sum())
    lengths, is_bad = _lengths(features, known, of_bag)
    is_bad |= _is_outside(ids, known[4][of_id])
    width, reply, _, move = known[5:, of_bag]
    bags, ones = bags + move, torch.ones_like(bags)
    by_bag = ones.new_empty(2, len(bags)).index_copy_(1, bags, torch.stack([reply + bags * width, lengths]))
    return Routed(
        torch.cat([sent[facts.size :], is_bad.long().view(1)]),
        Bags(ids, lengths),
        places + known[7][of_id] if keeps_order else places,
        Bags(bags, ones),
        Bags(by_bag[0], ones),
        by_bag[1],
    )


def route(features: Sequence[Feature], shards: int, rank: int, keeps_order: bool) -> Routed:
    """Check the features' values, and sort their ids into requests. `order` is due only if `keeps_order`."""
    if all(each.kind != Cuts.NONE and each.target >= 0 and each.dropped is None for each in features):
        return _route_whole_bags(features, shards, rank, keeps_order)
    ids, count = torch.cat([each.ids for each in features]).long(), len(features)
    facts = upload(np.array([each.numbers() for each in features], np.int64).T, ids.device)
    id_counts, kinds, _, bag_counts, rows, widths, targets, drops, dropped = facts
    bags, nowhere = sum(each.bags for each in features), shards * count
    (_, of_id), (every_bag, of_bag) = _numbered(id_counts, len(ids)), _numbered(bag_counts, bags)
    lengths, is_bad = _lengths(features, facts, of_bag)
    is_fixed, target = rows[of_id] > 0, targets[of_id]
    is_bad |= _is_outside(ids, rows[of_id])
    _, bag = _numbered(lengths, len(ids))
    bag.clamp_(max=max(bags - 1, 0))  # bad offsets must do no harm before the host has heard of them
    owner = target.where(target >= 0, (ids % shards).where(is_fixed, hashing.owners(ids, shards)))
    is_kept = (drops[of_id] == 0) | (ids != dropped[of_id])

    # An item is an id, or stands for a bag that goes whole, and so is a request even if it is empty.
    goes_whole = (kinds[of_bag] != Cuts.NONE) & (targets[of_bag] >= 0)
    segment = torch.cat(
        [
            (owner * count + of_id).where(is_kept, nowhere),
            (targets[of_bag] * count + of_bag).where(goes_whole, nowhere),
        ]
    )
    group = torch.cat([ids.where(kinds[of_id] == Cuts.NONE, bag), every_bag])
    order = group.argsort(stable=True)
    segment, by_segment = segment[order].sort(stable=True)
    order = order[by_segment]
    group, item_bag = group[order], torch.cat([bag, every_bag])[order]
    row = F.pad((ids // shards).where(is_fixed & (target < 0), ids), (0, bags))[order]

    is_real, is_plain = segment < nowhere, kinds[segment % count] == Cuts.NONE
    is_new = (segment != segment.roll(1)) | (group != group.roll(1))
    is_new[:1].fill_(True)
    is_new &= is_real
    is_sent = is_real & (order < len(ids)) & (is_new | ~is_plain)
    is_link = is_new | (is_real & is_plain)
    sent, asked, links = _before(is_sent), _before(is_new), _before(is_link)
    edges = torch.searchsorted(segment, torch.arange(nowhere + 1, device=ids.device))
    counts = torch.stack([sent[edges], asked[edges], links[edges]], 1).diff(dim=0)
    request = (asked[1:] - 1).clamp(min=0)

    width = widths[segment % count]
    ends = _before(width * is_new)
    place, own_start, own_end = ends[1:] - width, *ends[edges[rank * count :: count][:2]]
    place += (own_end - own_start) * (segment < rank * count) - own_start * (segment // count == rank)
    by_bag = item_bag.where(is_link, bags).argsort(stable=True)
    return Routed(
        torch.cat([counts.view(-1), is_bad.long().view(1)]),
        Bags(_chosen(row, is_sent, sent), _tally(request, is_sent, len(order))),
        _chosen(order, is_sent, sent),
        Bags(_chosen(item_bag, is_link, links), _tally(request, is_link, len(order))),
        Bags(place[by_bag], _tally(item_bag, is_link, bags)),
        _tally(bag, is_kept, bags),
    )
