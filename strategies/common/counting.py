"""Weights each cross entropy in a loss by its own count, where `backward` was given no `count=`.

The replicas exchange their counts before the backward pass. That call is saved where the counts have so far
been in proportion to the rows, as in plain classification. A replica whose count then differs weighs its loss
by that count all the same, says so in the call that ends the pass, and all rescale the summed gradients.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torchdist.collectives.matching import Payload
from torchdist.collectives.transfers import Transfers
from torchdist.data import Slice
from torchdist.memory import undo
from torchdist.strategies.common.clipping import multiply_gradients
from torchdist.strategies.common.gradients.sync import GradientSync
from torchdist.strategies.common.terms import Terms, plain_count, terms_of
from torchdist.strategies.common.weighting import Weight
from torchdist.strategies.setup import Setup

_ADVICE = (
    "so the gradient is not the global batch's. Pass the number of items in the mean, as in "
    "strategy.backward(loss, count=mask.sum()). For terms with different counts, call backward on each."
)
_UNSURE = (
    "The loss seems to be a mean over items whose number differs between the replicas, such as tokens. Its "
    "count is hidden by torch.compile or by the loop's own arithmetic, and it was weighted by rows, "
    f"{_ADVICE}"
)
_LATE = f"One backward pass was weighted by rows before its cross entropy's count was known, {_ADVICE}"


@dataclasses.dataclass
class _Known:
    """What earlier passes have shown. It decides which calls are made, so all ranks have the same."""

    passes: int = 0
    probes: int = 0  # passes that are still to exchange counts, whatever their loss
    always: bool = False
    per_row: float = 0.0  # the count for each row, once a cross entropy has been seen
    has_suspects: bool = False


class _Report(NamedTuple):
    """What a rank says of its loss. The lists have the values that are on the host."""

    share: float
    is_present: bool  # it has real rows, and a loss to learn from
    has_rest: bool
    counts: list[float]
    constants: list[float]
    suspects: list[float]
    on_gpu: list[int]  # how many more of those three there are


def _in_proportion(counts: Sequence[float], shares: list[float]) -> bool:
    pairs = [(count, share) for count, share in zip(counts, shares, strict=True) if share]
    return all(math.isclose(count / share, pairs[0][0] / pairs[0][1], rel_tol=1e-6) for count, share in pairs)


def _scale(factor: Weight, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return ((gradients[0] * factor).to(gradients[0].dtype), *gradients[1:])


def _without_nan(count: Tensor, gradients: tuple[Tensor, ...], _: object) -> tuple[Tensor, ...]:
    """Rows whose class weights are all 0 give 0 / 0."""
    return (gradients[0].masked_fill(count == 0, 0), *gradients[1:])


class CountFinder:
    """Finds one strategy's counts."""

    def __init__(self, setup: Setup, gradients: GradientSync, device: torch.device) -> None:
        self._setup, self._gradients, self._device, self._known = setup, gradients, device, _Known()
        self.hooks: list[RemovableHandle] = []  # on the graph, for the pass that is about to run
        self.factor: Weight = 1.0  # times its seed, the weight of the latest loss as a whole
        gradients.listeners.append(self._hear)

    def expect(self, losses: int) -> None:
        """A new model or optimizer may bring a new kind of loss."""
        self._known.probes += losses

    def keep_undo_point(self) -> None:
        undo.on_undo(functools.partial(setattr, self, "_known", dataclasses.replace(self._known)))

    def weigh(self, loss: Tensor, part: Slice | None, share: float, can_rescale: bool) -> float:
        """The weight to seed the pass with, given the slice's share of the rows."""
        known, size = self._known, self._setup.mesh.grad.size
        known.passes += 1
        rows = size if part is None else part.rows_among(size)
        is_due = known.has_suspects and known.passes & (known.passes - 1) == 0  # at powers of two
        exchanges = known.probes or known.always or is_due or (known.per_row and not can_rescale)
        if not exchanges and abs((plain_count(loss) or -1.0) - known.per_row * rows * share) < 1e-9:
            return share  # most steps of most loops
        terms = terms_of(loss, 0 if part is None else part.rows)
        if part is not None and part.has_dropped and (terms.has_rest or not terms.counts):
            self._warn(
                "collate_fn has left out rows of a slice, but the loss was weighted as if it had all, "
                f"{_ADVICE}"
            )
        if exchanges:
            known.probes = max(0, known.probes - 1)
            return self._exchange(terms, share, rows, loss)
        if not (terms.counts and share):
            return share
        counts = {float(count) for count in terms.counts if count.is_cpu}
        if known.per_row and not (terms.has_rest or terms.constants) and len(counts) == 1:
            weight = counts.pop() / (known.per_row * rows)
            if math.isclose(weight, share, rel_tol=1e-6):
                return share
            self._gradients.notes["shift"] = weight - share
            return weight
        self._gradients.notes["late"] = True
        if part is not None and any(
            not math.isclose(count, part.rows) for count in counts or [_targets(terms)]
        ):
            self._warn(_LATE)
        return share

    def _warn(self, message: str) -> None:
        self._setup.tracker.warn_once("count", message)

    def _hear(self, notes: list[dict[str, Any]], summed: Callable[[], list[Tensor]]) -> None:
        """At the end of a pass, with every rank's notes."""
        shifts, were_kept = (
            [each["shift"] for each in notes if "shift" in each],
            any("kept" in each for each in notes),
        )
        self._known.always |= bool(
            shifts or any("late" in each for each in notes) or (were_kept and self._known.per_row)
        )
        if shifts and were_kept:  # the sum also holds an earlier pass's gradients, which were right
            self._warn(_LATE)
        elif shifts and (total := 1 + sum(shifts)) > 1e-9:
            multiply_gradients(summed(), torch.tensor(1 / total, dtype=torch.float64, device="cpu"))
            self.factor = 1 / total

    def _exchange(self, terms: Terms, share: float, rows: int, loss: Tensor) -> float:
        groups = terms.counts, terms.constants * bool(terms.counts), terms.suspects
        counts, constants, suspects = ([float(each) for each in group if each.is_cpu] for group in groups)
        widths = [sum(not each.is_cpu for each in group) for group in groups]
        mine = _Report(
            share, bool(share and loss.requires_grad), terms.has_rest, counts, constants, suspects, widths
        )
        on_gpu = [each for group in groups for each in group if not each.is_cpu]

        def exchange(
            transfers: Transfers, differing: list[Payload] | None
        ) -> tuple[dict[int, _Report], Tensor | None]:
            reports = [_Report(*json.loads(each)) for each in differing or ()] or [mine] * transfers.size
            present = {rank: each for rank, each in enumerate(reports) if each.is_present}
            forms = {tuple(each.on_gpu) for each in present.values()}
            if len(forms) != 1 or not (width := sum(forms.pop())):
                return present, None
            table = torch.empty(transfers.size, width, dtype=torch.float64, device=self._device)
            if not mine.is_present:
                table[transfers.rank].zero_()
            else:
                table[transfers.rank].copy_(
                    on_gpu[0] if width == 1 else torch.stack([each.double() for each in on_gpu])
                )
            transfers.all_gather([table], [[width] * transfers.size])
            return present, table

        present, table = self._setup.mesh.grad.transfer(
            "backward's count", exchange, json.dumps(mine).encode()
        )
        factors = self._factors(present, table, rows) if present else []
        for node, count, factor in zip(terms.nodes, terms.counts, factors, strict=False):
            self.hooks.append(node.register_prehook(functools.partial(_scale, factor)))
            if getattr(node, "_saved_weight", True) is not None:
                self.hooks.append(node.register_hook(functools.partial(_without_nan, count)))
        self.factor = factors[0] if factors and not terms.has_rest else 1.0
        # A replica with no token may well return a constant.
        return share if loss.requires_grad or not self._known.per_row else 0.0

    def _factors(self, present: dict[int, _Report], table: Tensor | None, rows: int) -> list[Weight]:
        """What turns this rank's share of the rows into its share of each term's count."""
        known, rank, reports = self._known, self._setup.mesh.grad.rank, list(present.values())
        first, shares = reports[0], [each.share for each in reports]
        known.has_suspects |= any(each.suspects or each.on_gpu[2] for each in reports)
        if len(set(numbers := [len(each.counts) + each.on_gpu[0] for each in reports])) > 1:
            known.always = True
            if not _in_proportion(numbers, shares):  # else there is one for each row
                self._warn(
                    f"The replicas' losses have {numbers[:8]} cross entropy terms, which cannot be paired, "
                    f"{_ADVICE}"
                )
            return []
        self._judge([each.suspects for each in reports], shares)
        if table is not None and first.on_gpu[2]:
            suspects = table[:, -first.on_gpu[2] :]
            self._setup.soundness.check(
                suspects, lambda found: self._judge(found[list(present)].tolist(), shares), False
            )
        if not numbers[0]:
            return []
        by_term = list(zip(*(each.counts for each in reports), strict=False))
        is_plain = bool(by_term) and math.isclose(sum(shares), 1) and sum(by_term[0]) > 0
        is_plain &= all(column == by_term[0] and _in_proportion(column, shares) for column in by_term)
        known.per_row = sum(by_term[0]) / rows if is_plain else 1.0
        known.always |= not is_plain or any(each.has_rest or each.constants for each in reports)
        # Constants that differ between the ranks show that the loop has weighted its loss itself.
        if is_plain or rank not in present or any(each.constants != first.constants for each in reports):
            return []
        if table is None or not first.on_gpu[0]:
            return [
                own / (sum(column) * present[rank].share or 1)
                for own, column in zip(present[rank].counts, by_term, strict=False)
            ]
        counts, constants, _ = table.split(first.on_gpu, 1)
        ratios = (counts[rank] / (counts.sum(0) * present[rank].share)).nan_to_num(0.0)
        if first.on_gpu[1]:
            ratios = ratios.where(
                torch.stack([constants[each] == constants[rank] for each in present]).all(), 1.0
            )
        return list(ratios)

    def _judge(self, suspects: list[list[float]], shares: list[float]) -> None:
        """Warn of one that is whole on every rank, and neither the same nor in proportion to the rows."""
        for column in map(list, zip(*suspects, strict=False)):
            is_whole = all(value >= 0 and float(value).is_integer() for value in column)
            if is_whole and len(set(column)) > 1 and not _in_proportion(column, shares):
                self._warn(_UNSURE)


def _targets(terms: Terms) -> int:
    """How many items a term on a GPU may count, or -1 with class weights. It reads no value."""
    node = terms.nodes[0]
    return node._saved_target.numel() if getattr(node, "_saved_weight", True) is None else -1
