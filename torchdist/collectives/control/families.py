"""Groups that one strategy uses together. They fail together, and a deadlock between them is named.

A group's own matcher cannot see that one rank waits in it while another waits in a second group. So a rank
that has waited a while says where it stands in each group, and the monitor looks for a cycle.
"""

import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchdist.errors import CollectiveError, CollectiveMismatchError, name_ranks

UNIT = "the unit "  # in the name of a call that gathers or reduces one

_ADVICE = "Every rank must make the same calls in the same order."
_UNITS_ADVICE = (
    "With sharded weights every rank must run the same units in the same order, in both passes. Put a branch "
    "inside one unit, by naming the module around it in prepare(shard_units=[...]); [] makes the whole model "
    "one. Run an evaluation or generate() on every rank. For a loss with nothing to learn from, use "
    "output.sum() * 0, and not a constant."
)


def out_of_step(doings: Mapping[int, str]) -> CollectiveMismatchError:
    """From what each rank is doing. The minority is at fault; in a tie, all are."""
    camps = defaultdict(list)
    for rank, doing in doings.items():
        camps[doing].append(rank)
    *others, (usual, most) = sorted(camps.items(), key=lambda camp: (len(camp[1]), camp[1]))
    is_tie = not others or len(others[-1][1]) == len(most)
    words = " and ".join(f"{name_ranks(ranks)} called {doing}" for doing, ranks in others[:8])
    advice = _UNITS_ADVICE if any(UNIT in doing for doing in camps) else _ADVICE
    return CollectiveMismatchError(
        f"{words} where {name_ranks(most)} called {usual}. {advice}",
        set(doings) - set(() if is_tie else most),
    )


class Wait(NamedTuple):
    """Where one rank stands. A call is known by its group and its number there."""

    places: dict[str, list[int]]  # by group: the calls that it has made, and the last that was checked
    group: str | None  # None if only its GPU waits
    number: int
    members: list[int] | None  # None for every rank
    doing: str
    expected: str | None  # what a rank that has skipped this call's check is doing


class Family:
    """The monitor's record of those groups, in one generation."""

    def __init__(self) -> None:
        self.failure: CollectiveError | None = None
        self.waited_in = weakref.WeakValueDictionary[int, Any]()  # each rank's registration at its last wait
        self._waits: dict[int, Wait] = {}

    def note(self, rank: int, wait: Wait) -> CollectiveError | None:
        """Old notes do no harm: no wait in a cycle can have ended, since each needs the next to end first."""
        self._waits[rank] = wait
        for other in self._waits:
            for checker, skipper in ((rank, other), (other, rank)):
                if expected := self._skipped(self._waits[checker], self._waits[skipper]):
                    return out_of_step({checker: self._waits[checker].doing, skipper: expected})
        cycle = self._cycle_through(rank)
        return out_of_step({each: self._waits[each].doing for each in cycle}) if cycle else None

    def _skipped(self, checker: Wait, other: Wait) -> str | None:
        made, checked = other.places.get(checker.group or "", (0, 0))
        is_checked = checker.group is not None and checker.places[checker.group][1] == checker.number
        return checker.expected if is_checked and checked < checker.number <= made else None

    def _awaited(self, wait: Wait) -> list[int]:
        if wait.group is None:
            return []
        known = self._waits.keys() if wait.members is None else self._waits.keys() & wait.members
        return [rank for rank in known if self._waits[rank].places.get(wait.group, (0,))[0] < wait.number]

    def _cycle_through(self, start: int) -> list[int]:
        paths, seen = [[start]], {start}
        for path in paths:
            for rank in self._awaited(self._waits[path[-1]]):
                if rank == start:
                    return path
                if rank not in seen:
                    seen.add(rank)
                    paths.append([*path, rank])
        return []
