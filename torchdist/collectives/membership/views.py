"""The groups that a job has been, and which survivors may form the next."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple


class Member(NamedTuple):
    """One process. Members sort by seniority, and take their ranks in that order."""

    born: float  # a founder's first rank, or the time at which a joiner came
    name: str  # never used again
    host: str
    pid: int
    machine: str
    address: str
    port: int

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.host}"


class View(NamedTuple):
    """One group's members, by rank. Its term is higher than that of any group that they knew of."""

    term: int
    members: tuple[Member, ...]

    @classmethod
    def parse(cls, fields: Any) -> "View":
        return cls(int(fields[0]), tuple(Member(*each) for each in fields[1]))

    @property
    def key(self) -> str:
        return f"{self.term} {self.members[0].name}"

    def has_quorum(self, present: Collection[Member], dead: Collection[Member]) -> bool:
        """Whether they are most of the members that may be alive. A tie goes to the senior's side."""
        living = [each for each in self.members if each not in dead]
        votes = 2 * sum(each in present for each in living)
        return votes > len(living) or (votes == len(living) > 0 and living[0] in present)


class History(NamedTuple):
    """The last group known to have formed, and later ones that may have.

    A process that misses the end of a re-forming cannot tell whether the others went on. So a new group needs
    a quorum of each of these, as in dynamic voting (Lotem, Keidar and Dolev, 1997).
    """

    formed: View
    attempted: tuple[View, ...] = ()

    @property
    def views(self) -> tuple[View, ...]:
        return self.formed, *self.attempted

    @property
    def term(self) -> int:
        return max(each.term for each in self.views)

    def members(self) -> list[Member]:
        return sorted({member for view in self.views for member in view.members})

    def including(self, formed: View, attempted: Iterable[View]) -> "History":
        latest = max(self.formed, formed, key=lambda each: each.term)
        later = {each.key: each for each in (*self.attempted, *attempted) if each.term > latest.term}
        return History(latest, tuple(later.values()))

    def allows(self, present: Collection[Member], dead: Collection[Member]) -> bool:
        return all(view.has_quorum(present, dead) for view in self.views)
