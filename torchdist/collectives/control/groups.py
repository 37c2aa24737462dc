"""The monitor's record of one group: who has claimed which rank, and what they wait for."""

import math
import secrets
from collections import Counter
from dataclasses import dataclass, field

from torchdist.collectives.control.families import Family
from torchdist.collectives.matching import Matcher
from torchdist.errors import CollectiveError, CollectiveMismatchError

_MOST_ALIKE = 8  # notes of giving up at one point that are passed on


@dataclass
class Process:
    """One process of the job, and where it runs."""

    rank: int
    host: str
    pid: int
    machine: str  # equal for processes that can share memory
    address: str  # where its peers reach it

    def describe(self, member_rank: int | None = None) -> str:
        if member_rank in (None, self.rank):
            return f"rank {self.rank} (host {self.host}, pid {self.pid})"
        return f"rank {member_rank} of the group (job rank {self.rank}, host {self.host}, pid {self.pid})"


@dataclass(eq=False)
class Registration:
    """One member's place in a group."""

    process: Process
    member: int  # the process's own number for it
    rank: int
    size: int
    transport: str
    where: str
    group: "GroupState"
    left: bool = False
    completed: int = 0  # calls, as of leaving

    def describe(self) -> str:
        return f"pid {self.process.pid} on {self.process.host} at {self.where}"


@dataclass(eq=False)
class GroupState:
    """One group in one generation: its members, and the calls that they wait in."""

    generation: int
    key: str
    size: int
    entries: dict[int, Registration] = field(default_factory=dict)
    family: Family | None = None
    formed: bool = False
    failure: CollectiveError | None = None
    reported: int = -1  # completed calls at the last stall report
    ends_after: float = math.inf  # calls: the fewest that any member completed before it was gone
    awaiting_turn: int = 0  # members
    name: str = field(default_factory=lambda: secrets.token_hex(8))

    def __post_init__(self) -> None:
        self.matcher = Matcher(self.size)
        self._gave_up = Counter[tuple[int | None, int]]()

    def is_news(self, step: int | None, completed: int) -> bool:
        """Counts a member that gave up there. When all do, telling each of each would take N² notes."""
        if len(self._gave_up) > self.size:
            self._gave_up.clear()
        self._gave_up[step, completed] += 1
        return self._gave_up[step, completed] <= _MOST_ALIKE

    def present(self) -> list[Registration]:
        return [entry for entry in self.entries.values() if not entry.left]

    def known_as(self, rank: int) -> int:
        """A strategy's ranks go by their numbers in the job, in whichever of its groups."""
        return self.entries[rank].process.rank if self.family and rank in self.entries else rank

    def is_over_for(self, rank: int) -> bool:
        """Whether a new claim on that rank starts the key afresh instead of joining this group."""
        if rank in self.entries:
            return self.entries[rank].left
        return self.formed and any(entry.left for entry in self.entries.values())

    def conflict(self, new: Registration) -> CollectiveMismatchError | None:
        old = self.entries.get(new.rank) or next(iter(self.entries.values()), None)
        if old is None:
            return None
        for setting, theirs, ours in (
            ("size", old.size, new.size),
            ("transport", old.transport, new.transport),
        ):
            if theirs != ours:
                return CollectiveMismatchError(
                    f"rank {new.rank} joined group {self.key} with {setting} {ours} ({new.describe()}) where "
                    f"rank {old.rank} gave {setting} {theirs} ({old.describe()}). "
                    f"Every member must give the same group {setting}.",
                    {old.rank, new.rank},
                )
        if old.rank == new.rank:
            return CollectiveMismatchError(
                f"Two members claim rank {new.rank} of group {self.key}: {old.describe()} and "
                f"{new.describe()}. Give each member its own rank, and each group its own key.",
                [new.rank],
            )
        return None
