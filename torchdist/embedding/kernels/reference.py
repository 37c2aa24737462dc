"""The kernels in torch operations, for any device and dtype. `pool` and `update` never wait for a GPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdist.embedding import hashing
from torchdist.embedding.kernels import routing
from torchdist.embedding.kernels.forms import (
    FIRST_ID,
    IDS,
    MATRIX,
    Absent,
    Array,
    Bags,
    Index,
    Rule,
    Terms,
    Update,
    UpdateArgs,
)

route = routing.route


def bag_numbers(lengths: Tensor, total: int) -> Tensor:
    return torch.repeat_interleave(lengths, output_size=total)


def _sums(matrix: Tensor, ids: Tensor, starts: Tensor, scales: Tensor | None) -> Tensor:
    return F.embedding_bag(ids, matrix, starts, mode="sum", per_sample_weights=scales)


def pool(
    matrices: Sequence[Tensor],
    bags: Bags,
    spans: Array,
    outs: Sequence[Tensor],
    divisors: Tensor | None = None,
    absent: Absent | None = None,
) -> None:
    """Write the sum of each bag's rows, over its divisor. A matrix's rows may have any stride."""
    for number, first_id, id_count, first_bag, count, buffer, place, origin in spans.tolist():
        matrix, mine, width = (
            matrices[number],
            slice(first_id, first_id + id_count),
            matrices[number].shape[1],
        )
        out = outs[buffer][place : place + count * width].view(count, width)
        if not id_count:
            out.zero_()
            continue
        ids, lengths = bags.ids[mine] - origin, bags.lengths[first_bag : first_bag + count]
        if absent is not None and (draw := absent.draws[number]) is not None:
            first = hashing.first_values(absent.keys[mine], draw, width, matrix.dtype)
            matrix = matrix[ids.clamp(min=0)].where(ids[:, None] >= 0, first) if len(matrix) else first
        elif not matrix.is_contiguous():
            matrix = matrix[ids]
        if matrix is not matrices[number]:
            ids = torch.arange(id_count, device=ids.device)
        scales = None if bags.scales is None else bags.scales[mine]
        out.copy_(_sums(matrix, ids, lengths.cumsum(0) - lengths, scales))
        if divisors is not None:
            out /= divisors[first_bag : first_bag + count, None]


def flatten(terms: Sequence[Terms], width: int) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """Ids, sources, scales and vectors, where row `ids[i]` gets `scales[i] * vectors[sources[i]]`."""
    ids, lengths, scales, vectors = [], [], [], []
    is_scaled = any(each.bags.scales is not None for each in terms)
    for bags, flat, spans, _ in terms:
        for _, first_id, id_count, first_bag, count, _, place, _ in spans.tolist():
            ids.append(bags.ids[first_id : first_id + id_count])
            lengths.append(bags.lengths[first_bag : first_bag + count])
            vectors.append(flat[place : place + count * width])
            if bags.scales is not None:
                scales.append(bags.scales[first_id : first_id + id_count])
            elif is_scaled:
                scales.append(flat.new_ones(id_count))
    joined = torch.cat(ids)
    sources = bag_numbers(torch.cat(lengths), len(joined))
    return joined, sources, torch.cat(scales) if is_scaled else None, torch.cat(vectors).view(-1, width)


def _summed(terms: Sequence[Terms], width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """`sum_terms`, and the place of the last distinct id."""
    ids, sources, scales, vectors = flatten(terms, width)
    if not len(ids):
        return ids, vectors[:0].to(dtype), ids
    ids, order = ids.sort(stable=True)
    number = F.pad((ids[1:] != ids[:-1]).cumsum(0), (1, 0))
    starts = torch.searchsorted(number, torch.arange(len(ids), device=ids.device))
    sums = _sums(
        vectors.to(dtype), sources[order], starts, None if scales is None else scales[order].to(dtype)
    )
    return ids[starts.clamp(max=len(ids) - 1)], sums, number[-1:]


def sum_terms(terms: Sequence[Terms], width: int) -> tuple[Tensor, Tensor]:
    """The distinct ids, sorted, and the gradient of each. The last id may repeat, with gradients of 0."""
    return _summed(terms, width, terms[0].vectors.dtype)[:2]


def update(updates: Sequence[Update]) -> None:
    """Change the rows that have a gradient, and their state, and nothing else."""
    for rule, step, terms, weight, states, padding, uses, stamp in updates:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        rows, sums, last = _summed(terms, weight.shape[1], dtype)
        if not len(rows) or not len(weight):
            continue
        # Every write to one row must be the same. So the repeats copy the last, as do those to be left out.
        chosen = torch.arange(len(rows), device=rows.device).minimum(last).where(rows >= 0, last)
        rows, sums = rows[chosen], sums[chosen]
        is_used, rows = (rows >= 0) & (rows != padding), rows.clamp(min=0)
        held = [weight, *states]
        parts = [each[rows] for each in held]
        update_where(is_used, rule, step, sums, parts[0], parts[1:])
        for whole, part in zip(held, parts, strict=True):
            whole[rows] = part
        if uses is not None:
            counts, stamps = uses[rows].unbind(1)
            uses[rows] = torch.stack([counts + is_used, stamps.masked_fill(is_used, stamp)], 1)


def update_where(
    used: Tensor, rule: Rule, step: UpdateArgs, sums: Tensor, weight: Tensor, states: Sequence[Tensor]
) -> None:
    """The same from a dense gradient and a mask of rows, with no shape that depends on the ids."""
    dtype, new = torch.promote_types(weight.dtype, torch.float32), [state.clone() for state in states]
    values = _updated(rule, step, sums.to(dtype), weight.to(dtype), new).to(weight.dtype)
    for old, changed in zip([weight, *states], [values, *new], strict=True):
        old.copy_(torch.where(used if old.dim() == 1 else used[:, None], changed, old))


def _updated(rule: Rule, step: UpdateArgs, sums: Tensor, values: Tensor, new: list[Tensor]) -> Tensor:
    """The rows' new values. `new` holds their state, and is changed in place."""
    change = gradient = step.factor * sums + step.decay * values
    if rule in (Rule.MOMENTUM, Rule.NESTEROV):
        change = new[0].mul_(step.first).add_(gradient)
        change = gradient + step.first * change if rule == Rule.NESTEROV else change
    elif rule == Rule.ADAGRAD:
        change = gradient / (new[0].add_(gradient.square()).sqrt() + step.eps)
    elif rule == Rule.ROWWISE_ADAGRAD:
        change = gradient / (new[0].add_(gradient.square().mean(1)).sqrt() + step.eps)[:, None]
    elif rule == Rule.ADAM:
        change = new[0].lerp_(gradient, step.first) / (
            new[1].lerp_(gradient.square(), step.second).sqrt() + step.eps
        )
    return step.shrink * values - step.rate * change


def find(indexes: Sequence[Index], keys: Tensor, spans: Array, out: Tensor) -> None:
    """For the keys in the spans, write each one's place in its span's index, or -1."""
    for number, first, count in spans[:, [MATRIX, FIRST_ID, IDS]].tolist():
        slots, held = indexes[number]
        out[first : first + count] = -1
        pending = torch.arange(first, first + count, device=keys.device)
        slot = hashing.mix(keys[pending])
        while len(pending) and len(held):
            place = slots[slot & (len(slots) - 1)].long() - 1
            is_hit = (place >= 0) & (held[place] == keys[pending])
            out[pending[is_hit]] = place[is_hit]
            goes_on = (place >= 0) & ~is_hit
            pending, slot = pending[goes_on], slot[goes_on] + 1


def insert(indexes: Sequence[Index], firsts: Sequence[int]) -> None:
    """Give slots to each index's keys from that place on, which are distinct and have none yet."""
    for (slots, held), first in zip(indexes, firsts, strict=True):
        claims = torch.arange(first + 1, len(held) + 1, dtype=torch.int32, device=held.device)
        slot = hashing.mix(held[first:])
        while len(claims):
            slot &= len(slots) - 1
            is_free = slots[slot] == 0
            slots.scatter_reduce_(0, slot[is_free], claims[is_free], "amax")
            has_lost = slots[slot] != claims
            claims, slot = claims[has_lost], slot[has_lost] + 1
