"""The clock that deadlines run on. It leaves out time in which no peer could be blamed for a wait."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import ClassVar, TypeVar

T = TypeVar("T")

_LONGEST_GAP = 1.0  # seconds. Every wait reads the clock more often, so a longer gap is a suspension
_HELD_RATE = 1e-3  # not 0, so that readings stay in order
_GLANCE_SECONDS = 0.1
_LINGER_SECONDS = 0.02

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


class _Runner:
    """A thread that lingers after its work, since a new one for each read would slow a restore by a third."""

    idle: ClassVar[list["_Runner"]] = []

    def __init__(self, work: Callable[[], None]) -> None:
        self._work, self._wanted = work, threading.Lock()
        threading.Thread(target=self._run, name="torchdist-call", daemon=True).start()

    @classmethod
    def start(cls, work: Callable[[], None]) -> None:
        try:
            runner = cls.idle.pop()
        except IndexError:
            cls(work)
        else:
            runner._work = work
            runner._wanted.release()

    def _run(self) -> None:
        self._wanted.acquire()
        while True:
            self._work()
            del self._work  # and the memory that it holds
            self.idle.append(self)
            if not self._wanted.acquire(timeout=_LINGER_SECONDS):
                try:
                    return self.idle.remove(self)
                except ValueError:  # it has just been taken
                    self._wanted.acquire()


os.register_at_fork(after_in_child=_Runner.idle.clear)


def within(seconds: float, work: Callable[[], T], progress: Callable[[], object] = lambda: None) -> T:
    """Call something that may block for good. Raises TimeoutError once `progress` stands still that long.

    The call is then left behind, on its thread.
    """
    outcome: Future[T] = Future()
    is_done = threading.Event()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        is_done.set()

    seen, deadline = progress(), now() + seconds
    _Runner.start(attempt)
    while not is_done.wait(_GLANCE_SECONDS):
        if (latest := progress()) != seen:
            seen, deadline = latest, now() + seconds
        elif now() > deadline:
            raise TimeoutError(f"no answer for {seconds:g} s")
    return outcome.result()
