"""Catches the signals that a launcher passes on to its processes."""

import contextlib
import signal
import threading
from collections import deque
from collections.abc import Iterator

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*ENDING, signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def queued() -> Iterator[deque[int]]:
    """Inside, they only join this queue. Only the main thread can arrange that."""
    caught: deque[int] = deque()
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    before = {
        each: signal.signal(each, lambda number, _: caught.append(number))
        for each in (_PASSED_ON if threading.current_thread() is threading.main_thread() else ())
        if signal.getsignal(each) is not None and not (each == signal.SIGHUP and is_under_nohup)
    }
    try:
        yield caught
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
