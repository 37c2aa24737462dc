"""Has every rank launch its NCCL transfers in one order, across all its communicators.

Otherwise two GPUs may each wait in a transfer that the other has queued behind its own. The calls of one
thread are in order by themselves. Two things are not, and each call's payload reports on both:

- Calls that overlap each other. If any member has one, the monitor gives the call a turn.
- Background transfers, which are launched without a call. Members that are behind launch them first.
"""

import struct
import threading
import weakref
from typing import Any, Protocol

from torchdist.collectives.calls import Call, Operation
from torchdist.collectives.driver import CallDriver
from torchdist.collectives.matching import Payload
from torchdist.collectives.transports.selection import Transports

# Whether it needs a turn, whether it is asynchronous, and the background's progress.
_HEADER = struct.Struct("<??II")

_in_flight: "weakref.WeakSet[Call]" = weakref.WeakSet()
_lock = threading.Lock()


class Background(Protocol):
    """A sequence of transfers that all ranks launch, each at its own pace."""

    def progress(self) -> tuple[int, int]:
        """How many this rank has launched, and how many it has or could have."""

    def catch_up(self, everyones: list[tuple[int, int]]) -> None:
        """Launch as many as any rank has."""


def note_in_flight(call: Call) -> None:
    with _lock:
        _in_flight.add(call)


def is_contended() -> bool:
    """Whether a user's call on this process's GPU may launch at any moment."""
    with _lock:
        return bool(_in_flight) and any(not call.done for call in _in_flight)


def in_one_order(
    operation: Operation, driver: CallDriver, background: Background | None, is_async: bool
) -> Operation:
    overlaps = is_async or threading.current_thread() is not threading.main_thread()
    needs_turn = (operation.awaits_nccl and overlaps) or is_contended()
    header = _HEADER.pack(needs_turn, is_async, *((0, 0) if background is None else background.progress()))

    def run(payloads: list[Payload], transports: Transports) -> Any:
        copies = len(payloads) if payloads and payloads.count(payloads[0]) == len(payloads) else 1
        payloads = payloads[: len(payloads) // copies]  # the usual case then costs the same at any size
        headers = [_HEADER.unpack_from(payload) for payload in payloads]
        try:
            if any(each[0] for each in headers):
                driver.take_turn()
            if background is not None and not any(each[1] for each in headers):
                background.catch_up([each[2:] for each in headers] * copies)
            return operation.run([payload[_HEADER.size :] for payload in payloads] * copies, transports)
        finally:
            driver.end_turn()

    return operation._replace(payload=header + operation.payload, run=run)
