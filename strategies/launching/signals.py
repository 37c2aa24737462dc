"""Catches the signals that a launcher passes on to its processes."""

import contextlib
import signal
import threading
from collections import deque
from collections.abc import Iterator

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_USERS = (signal.SIGUSR1, signal.SIGUSR2)


def harmless() -> list[int]:
    """Those of the user's two signals that would not end this process, and so must not end its children."""
    return [each.value for each in _USERS if signal.getsignal(each) != signal.SIG_DFL]


@contextlib.contextmanager
def held_back(numbers: list[int]) -> Iterator[None]:
    """A process that is started inside does not get them until it calls `ignore`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore(numbers: list[int]) -> None:
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


@contextlib.contextmanager
def queued() -> Iterator[deque[int]]:
    """Inside, they only join this queue. Only the main thread can arrange that."""
    caught: deque[int] = deque()
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    before = {
        each: signal.signal(each, lambda number, _: caught.append(number))
        for each in ((*ENDING, *_USERS) if threading.current_thread() is threading.main_thread() else ())
        if signal.getsignal(each) is not None and not (each == signal.SIGHUP and is_under_nohup)
    }
    try:
        yield caught
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
