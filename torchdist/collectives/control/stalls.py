"""Finds out who is holding up a call, and puts it into words."""

import time

from torchdist.collectives.control.groups import GroupState, Registration
from torchdist.collectives.control.wire import Message
from torchdist.errors import CollectiveError, CollectiveTimeoutError, PeerLostError, name_ranks
from torchdist.status.protocol import printable

ANSWER_SECONDS = 0.4
NO_ANSWER = "does not answer: it is frozen, cut off or holds the GIL"


def error_for(complaint: Message, ranks: list[int], finding: str) -> CollectiveError:
    if cause := complaint.get("broken"):
        return PeerLostError(
            f"{complaint['what']}{f': {finding}' if ranks else ', though every rank seems alive'}. Check the "
            "network between the hosts, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME if they have several. "
            f"{cause}",
            ranks or [complaint["rank"]],
        )
    started = complaint["completed"] > 0
    return CollectiveTimeoutError(
        f"{complaint['what']} timed out {'during execution' if started else 'waiting for other workers'} "
        f"after {complaint['seconds']:g} s: {finding}. If the wait is expected, raise `timeout`.",
        ranks,
        "execution" if started else "rendezvous",
    )


class StallReport:
    """Asks each member of a stalled call what it is doing, so that one who only waits is not blamed."""

    def __init__(
        self, group: GroupState, asker: Registration, complaint: Message, earlier: "StallReport | None" = None
    ) -> None:
        """An `earlier` report has blamed `asker`, which may only be waiting in this other group."""
        self.group, self.asker, self.complaint, self._earlier = group, asker, complaint, earlier
        self.answers: dict[int, Message] = {}
        self.asked = {entry.rank for entry in group.present()}
        self.allow_time()
        self._missing: list[int] | None = complaint["missing"]
        if self._missing is None and group.formed and earlier is None:
            self._missing = group.matcher.missing(asker.rank, complaint["key"], complaint["call"])

    def allow_time(self) -> None:
        """From the last probe or answer, since those of a large group take a while to send and to read."""
        self._deadline = time.monotonic() + ANSWER_SECONDS

    def is_over(self) -> bool:
        return len(self.answers) >= len(self.asked) or time.monotonic() > self._deadline

    def _culprits(self) -> list[int]:
        everyone = range(self.group.size)
        if not self.group.formed or self._earlier is not None:
            return [rank for rank in everyone if not self.answers.get(rank, {}).get("waiting")]
        if self._missing is not None:
            late = [rank for rank in self._missing if not self.answers.get(rank, {}).get("held_up")]
            if late:
                return late
        silent = sorted(self.asked - self.answers.keys())
        departed = [rank for rank in everyone if rank not in self.asked]
        if "broken" in self.complaint:
            return silent or departed
        behind = [
            rank
            for rank, answer in sorted(self.answers.items())
            if not answer["held_up"] and answer["completed"] <= self.complaint["completed"]
        ]
        if silent:  # they may only be slow to answer, and the busy may be waiting for them in another library
            return silent + [rank for rank in behind if self.answers[rank]["is_busy"]]
        return behind or departed

    def _state_of(self, rank: int) -> str:
        entry = self.group.entries.get(rank)
        if entry is None:
            return f"rank {rank} has not joined group {self.group.key}"
        if rank in self.asked and rank not in self.answers:
            return f"{entry.process.describe(self.group.known_as(rank))} {NO_ANSWER}"
        awaited = self.answers.get(rank, {}).get("awaited")
        why = f", since it is waiting for {awaited}" if awaited else ""
        return f"{entry.process.describe(self.group.known_as(rank))} is alive but has not made the call{why}"

    def _finding(self, culprits: list[int]) -> str:
        if not culprits:
            return "every rank is in the call and answers, so the network between them is slow or broken"
        states = "; ".join(map(self._state_of, culprits[:4]))
        return f"missing {name_ranks(map(self.group.known_as, culprits))} ({states})"

    def _is_false_trail(self) -> bool:
        return self._earlier is not None and (self.asker.rank in (found := self._culprits()) or not found)

    def _has_asked(self, group: GroupState) -> bool:
        return group is self.group or (self._earlier is not None and self._earlier._has_asked(group))

    def lead(self) -> Registration | None:
        """The culprit's place in another group of the family, where it was last known to wait."""
        if self.group.family is None or self._is_false_trail():
            return None
        places = [self.group.family.waited_in.get(self.group.known_as(rank)) for rank in self._culprits()]
        leads = [each for each in places if each is not None and not self._has_asked(each.group)]
        return leads[0] if leads and len(leads) == len(places) else None

    def error(self) -> CollectiveError:
        if self._earlier is not None and self._is_false_trail():
            return self._earlier.error()
        culprits = self._culprits()
        return error_for(self.complaint, list(map(self.group.known_as, culprits)), self._finding(culprits))

    def describe(self) -> str:
        culprits = self._culprits()
        waiting = {rank for rank, answer in self.answers.items() if answer["waiting"]} - set(culprits)
        lines = [
            f"{name_ranks(map(self.group.known_as, waiting | {self.asker.rank}))} waited "
            f"{self.complaint['seconds']:g} s so far in {self.complaint['what']}: "
            f"{self._finding(culprits)}. The job goes on until its timeout."
        ]
        for rank in culprits[:4]:
            if rank in self.answers:
                stack = "\n".join(map(printable, self.answers[rank]["stack"].split("\n")))
                lines.append(f"rank {self.group.known_as(rank)} is at (most recent call last):\n{stack}")
        return "\n".join(lines)
