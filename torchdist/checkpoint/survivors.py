"""What each rank of a new group still holds, and from which step they can therefore go on."""

from collections import defaultdict
from typing import Any, NamedTuple

from torchdist.checkpoint import shards


class Report(NamedTuple):
    """One rank's."""

    whole: tuple[int, bool] | None  # as `Keeper.whole` gives it
    shards: Any  # those that it holds
    steps: int
    is_member: bool  # and not a joiner
    has_trained: bool
    has_returned: bool  # from the function
    is_unsaved: bool  # it has a state from which no checkpoint leads on
    objection: str | None  # to going on


class Choice(NamedTuple):
    """The step to go on from, a rank that has it, and the ranks that lack it."""

    steps: int
    source: int
    needy: list[int]


def choose(reports: list[Report]) -> Choice | None:
    """The newest step of which they hold every shard, if there is any."""
    wholes, holdings = [each.whole for each in reports], defaultdict(list)
    for each in reports:
        if each.whole is not None:
            holdings[each.whole[0]].append(each.shards)
    complete = {steps for steps, each in holdings.items() if shards.cover_every_shard(each)}
    if (
        best := max((each for each in wholes if each is not None and each[0] in complete), default=None)
    ) is None:
        return None
    needy = [rank for rank, whole in enumerate(wholes) if whole is None or whole[0] != best[0]]
    return Choice(best[0], wholes.index(best), needy)
