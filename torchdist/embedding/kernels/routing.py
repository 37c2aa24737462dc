"""Routing in torch operations. Their number does not depend on the features', and none waits for a GPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdist import gpu
from torchdist.embedding import hashing
from torchdist.embedding.kernels.forms import Bags, Cuts, Feature, Routed


def _before(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))


def _chosen(values: Tensor, kept: Tensor, places: Tensor) -> Tensor:
    """`values[kept]`, and then zeros. `places` is `_before(kept)`."""
    return values.new_zeros(len(values) + 1).scatter_(0, places[:-1].where(kept, len(values)), values)[:-1]


def _tally(places: Tensor, kept: Tensor, count: int) -> Tensor:
    return places.new_zeros(count).index_add_(0, places, kept.long())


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


def route(features: Sequence[Feature], shards: int, rank: int, keeps_order: bool) -> Routed:
    """Check the features' values, and sort their ids into requests. `order` is due only if `keeps_order`."""
    ids, count = torch.cat([each.ids for each in features]).long(), len(features)
    facts = gpu.to_device(
        torch.tensor([each.numbers() for each in features], device="cpu").T.contiguous(), ids.device
    )
    id_counts, kinds, _, bag_counts, rows, widths, targets, drops, dropped = facts
    bags, nowhere = sum(each.bags for each in features), shards * count
    of_id = torch.repeat_interleave(id_counts, output_size=len(ids))
    of_bag = torch.repeat_interleave(bag_counts, output_size=bags)
    lengths, is_bad = _lengths(features, facts, of_bag)
    is_fixed, target = rows[of_id] > 0, targets[of_id]
    is_bad |= (is_fixed & ((ids < 0) | (ids >= rows[of_id]))).any()
    bag = torch.searchsorted(lengths.cumsum(0), torch.arange(len(ids), device=ids.device), right=True)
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
    every_bag = torch.arange(bags, device=ids.device)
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
