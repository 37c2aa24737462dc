"""Where one member stands in the groups of its family, for the monitor's search for deadlocks."""

from collections.abc import Sequence
from typing import NamedTuple

from torchdist.collectives.calls import Call
from torchdist.collectives.control.families import Wait

TELL_AFTER_SECONDS = 0.5


class Kinship(NamedTuple):
    """What makes a group one of a strategy's."""

    family: str
    members: Sequence[int] | None  # their ranks in the job; None for every rank
    places: dict[str, "Place"]  # this process's, in each group of the family


class Place:
    """Counts one member's calls that have no key, in one generation."""

    def __init__(self, key: str, generation: int, kinship: Kinship) -> None:
        self._key, self._generation, self.kinship = key, generation, kinship
        self.made = self.checked = 0
        self.has_presumed = False
        self._told: tuple[int, bool] | None = None
        kinship.places[key] = self

    def count(self, call: Call) -> None:
        call.ordinal = self.made = self.made + 1
        self.checked = self.checked if call.is_presumed else self.made
        self.has_presumed |= call.is_presumed

    def news(self, call: Call | None) -> Wait | None:
        """What to tell of a long wait in that call, or else of the GPU's. None if that has been told."""
        if self._told == (told := (self.made, call is None)):
            return None
        self._told = told
        family = self.kinship.places.copy().items()
        places = {
            key: [each.made, each.checked] for key, each in family if each._generation == self._generation
        }
        if call is None:
            return Wait(places, None, 0, None, "", None)
        members = None if self.kinship.members is None else list(self.kinship.members)
        return Wait(places, self._key, call.ordinal, members, call.describe(), call.expected)
