"""Where members post their calls and learn the verdicts: the monitor, or a log in shared memory."""

import struct
from collections import deque
from collections.abc import Callable
from typing import Protocol

from torchdist.collectives.control.wire import Message, split
from torchdist.collectives.matching import CallRecord, Match, Matcher, Payload
from torchdist.collectives.transports.segment import LOG_BYTES, Segment, fence
from torchdist.errors import CollectiveMismatchError, from_record

# A verdict is a Match, or the number of a call that was withdrawn in time.
Verdict = Match | int


class MatchLog(Protocol):
    """Puts all members' joins and withdrawals in one order. No method blocks; False means "try later"."""

    def post(self, record: CallRecord, is_firm: bool = False) -> bool:
        """A call that `is_firm` has no key, and will not be withdrawn."""

    def withdraw(self, key: str, call: int) -> bool: ...
    def read(self) -> list[Verdict]: ...
    def missing(self, key: str, call: int) -> list[int] | None: ...


class MonitorLog:
    """A `MatchLog` kept by the monitor, at one round trip for each call."""

    def __init__(self, size: int, send: Callable[[Message], None]) -> None:
        self._size, self._send = size, send
        self._verdicts: deque[Verdict] = deque()

    def post(self, record: CallRecord, is_firm: bool = False) -> bool:
        _, call, key, signature, where, blob = record
        self._send(
            {"type": "join", "call": call, "key": key, "signature": signature, "where": where, "blob": blob}
        )
        return True

    def withdraw(self, key: str, call: int) -> bool:
        self._send({"type": "withdraw", "key": key, "call": call})
        return True

    def receive(self, message: Message) -> None:
        if message["type"] == "withdrawn":
            self._verdicts.append(message["call"])
            return
        payloads = list[Payload](split(bytearray(message["blob"]), message["sizes"]))
        error = message["error"] and from_record(message["error"])
        assert error is None or isinstance(error, CollectiveMismatchError)
        self._verdicts.append(Match(message["call"], payloads * (self._size // len(payloads)), error))

    def read(self) -> list[Verdict]:
        return [self._verdicts.popleft() for _ in range(len(self._verdicts))]

    def missing(self, key: str, call: int) -> list[int] | None:
        return None  # the monitor knows


_RECORD = struct.Struct("<?IQII")  # is a join, rank, call, bytes of text, bytes of payload


class SharedMemoryLog:
    """An append-only ring that every member replays through its own matcher."""

    def __init__(self, segment: Segment, rank: int) -> None:
        self._segment, self._rank = segment, rank
        self._matcher = Matcher(segment.members)
        self._read_to = 0
        self._oldest_seen = 0  # no member has yet to read anything before this

    def post(self, record: CallRecord, is_firm: bool = False) -> bool:
        text = f"{record.key}\0{record.signature}\0{record.where}".encode(errors="replace")
        header = _RECORD.pack(True, self._rank, record.call, len(text), len(record.payload))
        if len(header) + len(text) + len(record.payload) > LOG_BYTES // 2:
            raise ValueError(
                f"{record.signature[:200]} has {len(record.payload)} bytes to compare between the ranks, and "
                f"shared memory takes {LOG_BYTES // 2}. Pass transport='gloo'."
            )
        # Joins leave half the ring free, so that each can be withdrawn even if a member never reads.
        return self._append(header + text + record.payload, LOG_BYTES // 2)

    def withdraw(self, key: str, call: int) -> bool:
        text = key.encode(errors="replace")
        return self._append(_RECORD.pack(False, self._rank, call, len(text), 0) + text, LOG_BYTES)

    def _append(self, record: bytes, room: int) -> bool:
        segment = self._segment
        if not segment.try_lock():
            return False
        try:
            head = segment.log_head[0]
            if head + len(record) - self._oldest_seen > room:
                self._oldest_seen = min(segment.log_tails)
                if head + len(record) - self._oldest_seen > room:
                    return False
            start = head % LOG_BYTES
            fits = min(len(record), LOG_BYTES - start)
            segment.log[start : start + fits] = record[:fits]
            if fits < len(record):
                segment.log[: len(record) - fits] = record[fits:]
            fence()
            segment.log_head[0] = head + len(record)
            return True
        finally:
            segment.unlock()

    def read(self) -> list[Verdict]:
        segment = self._segment
        head = segment.log_head[0]
        if head == self._read_to:
            return []
        fence()
        start, size = self._read_to % LOG_BYTES, head - self._read_to
        data = bytearray(segment.log[start : start + size])
        if len(data) < size:
            data += segment.log[: size - len(data)]
        fence()
        segment.log_tails[self._rank] = self._read_to = head
        verdicts: list[Verdict] = []
        end = 0
        while end < size:
            is_join, rank, call, text_size, payload_size = _RECORD.unpack_from(data, end)
            middle = end + _RECORD.size + text_size
            text = data[end + _RECORD.size : middle].decode()
            end = middle + payload_size
            if is_join:
                key, signature, where = text.split("\0", 2)
                if verdict := self._matcher.add(
                    CallRecord(rank, call, key, signature, where, data[middle:end])
                ):
                    records, error = verdict
                    verdicts.append(
                        Match(records[self._rank].call, [record.payload for record in records], error)
                    )
            elif self._matcher.withdraw(rank, text, call) and rank == self._rank:
                verdicts.append(call)
        return verdicts

    def missing(self, key: str, call: int) -> list[int] | None:
        if missing := self._matcher.missing(self._rank, key, call):
            return missing
        # Not posted: the ring is full of what these members have not read.
        head = self._segment.log_head[0]
        return [
            rank for rank, tail in enumerate(self._segment.log_tails) if head - tail > LOG_BYTES // 4
        ] or None
