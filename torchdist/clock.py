"""The clock that deadlines run on. It leaves out time in which no peer could be blamed for a wait."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_LONGEST_GAP = 1.0  # seconds. Every wait reads the clock more often, so a longer gap is a suspension
_HELD_RATE = 1e-3  # not 0, so that readings stay in order
_GLANCE_SECONDS = 0.1

_reading = time.monotonic(), 0.0
_held_until = 0.0


def now() -> float:
    """Seconds, not counting those in which this process was suspended. Poll it while waiting."""
    global _reading
    (then, value), real = _reading, time.monotonic()
    gap = real - then if real - then < _LONGEST_GAP else _LONGEST_GAP
    _reading = real, (value := value + (gap if real > _held_until else gap * _HELD_RATE))
    return value


def hold(seconds: float) -> None:
    """Stop the clock for that long."""
    global _held_until
    _held_until = max(_held_until, time.monotonic() + seconds)


def within(seconds: float, work: Callable[[], T], progress: Callable[[], object] = lambda: None) -> T:
    """Call something that may block for good. Raises TimeoutError once `progress` stands still that long.

    The call is then left behind, on its thread.
    """
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=attempt, name="torchdist-call", daemon=True)
    seen, deadline = progress(), now() + seconds
    thread.start()
    while True:
        thread.join(_GLANCE_SECONDS)
        if outcome.done():
            return outcome.result()
        if (latest := progress()) != seen:
            seen, deadline = latest, now() + seconds
        elif now() > deadline:
            raise TimeoutError(f"no answer for {seconds:g} s")
