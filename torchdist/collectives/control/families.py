"""Groups that one strategy uses together. They fail together, and a deadlock between them is named.

A group's own matcher cannot see that one rank waits in it while another waits in a second group. So a rank
that has waited a while says where it stands in each group, and the monitor looks for a cycle.
"""

import graphlib
import weakref
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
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

    @property
    def is_checked(self) -> bool:
        return self.group is not None and self.places[self.group][1] == self.number


_CallName = tuple[str, int]  # its group, and its number there


class Family:
    """The monitor's record of those groups, in one generation."""

    def __init__(self) -> None:
        self.failure: CollectiveError | None = None
        self.waited_in = weakref.WeakValueDictionary[int, Any]()  # each rank's registration at its last wait
        self.waits: dict[int, Wait] = {}  # each rank's latest

    def deadlock(self) -> CollectiveError | None:
        """Old notes cannot mislead: no wait in a cycle can have ended, since each needs the next to end.

        It searches the calls, not the ranks, so its cost is linear in the ranks.
        """
        # For each call, a rank that waits in it: one that has asked for its check, if there is any.
        by_check = sorted(self.waits.items(), key=lambda pair: pair[1].is_checked)
        calls = {(wait.group, wait.number): rank for rank, wait in by_check if wait.group}
        # For each call, those that hold it up, and a rank in each.
        blockers: dict[_CallName, dict[_CallName, int]] = {}
        for (group, number), waiter in calls.items():
            wait, blockers[group, number] = self.waits[waiter], {}
            for rank in self.waits.keys() & (wait.members or self.waits.keys()):
                other = self.waits[rank]
                made, checked = other.places.get(group, (0, 0))
                if wait.expected and wait.is_checked and checked < number <= made:
                    return out_of_step({waiter: wait.doing, rank: wait.expected})
                if made < number and other.group:
                    blockers[group, number].setdefault((other.group, other.number), rank)
        try:
            graphlib.TopologicalSorter(blockers).prepare()
        except graphlib.CycleError as cycle:
            ranks = [blockers[held_up][blocker] for blocker, held_up in pairwise(cycle.args[1])]
            return out_of_step({rank: self.waits[rank].doing for rank in ranks})
        return None
