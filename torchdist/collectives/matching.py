"""Pairs the members' calls with each other, and says who disagrees."""

from collections import OrderedDict, defaultdict, deque
from typing import NamedTuple

from torchdist.errors import CollectiveMismatchError, name_ranks

REMEMBERED_KEYS = 4096

Payload = bytes | bytearray


class CallRecord(NamedTuple):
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
    """Pairs calls. Members that feed it the same events in the same order reach the same verdicts."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._waiting: dict[str, dict[int, deque[CallRecord]]] = {}
        self._signatures: OrderedDict[str, str] = OrderedDict()

    def add(self, record: CallRecord) -> tuple[list[CallRecord], CollectiveMismatchError | None] | None:
        """Every member's join, by rank, and their disagreement, if this one completes a call."""
        queues = self._waiting.setdefault(record.key, {})
        if (queue := queues.get(record.rank)) is None:
            queues[record.rank] = deque((record,))
        else:
            queue.append(record)
        if len(queues) < self._size:
            return None
        records = [queues[rank].popleft() for rank in range(self._size)]
        if any(queues.values()):
            self._waiting[record.key] = {rank: queue for rank, queue in queues.items() if queue}
        else:
            del self._waiting[record.key]
        return records, (self._misused_key(records) if record.key else None) or _disagreement(records)

    def withdraw(self, rank: int, key: str, call: int) -> bool:
        """Forget a join. False if its call is already complete."""
        queues = self._waiting.get(key, {})
        for record in reversed(queues.get(rank, ())):
            if record.call == call:
                queues[rank].remove(record)
                if not queues[rank]:
                    del queues[rank]
                if not queues:
                    del self._waiting[key]
                return True
        return False

    def missing(self, rank: int, key: str, call: int) -> list[int] | None:
        """The ranks that have yet to join that call, or None if it is not waiting."""
        queues = self._waiting.get(key, {})
        for place, record in enumerate(queues.get(rank, ())):
            if record.call == call:
                return [other for other in range(self._size) if len(queues.get(other, ())) <= place]
        return None

    def _misused_key(self, records: list[CallRecord]) -> CollectiveMismatchError | None:
        key = records[0].key
        expected = self._signatures.get(key)
        if expected is None:
            if all(record.signature == records[0].signature for record in records):
                self._signatures[key] = records[0].signature
                if len(self._signatures) > REMEMBERED_KEYS:
                    self._signatures.popitem(last=False)
            return None
        self._signatures.move_to_end(key)
        wrong = [record for record in records if _kind(record.signature) != _kind(expected)]
        if not wrong:
            return None
        return CollectiveMismatchError(
            f"Key {key} was first used for {expected}, so that operation and dtype were expected, but "
            f"{' and '.join(map(_tell, _camps(wrong)))}. Give each operation its own key.",
            [record.rank for record in wrong],
        )


def _kind(signature: str) -> str:
    return signature.partition("[")[0].partition(")")[0]


def _camps(records: list[CallRecord]) -> list[list[CallRecord]]:
    """The joins by signature, the smallest camp first."""
    camps = defaultdict(list)
    for record in reversed(records):
        camps[record.signature].append(record)
    return sorted(camps.values(), key=len)


def _tell(camp: list[CallRecord]) -> str:
    lines = ", ".join(sorted({record.where for record in camp})[:3])
    return f"{name_ranks(record.rank for record in camp)} called {camp[0].signature} at {lines}"


def _advice(signatures: list[str]) -> str:
    """For the ways in which ordinary training loops come to differ."""
    if all(each.startswith("gather(") and _kind(each) == _kind(signatures[0]) for each in signatures):
        return (
            " Only dimension 0 may differ in gather. To fill the others, pass pad=0; for a list, rows=True."
        )
    prefetching = (
        " If a thread prefetches from a distributed loader, wrap the plain loader in it, and distribute that."
    ) * (len({each.startswith("next(loader)") for each in signatures}) > 1)
    if any(word in each for each in signatures for word in ("loader", "batch norm", "lookup")):
        return prefetching + (
            " If the loop chooses a task or a layer at random, note that replicas draw different numbers, "
            "even if seeded alike: choose with a generator of your own, such as random.Random(0), or "
            "strategy.broadcast the choice. To skip a batch, decide together, as with "
            "strategy.reduce(loss).isfinite()."
        )
    return ""


def _disagreement(records: list[CallRecord]) -> CollectiveMismatchError | None:
    first = records[0]
    for record in records:
        if record.signature != first.signature:
            break
    else:
        return None
    *others, largest = _camps(records)
    # With no majority nobody can be cleared.
    at_fault = records if len(others[-1]) == len(largest) else [record for camp in others for record in camp]
    advice = _advice([record.signature for record in records])
    key = f"With key {first.key}, " if first.key else ""
    return CollectiveMismatchError(
        f"{key}{' and '.join(map(_tell, others[:8]))} where {_tell(largest)}. "
        f"Every rank must make the same calls in the same order.{advice}",
        [record.rank for record in at_fault],
    )
