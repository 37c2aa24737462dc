"""Pairs the members' calls with each other, and says who disagrees."""

from collections import OrderedDict, defaultdict, deque
from typing import NamedTuple

from torchdist.errors import CollectiveMismatchError, name_ranks

REMEMBERED_KEYS = 4096

Payload = bytes | bytearray


class Join(NamedTuple):
    """One member's arrival at a call."""

    rank: int
    call: int  # the member's own number for it
    key: str  # "" for calls that match in order
    signature: str  # all that must agree; the part before "[" is the operation and dtype
    where: str
    payload: Payload  # what the others must know and need not agree on


class Match(NamedTuple):
    """A call that all members have joined, as one of them hears of it."""

    call: int
    payloads: list[Payload]
    error: CollectiveMismatchError | None


class Matcher:
    """Deterministic: members that feed it the same events reach the same verdicts."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._waiting: dict[str, dict[int, deque[Join]]] = {}
        self._signatures: OrderedDict[str, str] = OrderedDict()

    def add(self, join: Join) -> tuple[list[Join], CollectiveMismatchError | None] | None:
        """Every member's join, by rank, and their disagreement, if this one completes a call."""
        queues = self._waiting.setdefault(join.key, {})
        if (queue := queues.get(join.rank)) is None:
            queues[join.rank] = deque((join,))
        else:
            queue.append(join)
        if len(queues) < self._size:
            return None
        joins = [queues[rank].popleft() for rank in range(self._size)]
        if any(queues.values()):
            self._waiting[join.key] = {rank: queue for rank, queue in queues.items() if queue}
        else:
            del self._waiting[join.key]
        return joins, (self._misused_key(joins) if join.key else None) or _disagreement(joins)

    def withdraw(self, rank: int, key: str, call: int) -> bool:
        """Forget a join. False if its call is already complete."""
        queues = self._waiting.get(key, {})
        for join in reversed(queues.get(rank, ())):
            if join.call == call:
                queues[rank].remove(join)
                if not queues[rank]:
                    del queues[rank]
                if not queues:
                    del self._waiting[key]
                return True
        return False

    def missing(self, rank: int, key: str, call: int) -> list[int] | None:
        """The ranks that have yet to join that call, or None if it is not waiting."""
        queues = self._waiting.get(key, {})
        for place, join in enumerate(queues.get(rank, ())):
            if join.call == call:
                return [other for other in range(self._size) if len(queues.get(other, ())) <= place]
        return None

    def _misused_key(self, joins: list[Join]) -> CollectiveMismatchError | None:
        key = joins[0].key
        expected = self._signatures.get(key)
        if expected is None:
            if all(join.signature == joins[0].signature for join in joins):
                self._signatures[key] = joins[0].signature
                if len(self._signatures) > REMEMBERED_KEYS:
                    self._signatures.popitem(last=False)
            return None
        self._signatures.move_to_end(key)
        wrong = [join for join in joins if _kind(join.signature) != _kind(expected)]
        if not wrong:
            return None
        return CollectiveMismatchError(
            f"Key {key} was first used for {expected}, so that operation and dtype were expected, but "
            f"{' and '.join(map(_tell, _camps(wrong)))}. Give each operation its own key.",
            [join.rank for join in wrong],
        )


def _kind(signature: str) -> str:
    return signature.partition("[")[0].partition(")")[0]


def _camps(joins: list[Join]) -> list[list[Join]]:
    """The joins by signature, the smallest camp first."""
    camps = defaultdict(list)
    for join in reversed(joins):
        camps[join.signature].append(join)
    return sorted(camps.values(), key=len)


def _tell(camp: list[Join]) -> str:
    lines = ", ".join(sorted({join.where for join in camp})[:3])
    return f"{name_ranks(join.rank for join in camp)} called {camp[0].signature} at {lines}"


def _disagreement(joins: list[Join]) -> CollectiveMismatchError | None:
    first = joins[0]
    for join in joins:
        if join.signature != first.signature:
            break
    else:
        return None
    *others, largest = _camps(joins)
    # With no majority nobody can be cleared.
    at_fault = joins if len(others[-1]) == len(largest) else [join for camp in others for join in camp]
    key = f"With key {first.key}, " if first.key else ""
    return CollectiveMismatchError(
        f"{key}{' and '.join(map(_tell, others[:8]))} where {_tell(largest)}. "
        "Every rank must make the same calls in the same order.",
        [join.rank for join in at_fault],
    )
