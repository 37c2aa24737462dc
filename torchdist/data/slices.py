"""Which slice a call refers to, and warnings for loops where that is probably not the one meant."""

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchdist import trees
from torchdist.callsite import warn

_IDLE_BATCHES = 25  # in a row, before a warning. A short trial with tiny batches is no mistake.


@dataclass(eq=False)
class Slice:
    """One replica's part of a global batch."""

    sizes: list[int]  # every replica's rows; 0 where one holds a stand-in
    rank: int
    name: str = ""  # the same on every rank, such as "batch 3 of loader 0"
    has_dropped: bool = False  # collate_fn has left out some of its rows
    padding: list[int] | None = None  # of a padded batch: its width, and whether any row starts with padding
    used: bool = False  # by backward, gather or reduce
    rows_seen: bool = False  # the loop has read `local_rows`, and so knows about stand-ins
    tensors: list["weakref.ref[Tensor]"] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return self.sizes[self.rank]

    @property
    def offset(self) -> int:
        return sum(self.sizes[: self.rank])

    def rows_among(self, replicas: int) -> int:
        """Of that many consecutive replicas, this one among them."""
        first = self.rank - self.rank % replicas
        return sum(self.sizes[first : first + replicas])

    def share_among(self, replicas: int) -> float:
        return self.rows and self.rows / self.rows_among(replicas)

    @property
    def is_even(self) -> bool:
        return min(self.sizes) == max(self.sizes)

    def is_held(self) -> bool:
        return any(reference() is not None for reference in self.tensors)

    def weighs_like(self, other: "Slice") -> bool:
        mine, theirs = sum(self.sizes), sum(other.sizes)
        return all(a * theirs == b * mine for a, b in zip(self.sizes, other.sizes, strict=True))


@dataclass(eq=False)
class Pass:
    """One `iter()` of a distributed loader."""

    loader: int
    where: str
    latest: Slice | None = None
    previous: Slice | None = None
    lagged: bool = False  # a slice went by unused: the loop skipped it, or looks ahead
    looks_ahead: bool = False  # and the loop still held it
    uneven: bool = False
    idle: int = 0  # batches in a row in which some replica had no rows
    combined: bool = False
    stand_in: Slice | None = None  # the last slice in which some replica held one


class SliceTracker:
    """Follows the passes over one strategy's loaders, to tell which slice a call refers to."""

    def __init__(self) -> None:
        self._under_way: list[Pass] = []  # the one advanced last is last
        self._fresh: list[Pass] = []  # advanced since the last call that used a slice
        self._last: Pass | None = None
        self._unjudged: Pass | None = None  # an evaluation that ended with something left to check
        self._slices: dict[int, Slice] = {}  # by the id of each live tensor
        self._warned: set[str] = set()
        self.is_quiet = False  # where the loop sees whole batches, and so has nothing to get wrong
        self.known: Slice | None = None  # the slice that is being computed on, where that is certain
        self.named: weakref.ref[Tensor] | None = None  # from the latest backward's `batch=`

    def abandon(self) -> None:
        """Forget the passes of a loop that was interrupted."""
        self._under_way, self._fresh = [], []
        self._last = self._unjudged = self.known = self.named = None

    def note_trained_on(self, batch: Any) -> None:
        self.named = None if batch is None else next(map(weakref.ref, trees.tensors(batch)), None)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned and not self.is_quiet:
            self._warned.add(topic)
            warn(message)

    def begin(self, loader: object, where: str) -> Pass:
        if self._unjudged is not None and self._unjudged.loader == id(loader):
            self.judge_evaluation(combining=False)
        return Pass(id(loader), where)

    def advance(self, current: Pass, part: Slice, batch: Any) -> None:
        slices = self._slices
        for tensor in trees.tensors(batch):
            slices[id(tensor)] = part
            part.tensors.append(weakref.ref(tensor))
            weakref.finalize(tensor, slices.pop, id(tensor), None).atexit = False
        current.previous, current.latest = current.latest, part
        current.uneven |= not part.is_even
        current.idle = current.idle + 1 if 0 in part.sizes and sum(part.sizes) < len(part.sizes) else 0
        if current.idle == _IDLE_BATCHES:
            self.warn_once(
                "idle",
                f"The batches of the pass at {current.where} have fewer rows than there are replicas "
                f"({sum(part.sizes)} for {len(part.sizes)}), so some are always idle. batch_size is that of "
                "the global batch: if it comes from a DDP script, multiply it by strategy.num_replicas.",
            )
        current.stand_in = part if 0 in part.sizes else current.stand_in
        self._under_way = [*(other for other in self._under_way if other is not current), current]
        self._fresh = [
            *(other for other in self._fresh if other is not current and other in self._under_way),
            current,
        ]
        self._last = current

    def end(self, current: Pass, exhausted: bool) -> None:
        self._under_way = [other for other in self._under_way if other is not current]
        if exhausted and current.latest is not None and len(current.latest.sizes) > 1:
            doubtful = not current.combined or (current.stand_in is not None and not current.stand_in.used)
            if doubtful and (self._unjudged is None or current.stand_in is not None):
                self._unjudged = current

    @property
    def latest(self) -> Slice | None:
        """The latest slice of the innermost pass under way."""
        return self._under_way[-1].latest if self._under_way else None

    def find(self, value: Any) -> Slice | None:
        """The slice that a tensor, or a view of one, came in."""
        for tensor in trees.tensors(value):
            if part := self._slices.get(id(tensor)) or self._slices.get(id(tensor._base)):
                return part
        return None

    def use(self, call: str, batch: Any, weighs: bool, trains: bool = False) -> Slice | None:
        """The slice that this call refers to. `weighs` is whether its size matters, or only a stand-in."""
        if batch is None:
            part = self.latest
            if part is None or len(part.sizes) > 1:
                self._doubt(call, part, weighs, trains)
        elif (part := self.find(batch)) is None:
            raise ValueError(
                f"{call}(batch=...) takes a tensor just as the distributed loader yielded it, but this one "
                "is not from any slice. Pass the original, not a copy or a result computed from it."
            )
        if part is not None:
            part.used = True
        for current in self._under_way:
            current.combined |= part in (current.latest, current.previous) or (
                trains and current in self._fresh
            )
        self._fresh = []
        if batch is not None:
            self._unjudged = None  # a loop that names its slices may well use them after their pass
        self.judge_evaluation(combining=not trains)
        return part

    def note_combining(self) -> None:
        """The loop is combining results in some way of its own."""
        for current in self._under_way[-1:]:
            current.combined = True
        self.judge_evaluation(combining=True)

    def _doubt(self, call: str, part: Slice | None, weighs: bool, trains: bool) -> None:
        if part is None:
            if (
                trains
                and "batch" not in self._warned
                and self._last is not None
                and self._trains_after_its_pass(self._last)
            ):
                self._unjudged = None
                self._ask_for_batch(call, "no slice")
            self._last = None if trains else self._last  # judged once, since it may hold a whole dataset
            return
        current = self._under_way[-1]
        previous = current.previous
        if previous is not None and not previous.used and not part.used:
            current.lagged = True
            current.looks_ahead |= previous.is_held()
        suspects = [previous] if current.looks_ahead and previous is not None else []
        if trains or (previous is not None and previous.used):
            zipped = [other for other in self._fresh if other is not current and other in self._under_way]
            suspects += [other.latest for other in zipped if other.latest is not None]
        matters = weighs or 0 in part.sizes
        if any(
            other.is_held() and not other.weighs_like(part) and (matters or 0 in other.sizes)
            for other in suspects
        ):
            self._ask_for_batch(call, "the latest slice")
        ended = self._unjudged
        if (
            ended is not None
            and ended in self._fresh
            and not ended.combined
            and not trains
            and matters
            and not part.is_even
        ):
            self.warn_once(
                "nested",
                f"{call}() seems to combine the totals of the pass at {ended.where}, but that has ended, so "
                "it is weighted by the outer pass's slice. Combine each batch inside the inner pass.",
            )

    def _trains_after_its_pass(self, ended: Pass) -> bool:
        """Whether the loop seems to use batches that it kept, and whose sizes matter."""
        kept = set(self._slices.copy().values())
        cached = len(kept) > 1 and any(not part.is_even for part in kept)
        peeked = (
            ended.latest in kept
            and ended.latest is not None
            and not ended.latest.used
            and not ended.latest.is_even
        )
        return cached or peeked or (ended.lagged and ended.uneven)

    def _ask_for_batch(self, call: str, meant: str) -> None:
        self.warn_once(
            "batch",
            f"{call}() refers to {meant}, but this loop seems to use an earlier one that is split "
            "differently among the replicas: it looks ahead, keeps batches or zips loaders. Say which is "
            f"meant with {call}(..., batch=x), where x is any tensor of that slice as the loader yielded it.",
        )

    def judge_evaluation(self, combining: bool) -> None:
        """Judge the evaluation that ended last, now that it is known whether its results are combined."""
        ended, self._unjudged = self._unjudged, None
        if ended is None:
            return
        stand_in = ended.stand_in
        was_counted = stand_in is not None and not stand_in.used and not stand_in.rows_seen
        # The manual's recipe for torchmetrics, which combines results where we cannot see it.
        has_metrics = ended.latest is not None and ended.latest.rows_seen and "torchmetrics" in sys.modules
        is_uncombined = not (combining or ended.combined or has_metrics)
        uncombined = (
            f"The pass at {ended.where} gave each replica a slice of every batch, and its results were "
            "never combined, so they cover only part of the data. Use strategy.gather or strategy.reduce, "
            "or run it on one rank inside strategy.local(). "
        )
        counted = (
            f"The pass at {ended.where} had a batch with fewer rows than replicas, so some replicas held a "
            "stand-in row, which the loop seems to have counted. Call strategy.gather or strategy.reduce "
            "on each batch. If a library such as torchmetrics combines the results, update it only `if "
            "loader.local_rows:`."
        )
        if is_uncombined or was_counted:
            self.warn_once(
                "stand-in" if was_counted else "evaluation",
                (uncombined * is_uncombined + counted * was_counted).strip(),
            )
