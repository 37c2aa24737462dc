"""One process's account of which members are gone, during one re-forming."""

import time
from collections.abc import Iterable

from torchdist import clock
from torchdist.collectives.membership.views import Member

_LAST_CHANCE_SECONDS = 2.0  # for a member that the job has already waited for in vain


class Roll:
    """Writes members off, for good. The dead have no vote; the silent may be voting elsewhere."""

    def __init__(self, silence_limit: float, timeout: float) -> None:
        self._silence_limit, self._timeout = silence_limit, timeout
        self._start, self._real_start = clock.now(), time.monotonic()
        self._heard: dict[Member, float] = {}
        self._suspected: dict[Member, float] = {}  # since when
        self._has_lapsed = False
        self.dead: set[Member] = set()
        self.absent: set[Member] = set()  # the dead too
        self.stuck: set[Member] = set()  # they answer, but never came
        self.quiet: set[Member] = set()  # they have missed a question

    def suspect(self, members: Iterable[Member]) -> None:
        self._suspected.update(dict.fromkeys(members, clock.now()))

    def note_lapse(self) -> None:
        """This process has been out of touch for long enough that the job may have gone on without it."""
        self._has_lapsed = True

    def note_left(self, members: Iterable[Member]) -> None:
        self.dead.update(members)
        self.absent |= self.dead

    def note_gone(self, member: Member) -> None:
        """After a lapse a closed port proves nothing: its process may have finished the job meanwhile."""
        suspended = (time.monotonic() - self._real_start) - (clock.now() - self._start)
        self.absent.add(member)
        if not self._has_lapsed and suspended < self._silence_limit:
            self.dead.add(member)

    def _is_out_of_chances(self, member: Member) -> bool:
        return member in self._suspected and clock.now() - self._suspected[member] > _LAST_CHANCE_SECONDS

    def note_silent(self, member: Member) -> None:
        self.quiet.add(member)
        silent_for = clock.now() - self._heard.get(member, self._start)
        if silent_for > self._silence_limit or self._is_out_of_chances(member):
            self.absent.add(member)
            self._has_lapsed |= silent_for > self._silence_limit

    def note_answer(self, member: Member, has_come: bool) -> None:
        self._heard[member] = clock.now()
        self.quiet.discard(member)
        if has_come:
            self._suspected.pop(member, None)
        elif clock.now() - self._start > self._timeout + self._silence_limit or self._is_out_of_chances(
            member
        ):
            self.absent.add(member)
            self.stuck.add(member)
