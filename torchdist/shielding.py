"""Keeps a loader's workers alive through a signal that is meant for the training process.

A scheduler signals every process of a job, and a worker's death would crash the loop before it could save.
"""

import functools
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Collection
from typing import Any

_shielded: set[int] = set()
_handlers: dict[int, Any] = {}  # from before


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _stand_guard(signals: set[int], parent: int, nearest: int) -> None:
    # `nearest` is the parent, a fork server, or whoever adopted this process before it got here.
    received = signal.sigwaitinfo(signals)
    while received.si_pid != parent and os.getppid() == nearest and _exists(parent):
        received = signal.sigtimedwait(signals, 0.1) or received
    os._exit(0)  # as torch's workers do when their parent ends them


def _unblocked(spawn: Callable[..., Any]) -> Callable[..., Any]:
    """A program inherits the signals that are blocked in the thread that starts it, but not the handlers."""

    @functools.wraps(spawn)
    def start(*args: Any, **kwargs: Any) -> Any:
        before = signal.pthread_sigmask(signal.SIG_UNBLOCK, _shielded)
        try:
            return spawn(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    return start


@functools.cache
def _spare_programs() -> None:
    for owner, name in (
        (subprocess.Popen, "_execute_child"),
        (os, "system"),
        (os, "posix_spawn"),
        (os, "posix_spawnp"),
    ):
        setattr(owner, name, _unblocked(getattr(owner, name)))


def shield(signals: Collection[int], parent: int) -> None:
    """In a child: these signals end it only if they come from `parent`, or once that is gone too."""
    for number in signals:  # for the moments in which they are unblocked
        _handlers.setdefault(number, signal.getsignal(number))
        signal.signal(number, lambda *_: None)
    if new := set(signals) - _shielded:
        _spare_programs()
        _shielded.update(new)
        signal.pthread_sigmask(signal.SIG_BLOCK, new)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # the thread inherits it
        threading.Thread(
            target=_stand_guard, args=(new, parent, os.getppid()), name="torchdist-shield", daemon=True
        ).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shield_forks(signals: Collection[int]) -> None:
    """Shields each later fork from the signals that are in that collection at the time."""
    parent = 0

    def note_parent() -> None:
        nonlocal parent
        parent = os.getpid()

    os.register_at_fork(before=note_parent, after_in_child=lambda: shield(signals, parent))


def _forget() -> None:
    while _handlers:
        number, handler = _handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _shielded)  # the guards did not survive the fork
    _shielded.clear()


os.register_at_fork(after_in_child=_forget)
