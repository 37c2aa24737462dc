"""Matches calls between hosts over a tree of the members, so that no process hears from all of them.

Calls that have no key are numbered. For each, a member sends its parent a digest of the signature, once its
children have sent the same one, and the root sends the verdict down. A call goes to the monitor instead if
digests differ, or if any member has a call that is keyed or may be cancelled. Whoever finds that out tells
its neighbours, who tell theirs. So the monitor explains every mismatch, and all members order calls alike.
"""

import select
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import xxhash

from torchdist.collectives.control import wire
from torchdist.collectives.control.wire import Connection, Message
from torchdist.collectives.match_logs import MonitorLog, Verdict
from torchdist.collectives.matching import CallRecord, Match, Payload

_RANKS_BELOW, _HOSTS_BELOW = 8, 4  # a member's children: on its own host, and on others


def parents_of(hosts: Sequence[int]) -> list[int | None]:
    """By rank. Only the first member of each host has a parent on another, and a parent's rank is lower."""
    seated: dict[int, list[int]] = {}
    leaders: list[int] = []
    parents: list[int | None] = []
    for rank, host in enumerate(hosts):
        if earlier := seated.setdefault(host, []):
            parents.append(earlier[(len(earlier) - 1) // _RANKS_BELOW])
        else:
            parents.append(leaders[(len(leaders) - 1) // _HOSTS_BELOW] if leaders else None)
            leaders.append(rank)
        earlier.append(rank)
    return parents


def branches_of(rank: int, parents: Sequence[int | None]) -> dict[int, list[int]]:
    """Each child of that rank, with all the ranks that it speaks for."""
    through: dict[int, int] = {}
    branches: dict[int, list[int]] = {}
    for member, parent in enumerate(parents):
        if parent == rank or parent in through:
            through[member] = member if parent is None or parent == rank else through[parent]
            branches.setdefault(through[member], []).append(member)
    return branches


class _Payloads(NamedTuple):
    """Those of some ranks. Most are usually the same, so the size need not grow with the ranks."""

    usual: bytes
    others: dict[int, bytes]

    @classmethod
    def of(cls, message: Message) -> "_Payloads":
        blob = bytes(message["blob"])
        if not message["ranks"]:
            return cls(blob, {})
        others = dict(zip(message["ranks"], wire.split(blob, message["sizes"]), strict=True))
        return cls(blob[sum(message["sizes"]) :], others)

    def fields(self) -> Message:
        parts = list(self.others.values())
        return {
            "ranks": list(self.others),
            "sizes": list(map(len, parts)),
            "blob": b"".join([*parts, self.usual]),
        }

    @classmethod
    def merge(cls, parts: list[tuple[Sequence[int], "_Payloads"]]) -> "_Payloads":
        weights = Counter[bytes]()
        for ranks, part in parts:
            weights[part.usual] += len(ranks) - len(part.others)
        usual, others = max(weights, key=weights.__getitem__), {}
        for ranks, part in parts:
            if part.usual != usual:
                others.update(dict.fromkeys(ranks, part.usual))
            others.update(part.others)
        return cls(usual, {rank: each for rank, each in others.items() if each != usual})

    def by_rank(self, size: int) -> list[Payload]:
        payloads: list[Payload] = [bytearray(self.usual)] * size
        for rank, payload in self.others.items():
            payloads[rank] = bytearray(payload)
        return payloads


class TreeLog:
    """A `MatchLog`. The thread that makes the call also serves the sockets, so none has to be woken."""

    def __init__(
        self,
        rank: int,
        size: int,
        monitor: MonitorLog,
        parent: Connection | None,
        children: dict[Connection, list[int]],
    ) -> None:
        """`children` has the ranks that each one speaks for."""
        self._rank = rank
        self._size = size
        self._monitor = monitor
        self._parent = parent
        self._children = children
        self._neighbours = {each.socket.fileno(): each for each in filter(None, (parent, *children))}
        self._poller = select.poll()
        for descriptor in self._neighbours:
            self._poller.register(descriptor, select.POLLIN)
        self._next = 0  # the number of the next call with no key to be matched
        self._detour_until = 0  # calls with lower numbers go to the monitor
        self._at_monitor: dict[int, str] = {}  # this member's calls there, with their keys
        self._voting: CallRecord | None = None
        self._has_voted = False
        self._votes: dict[Connection, Message] = {}
        self._broken: dict[Connection, OSError] = {}
        self._match: Match | None = None  # until the children have been sent all of it

    @property
    def is_voting(self) -> bool:
        return self._voting is not None

    def breakage(self) -> OSError | None:
        """What broke a connection from which the vote under way has yet to hear."""
        for neighbour, error in self._broken.items() if self._match is None else ():
            if self._votes.get(neighbour, {}).get("number") != self._next:
                return error
        return None

    def post(self, record: CallRecord, is_firm: bool = False) -> bool:
        if self._voting is not None:
            return False
        if is_firm and not self._at_monitor and self._next >= self._detour_until:
            self._voting, self._has_voted = record, False
        else:
            self._send_to_monitor(record)
        return True

    def _send_to_monitor(self, record: CallRecord) -> None:
        self._detour(self._next + list(self._at_monitor.values()).count("") + 1)
        self._at_monitor[record.call] = record.key
        self._monitor.post(record)

    def _detour(self, until: int, told_by: Connection | None = None) -> None:
        if until > self._detour_until:
            self._detour_until = until
            _send([each for each in self._neighbours.values() if each is not told_by], {"detour": until})

    def withdraw(self, key: str, call: int) -> bool:
        return self._monitor.withdraw(key, call)

    def read(self) -> list[Verdict]:
        for descriptor, _ in self._poller.poll(0):
            self._listen(descriptor)
        if self._voting is not None and not self._has_voted:
            self._vote(self._voting)
        if self._voting is not None and self._match is None and self._next < self._detour_until:
            record, self._voting = self._voting, None
            self._send_to_monitor(record)
        verdicts = self._monitor.read()
        for verdict in verdicts:
            key = self._at_monitor.pop(verdict if isinstance(verdict, int) else verdict.call)
            self._next += not (key or isinstance(verdict, int))
        if self._flush() and self._match is not None:
            verdicts.append(self._match)
            self._match, self._voting, self._next = None, None, self._next + 1
        return verdicts

    def _listen(self, descriptor: int) -> None:
        neighbour = self._neighbours[descriptor]
        try:
            messages = neighbour.receive()
        except OSError as error:  # as when that member has finished
            self._broken[neighbour] = error
            self._poller.unregister(descriptor)
            return
        for message in messages:
            if "detour" in message:
                self._detour(message["detour"], neighbour)
            elif neighbour is self._parent:
                self._conclude(message)
            else:
                self._votes[neighbour] = message

    def _vote(self, record: CallRecord) -> None:
        votes = [each for each in self._votes.values() if each["number"] == self._next]
        if len(votes) < len(self._children):
            return
        self._has_voted, digest = True, xxhash.xxh3_64_intdigest(record.signature.encode(errors="replace"))
        if any(vote["digest"] != digest for vote in votes):
            self._detour(self._next + 1)
            return
        payloads = _Payloads(bytes(record.payload), {})
        if any(vote["ranks"] or vote["blob"] != record.payload for vote in votes):
            theirs = [(ranks, _Payloads.of(self._votes[child])) for child, ranks in self._children.items()]
            payloads = _Payloads.merge([([self._rank], payloads), *theirs])
        if self._parent is None:
            self._conclude(payloads.fields())
        else:
            self._parent.send({"number": self._next, "digest": digest, **payloads.fields()})

    def _conclude(self, verdict: Message) -> None:
        assert self._voting is not None
        _send(self._children, verdict)
        self._match = Match(self._voting.call, _Payloads.of(verdict).by_rank(self._size), None)

    def _flush(self) -> bool:
        """Whether nothing is left to send."""
        behind = [each for each in self._neighbours.values() if each.unsent]
        for neighbour in behind:
            neighbour.flush()
        return not any(each.unsent for each in behind)

    def await_news(self, seconds: float) -> None:
        self._poller.poll(1000 * seconds if self._match is None and self._flush() else 1)

    def missing(self, key: str, call: int) -> list[int] | None:
        return None  # the monitor asks each member

    def close(self) -> None:
        for neighbour in self._neighbours.values():
            neighbour.close()


def _send(neighbours: Iterable[Connection], message: Message) -> None:
    frame = b""
    for neighbour in neighbours:
        neighbour.send_frame(frame := frame or wire.encode(message))
