"""Weights each cross entropy in a loss by its own count, where `backward` was given no `count=`.

The replicas exchange their counts before the backward pass. That call is saved where the counts have so far
been in proportion to the rows, as in plain classification. A replica whose count then differs weighs its loss
by that count all the same, says so in the call that ends the pass, and all rescale the summed gradients.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torchdist.data import Slice
from torchdist.memory import undo
from torchdist.memory.allocator import is_capturing
from torchdist.strategies.common.clipping import multiply_gradients
from torchdist.strategies.common.count_exchange import Agreed, agree, report_of
from torchdist.strategies.common.gradients.sync import GradientSync
from torchdist.strategies.common.terms import (
    BATCH,
    EITHER,
    ROW,
    Terms,
    is_summed_over_slice,
    plain_count,
    terms_of,
)
from torchdist.strategies.common.weighting import Weight
from torchdist.strategies.setup import Setup

_ADVICE = (
    "so the gradient is not the global batch's. Pass the number of items in the mean, as in "
    "strategy.backward(loss, count=mask.sum()). For terms with different counts, call backward on each."
)
_UNSURE = (
    "The loss seems to be a mean over items whose number differs between the replicas, such as tokens. Its "
    "count is hidden by torch.compile, by checkpointing or by the loop's own arithmetic, and it was weighted "
    "by rows, "
    f"{_ADVICE}"
)
_LATE = f"One backward pass was weighted by rows before its cross entropy's count was known, {_ADVICE}"
_UNPAIRED = (
    f"The replicas' losses have unlike numbers of cross entropy terms, which cannot be paired, {_ADVICE}"
)
_SUMMED = (
    "The loss seems to be a sum over the slice's rows, but backward took it for a mean, so the gradient is "
    "smaller than one process's by about the number of replicas. Pass strategy.backward(loss, "
    "reduction='sum'). If it is a mean, or the same on every replica, say so with count=loader.local_rows."
)
_AMBIGUOUS = (
    "The loss averages as many cross entropies as the slice has rows, and their counts differ between the "
    "replicas. It was weighted by rows. If there is one for each row, that is right: say so with "
    "strategy.backward(loss, count=loader.local_rows). If each is over all the rows, call backward on each."
)


@dataclasses.dataclass
class _Known:
    """What earlier passes have shown. It decides which calls are made, so all ranks have the same."""

    passes: int = 0
    probes: int = 0  # passes that are still to exchange counts, whatever their loss
    always: bool = False
    per_row: float = 0.0  # the count for each row, once a cross entropy has been seen
    has_suspects: bool = False
    spans: frozenset[str] = frozenset()  # of the terms so far, where that was certain


def _in_proportion(counts: Sequence[float], shares: list[float]) -> bool:
    pairs = [(count, share) for count, share in zip(counts, shares, strict=True) if share]
    return all(math.isclose(count / share, pairs[0][0] / pairs[0][1], rel_tol=1e-6) for count, share in pairs)


def _are_alike(values: Sequence[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=1e-6) for value in values)


def _columns(rows: Iterable[Iterable[float | None]]) -> list[tuple[float, ...]]:
    return list(zip(*([value for value in row if value is not None] for row in rows), strict=False))


def _scale(factor: Weight, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return ((gradients[0] * factor).to(gradients[0].dtype), *gradients[1:])


def _without_nan(count: Tensor, gradients: tuple[Tensor, ...], _: object) -> tuple[Tensor, ...]:
    """Rows whose class weights are all 0 give 0 / 0."""
    return (gradients[0].masked_fill(count == 0, 0), *gradients[1:])


def _note_count(
    means: list[tuple[float, float]], scale: float, gradients: tuple[Tensor, ...], _: object
) -> None:
    """Of a checkpointed cross entropy, whose gradient has one entry for each counted target."""
    entries = gradients[0].detach().amin(1 if gradients[0].dim() > 1 else 0).double()
    means.append((round(float((entries.sum() / entries.amin()).nan_to_num()), 2), scale))


class CountFinder:
    """Finds one strategy's counts."""

    def __init__(self, setup: Setup, gradients: GradientSync, device: torch.device) -> None:
        self._setup, self._gradients, self._device, self._known = setup, gradients, device, _Known()
        self._losses = 0
        self.hooks: list[RemovableHandle] = []  # on the graph, for the pass that is about to run
        self.factor: Weight = 1.0  # times its seed, the weight of the latest loss as a whole
        gradients.listeners += [self._hear_counts, self._hear_means]

    def expect(self, losses: int) -> None:
        """A new model or optimizer may bring a new kind of loss."""
        self._known.probes += losses
        self._losses += losses

    def regroup(self) -> None:
        """A joiner knows nothing of the earlier passes."""
        self._known = _Known(probes=max(self._setup.mesh.grad.gather_values(self._losses, "re-forming")))

    def keep_undo_point(self) -> None:
        undo.on_undo(functools.partial(setattr, self, "_known", dataclasses.replace(self._known)))

    def weigh(self, loss: Tensor, part: Slice | None, share: float, can_rescale: bool) -> float:
        """The weight to seed the pass with, given the slice's share of the rows."""
        known, size = self._known, self._setup.mesh.grad.size
        known.passes += 1
        rows = size if part is None else part.rows_among(size)
        is_due = known.passes & (known.passes - 1) == 0  # at powers of two
        if is_due and part is not None and is_summed_over_slice(loss, part.rows):
            self._setup.tracker.warn_once("sum", _SUMMED)
        exchanges = (
            known.probes
            or known.always
            or (is_due and known.has_suspects)
            or (known.per_row and not can_rescale)
        )
        if not exchanges and abs((plain_count(loss) or -1.0) - known.per_row * rows * share) < 1e-9:
            return share  # most steps of most loops
        terms = terms_of(loss, 0 if part is None else part.rows)
        if part is not None and part.has_dropped and (terms.has_rest or not terms.counted):
            self._warn(
                "collate_fn has left out rows of a slice, but the loss was weighted as if it had all, "
                f"{_ADVICE}"
            )
        if is_due and part is not None and (terms.means or terms.hidden) and not is_capturing():
            self._gradients.notes["means"] = known.passes, share, terms.means
            for node, scale in terms.hidden:
                self.hooks.append(node.register_hook(functools.partial(_note_count, terms.means, scale)))
        if exchanges:
            known.probes = max(0, known.probes - 1)
            return self._exchange(terms, share, rows, loss)
        return share and self._weigh_alone(terms, part, share, rows, loss)

    def _warn(self, message: str) -> None:
        self._setup.tracker.warn_once("count", message)

    # With no call of its own

    def _weigh_alone(self, terms: Terms, part: Slice | None, share: float, rows: int, loss: Tensor) -> float:
        known, notes = self._known, self._gradients.notes
        spans = BATCH if ROW in known.spans else BATCH + EITHER
        if not (counted := [each for each in terms.counted if each.span in spans]):
            if known.per_row:
                notes["uncounted"] = share
                if loss.grad_fn is not None and not (terms.has_rest or terms.counted):  # as logits.sum() * 0
                    notes["shift"] = -share
            return share
        counts = {float(each.total) for each in counted if each.total.is_cpu}
        is_whole_loss = not terms.has_rest and len(counted) == len(terms.counted)
        is_unscaled = not any(each.path.is_scaled for each in counted)
        if known.per_row and is_whole_loss and is_unscaled and len(counts) == 1:
            weight = counts.pop() / (known.per_row * rows)
            if math.isclose(weight, share, rel_tol=1e-6):
                return share
            notes["shift"] = weight - share
            return weight
        notes["late"] = True
        # On a GPU no value is read: without class weights, a term counts at most its targets.
        targets = counted[0].targets if getattr(counted[0].node, "_saved_weight", True) is None else -1
        if part is not None and any(not math.isclose(count, part.rows) for count in counts or [targets]):
            self._warn(_LATE)
        return share

    def _hear_counts(self, notes: list[dict[str, Any]], summed: Callable[[], list[Tensor]]) -> None:
        """At the end of a pass, with every rank's notes."""
        if math.isclose(sum(each.get("uncounted", 0) for each in notes), 1):
            return  # a loss of another kind
        shifts, were_kept = (
            [each["shift"] for each in notes if "shift" in each],
            any("kept" in each for each in notes),
        )
        self._known.always |= bool(
            shifts or any("late" in each for each in notes) or (were_kept and self._known.per_row)
        )
        if any("uncounted" in each and "shift" not in each for each in notes) and not were_kept:
            self._warn(_UNPAIRED)
        if shifts and were_kept:  # the sum also holds an earlier pass's gradients, which were right
            self._warn(_LATE)
        elif shifts and (total := 1 + sum(shifts)) > 1e-9:
            multiply_gradients(summed(), torch.tensor(1 / total, dtype=torch.float64, device="cpu"))
            self.factor = 1 / total

    def _hear_means(self, notes: list[dict[str, Any]], _: object) -> None:
        found = [each["means"] for each in notes if "means" in each and each["means"][1]]
        if len({(number, len(means)) for number, _, means in found}) != 1:
            return
        for column in zip(*(means for _, _, means in found), strict=True):
            items, scales = zip(*column, strict=True)
            # Scales that differ show that the loop has weighted its loss itself.
            if _are_alike(scales) and not (
                _are_alike(items) or _in_proportion(items, [each[1] for each in found])
            ):
                self._warn(_UNSURE)

    # With a call before the pass

    def _exchange(self, terms: Terms, share: float, rows: int, loss: Tensor) -> float:
        counted = terms.counted
        mine = report_of(terms, share, loss)
        agreed = agree(self._setup.mesh.grad, terms, mine, self._known.spans, self._device)
        if not agreed.present:
            return share
        self._judge_suspects(agreed)
        factors = self._factors(agreed, rows)
        for index, factor in zip(mine.kept(agreed.spans), factors, strict=False):
            node = counted[index].node
            self.hooks.append(node.register_prehook(functools.partial(_scale, factor)))
            if getattr(node, "_saved_weight", True) is not None:
                self.hooks.append(node.register_hook(functools.partial(_without_nan, counted[index].total)))
        self.factor = factors[0] if factors and len(factors) == len(counted) and not terms.has_rest else 1.0
        # A replica with no token may well return a constant.
        return share if loss.requires_grad or not self._known.per_row else 0.0

    def _factors(self, agreed: Agreed, rows: int) -> list[Weight]:
        """What turns this rank's share of the rows into its share of each paired term's count."""
        known, rank, present, spans = self._known, self._setup.mesh.grad.rank, agreed.present, agreed.spans
        reports = list(present.values())
        shares = [each.share for each in reports]
        if not spans:
            known.always = True
            if not _in_proportion([len(each.spans) for each in reports], shares):  # else one for each row
                self._warn(_UNPAIRED)
            return []
        if not agreed.is_ambiguous:
            known.spans = known.spans.union(
                BATCH if span in spans else ROW for each in reports for span in each.spans
            )
        if not reports[0].kept(spans):
            return []
        by_term = _columns([each.counts[index] for index in each.kept(spans)] for each in reports)
        scales = _columns([each.scales[index] for index in each.kept(spans)] for each in reports)
        is_plain = bool(by_term) and math.isclose(sum(shares), 1) and sum(by_term[0]) > 0
        is_plain &= all(column == by_term[0] and _in_proportion(column, shares) for column in by_term)
        known.per_row = sum(by_term[0]) / rows if is_plain else 1.0
        known.always |= not is_plain or any(each.is_mixed for each in reports)
        if agreed.is_ambiguous:
            self._judge_everywhere(by_term, agreed, 0, _AMBIGUOUS)
        # Scales that differ show that the loop has weighted its loss itself.
        if is_plain or agreed.is_ambiguous or rank not in present or not all(map(_are_alike, scales)):
            return []
        share = present[rank].share
        if by_term or not agreed.tables:
            return [column[list(present).index(rank)] / (sum(column) * share or 1) for column in by_term]
        counts, constants, _ = agreed.tables
        ratios = (counts[rank] / (counts.sum(0) * share)).nan_to_num(0.0)
        if constants.numel():
            ratios = ratios.where(
                torch.stack([constants[each] == constants[rank] for each in present]).all(), 1.0
            )
        return list(ratios)

    def _judge_suspects(self, agreed: Agreed) -> None:
        suspects = [each.suspects for each in agreed.present.values()]
        self._known.has_suspects |= any(suspects)
        if agreed.has_like_suspects:
            self._judge_everywhere(_columns(suspects), agreed, 2, _UNSURE)

    def _judge_everywhere(
        self, on_host: list[tuple[float, ...]], agreed: Agreed, table: int, message: str
    ) -> None:
        """Warn of a value that is whole on every rank, and neither the same nor in proportion to the rows."""
        shares = [each.share for each in agreed.present.values()]

        def judge(columns: Iterable[Sequence[float]]) -> None:
            for column in columns:
                is_whole = all(value >= 0 and float(value).is_integer() for value in column)
                if is_whole and len(set(column)) > 1 and not _in_proportion(column, shares):
                    self._warn(message)

        judge(on_host)
        if agreed.tables and agreed.tables[table].numel():
            self._setup.soundness.check(
                agreed.tables[table], lambda found: judge(found[list(agreed.present)].T.tolist()), False
            )
