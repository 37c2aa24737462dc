"""Finds a rank that is steadily slower than the others, from the totals that ride on the heartbeats."""

import statistics
from collections import deque
from collections.abc import Collection, Sequence

from torchdist import activity
from torchdist.status.protocol import PHASES

_WINDOWS = 3  # between heartbeats, in all of which it must have been slower
_LEAST_STEPS = 3  # in a window
_MARGIN = 0.25  # of a step's time
_OWN_PHASES = (activity.COMPUTING, activity.LOADING, activity.SAVING)


def _own_time(phases: Sequence[float]) -> float:
    return sum(phases[each] for each in _OWN_PHASES)


class Pace:
    """Each rank's seconds a step in each phase, in its latest windows."""

    def __init__(self) -> None:
        self._totals: dict[int, list[float]] = {}
        self._windows: dict[int, deque[list[float]]] = {}
        self.rows_a_second: dict[int, float] = {}

    def note(self, rank: int, totals: list[float]) -> None:
        before = self._totals.setdefault(rank, totals)
        steps, rows, *spent = (now - then for now, then in zip(totals, before, strict=True))
        if sum(spent) > 0 and (steps or rank in self.rows_a_second):  # so it falls while the rank is stuck
            self.rows_a_second[rank] = rows / sum(spent)
        if steps >= _LEAST_STEPS and sum(spent) > 0:
            self._totals[rank] = totals
            self._windows.setdefault(rank, deque(maxlen=_WINDOWS)).append([each / steps for each in spent])

    def forget(self, rank: int) -> None:
        self._windows.pop(rank, None)

    def straggler(
        self, windows: int = _WINDOWS, besides: Collection[int] = ()
    ) -> tuple[int, str, float, float] | None:
        """The rank, the phase in which it loses most, and its and the others' seconds a step in that."""
        ranks = {rank: list(each)[-windows:] for rank, each in self._windows.items() if len(each) >= windows}
        ranks = {rank: each for rank, each in ranks.items() if rank not in besides}
        if len(ranks) < 2:
            return None
        best = {rank: min(each, key=_own_time) for rank, each in ranks.items()}
        slowest = max(best, key=lambda rank: _own_time(best[rank]))
        others = [window for rank, each in ranks.items() if rank != slowest for window in each]
        usual, its = [statistics.median(column) for column in zip(*others, strict=True)], best[slowest]
        if _own_time(its) - _own_time(usual) < _MARGIN * sum(its):
            return None
        phase = max(_OWN_PHASES, key=lambda each: its[each] - usual[each])
        return slowest, PHASES[phase], its[phase], usual[phase]
