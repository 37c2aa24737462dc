"""The first part of an update: keys that are due get rows, and the gradients' keys become row numbers."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdist import gpu
from torchdist.embedding import kernels
from torchdist.embedding.allocation import resized
from torchdist.embedding.growing.keys import give_slots
from torchdist.embedding.growing.probing import Probe
from torchdist.embedding.growing.rows import KeyedRows
from torchdist.embedding.kernels import forms
from torchdist.embedding.kernels.forms import FIRST_ID, IDS, MATRIX, OUT, PLACE, Absent, Array, Bags, Terms


class Learner(NamedTuple):
    """A growing table that has a gradient."""

    weight: Tensor
    keyed: KeyedRows
    terms: list[Terms]


@contextlib.contextmanager
def naming_if_full(keyed: KeyedRows) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        advice = "Cap it with max_rows=" if keyed.max_rows is None else "Lower its max_rows"
        raise torch.OutOfMemoryError(
            f"{keyed.name} has outgrown memory, with {len(keyed.admitted):,} rows here: {error}. {advice}, "
            "which evicts the least recently updated keys, raise its min_count, or use more ranks."
        ) from None


class _Probed(NamedTuple):
    """Terms, and a probe that is up to date."""

    terms: Terms
    probe: Probe
    offset: int  # of the terms' ids among the probe's


def _probed(learners: Sequence[Learner]) -> list[list[_Probed]]:
    """Terms that have no probe, as after clipping, or whose rows have since moved, are probed together."""

    def is_stale(terms: Terms, keyed: KeyedRows) -> bool:
        return terms.probe is None or not terms.probe.is_good_for(keyed)

    ids, offsets, all_spans = list[Tensor](), dict[int, int](), []
    for number, (_, keyed, parts) in enumerate(learners):
        for terms in (each for each in parts if is_stale(each, keyed)):
            if id(terms.bags.ids) not in offsets:
                offsets[id(terms.bags.ids)] = sum(map(len, ids))
                ids.append(terms.bags.ids)
            spans = terms.spans.copy()
            spans[:, MATRIX], spans[:, FIRST_ID] = number, spans[:, FIRST_ID] + offsets[id(terms.bags.ids)]
            all_spans.append(spans)
    if ids:  # a span comes twice after backward(retain_graph=True)
        spans = np.unique(np.concatenate(all_spans)[:, : IDS + 1], axis=0)
        fresh = Probe([each[:2] for each in learners], torch.cat(ids), spans, True)
    return [
        [
            _Probed(each, fresh, offsets[id(each.bags.ids)])
            if is_stale(each, keyed)
            else _Probed(each, each.probe, 0)
            for each in parts
        ]
        for _, keyed, parts in learners
    ]


def _add_rows(learners: Sequence[Learner], new_keys: Sequence[Tensor]) -> None:
    """All memory is found before anything changes. The launches do not grow with the tables."""
    rooms = []
    for (weight, keyed, _), keys in zip(learners, new_keys, strict=True):
        count = len(weight) + len(keys)
        with naming_if_full(keyed):
            states = [(*each, resized(each[0][each[1]], count)) for each in keyed.states(weight)]
            rooms.append((keyed.admitted.with_room(len(keys)), resized(weight, count), states))
    sets, firsts, key_ends, uses, counts = [each.keyed.admitted for each in learners], [], [], [], []
    state_ends, first_values = [], []
    sizes, olds = (
        np.array([len(keys) for keys in new_keys]),
        np.array([len(each.weight) for each in learners]),
    )
    for (weight, keyed, _), old, (index, rows, states) in zip(learners, olds.tolist(), rooms, strict=True):
        firsts.append(keyed.admitted.take(*index))
        weight.data = rows
        keyed.generation += 1
        key_ends.append(index[0][old:])
        uses.append(index[1][old:])
        counts.append(keyed.min_count - 1)  # the update adds one
        for state, name, first_value, tensor in states:
            state[name] = tensor
            state_ends.append(tensor[old:])
            first_values.append(first_value)
    weights, on_host = [each.weight.detach() for each in learners], torch.cat(list(new_keys))
    keys = gpu.to_device(on_host, weights[0].device)
    torch._foreach_copy_(key_ends, (on_host if key_ends[0].is_cpu else keys).split(sizes.tolist()))
    give_slots(sets, firsts)
    for tensors, values in ((uses, counts), (state_ends, first_values)):
        if tensors:
            torch._foreach_zero_(tensors)
            torch._foreach_add_(tensors, values)
    spans = forms.spans_of(sizes, sizes)
    spans[:, OUT], spans[:, PLACE] = spans[:, MATRIX], olds * [each.shape[1] for each in weights]
    ones, absent = torch.ones_like(keys), Absent(keys, [each.keyed.draw for each in learners])
    outs = [each.view(-1) for each in weights]
    kernels.for_tensor(weights[0]).pool(weights, Bags(-ones, ones), spans, outs, None, absent)


def admit(learners: Sequence[Learner]) -> list[list[Terms]]:
    """For tables of one dtype and device, whose clocks have ticked. Returns their terms, by row."""
    probed, growing, new_keys, patches = _probed(learners), [], [], list[tuple[_Probed, Array, Array]]()
    for learner, parts in zip(learners, probed, strict=True):
        missing = [probe.missing(terms.spans, offset) for terms, probe, offset in parts]
        if not any(len(keys) for _, keys in missing):
            continue
        absent, numbers = np.unique(np.concatenate([keys for _, keys in missing]), return_inverse=True)
        with naming_if_full(learner.keyed):
            is_due = learner.keyed.admit(torch.from_numpy(absent), learner.keyed.history.clock)
        if is_due.any():
            rows = np.where(is_due, len(learner.weight) - 1 + is_due.cumsum(), -1)[numbers]
            places = [each for each, _ in missing]
            patches += zip(
                parts,
                places,
                np.split(rows, np.cumsum([len(each) for each in places[:-1]], dtype=int)),
                strict=True,
            )
            growing.append(learner)
            new_keys.append(torch.from_numpy(absent[is_due]))
    if growing:
        _add_rows(growing, new_keys)
    for part, found_at, new_rows in patches:
        part.probe.patch(found_at, new_rows)
    return [
        [
            terms._replace(bags=terms.bags._replace(ids=probe.patched_rows()[offset:]))
            for terms, probe, offset in parts
        ]
        for parts in probed
    ]
