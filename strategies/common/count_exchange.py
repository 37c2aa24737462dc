"""The call before a backward pass in which the replicas exchange their losses' counts, and pair them up."""

import functools
import json
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from torchdist.collectives.communicator import Communicator
from torchdist.collectives.matching import Payload
from torchdist.collectives.transfers import Transfers
from torchdist.strategies.common.terms import BATCH, EITHER, ROW, Terms


class Report(NamedTuple):
    """What a rank says of its loss. None stands for a value that is on a GPU."""

    share: float
    is_present: bool  # it has real rows, and a loss to learn from
    is_mixed: bool  # its loss is more than a plain sum of cross entropies over the slice
    spans: str  # this and the next three have an item for each term
    counts: list[float | None]
    scales: list[float]
    constants: list[int]  # how many there are on the GPU
    suspects: list[float | None]

    def kept(self, spans: str) -> list[int]:
        return [index for index, span in enumerate(self.spans) if span in spans]


class Agreed(NamedTuple):
    """What all ranks make of the reports."""

    present: dict[int, Report]
    spans: str  # those of the terms that are paired up. Empty if none can be
    is_ambiguous: bool
    has_like_suspects: bool
    tables: list[Tensor]  # every rank's counts, constants and suspects that are on GPUs


def _on_host(values: Iterable[Tensor]) -> list[float | None]:
    return [float(each) if each.is_cpu else None for each in values]


def report_of(terms: Terms, share: float, loss: Tensor) -> Report:
    counted = terms.counted
    return Report(
        share,
        bool(share and loss.requires_grad and (counted or terms.has_rest or loss.grad_fn is None)),
        terms.has_rest or any(each.path.is_scaled or each.span != BATCH for each in counted),
        "".join(each.span for each in counted),
        _on_host(each.total for each in counted),
        [each.path.scale for each in counted],
        [len(each.path.constants) for each in counted],
        _on_host(terms.suspects),
    )


def _read_spans(reports: list[Report], known_spans: frozenset[str]) -> tuple[str, bool]:
    """The spans of the terms that are over whole slices, and whether that is only one of two readings."""
    fitting = [
        spans for spans in (BATCH + EITHER, BATCH) if len({len(each.kept(spans)) for each in reports}) == 1
    ]
    seen = known_spans.union(*(each.spans for each in reports))
    if len(fitting) < 2 or not any(EITHER in each.spans for each in reports):
        return fitting[0] if fitting else "", False
    if (ROW in seen) == (BATCH in seen):
        return BATCH + EITHER, True
    return BATCH if ROW in seen else BATCH + EITHER, False


def _agree(
    terms: Terms,
    mine: Report,
    known_spans: frozenset[str],
    device: torch.device,
    transfers: Transfers,
    differing: list[Payload] | None,
) -> Agreed:
    reports = [Report(*json.loads(each)) for each in differing or ()] or [mine] * transfers.size
    present = {rank: each for rank, each in enumerate(reports) if each.is_present}
    spans, is_ambiguous = _read_spans(list(present.values()), known_spans)
    has_like_suspects = len({tuple(x is None for x in each.suspects) for each in present.values()}) == 1
    forms = {
        (
            sum(each.counts[index] is None for index in each.kept(spans)),
            sum(each.constants[index] for index in each.kept(spans)),
            each.suspects.count(None) * has_like_suspects,
        )
        for each in present.values()
    }
    if len({form[1] for form in forms}) > 1:  # as when only some ranks scale their loss
        forms = {(counts, 0, suspects) for counts, _, suspects in forms}
    if len(forms) != 1 or not (width := sum(form := forms.pop())):
        return Agreed(present, spans, is_ambiguous, has_like_suspects, [])
    table = torch.empty(transfers.size, width, dtype=torch.float64, device=device)
    if mine.is_present:
        kept = [terms.counted[index] for index in mine.kept(spans)]
        groups = (
            [each.total for each in kept],
            [x for each in kept for x in each.path.constants],
            terms.suspects,
        )
        own = [x for group, size in zip(groups, form, strict=True) for x in group if size and not x.is_cpu]
        table[transfers.rank].copy_(own[0] if width == 1 else torch.stack([each.double() for each in own]))
    else:
        table[transfers.rank].zero_()
    transfers.all_gather([table], [[width] * transfers.size])
    return Agreed(present, spans, is_ambiguous, has_like_suspects, list(table.split(list(form), 1)))


def agree(
    comm: Communicator, terms: Terms, mine: Report, known_spans: frozenset[str], device: torch.device
) -> Agreed:
    """`known_spans` are those that earlier passes have left no doubt of."""
    work = functools.partial(_agree, terms, mine, known_spans, device)
    return comm.transfer("backward's count", work, json.dumps(mine).encode())
