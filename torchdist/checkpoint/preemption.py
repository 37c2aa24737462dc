"""Notes a scheduler's signal, so that the loop can stop at its next step instead of dying in this one."""

import atexit
import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torchdist import shielding

EXIT_CODE = os.EX_TEMPFAIL  # 75: "try again later"

Signals = int | str | Iterable[int | str]

# The `watch` of the latest checkpointer that was given each model.
watchers: "weakref.WeakKeyDictionary[Any, weakref.WeakMethod[Any]]" = weakref.WeakKeyDictionary()
_watched: list[signal.Signals] = []


def watched() -> list[int]:
    """The signals that this process now saves on."""
    return [int(each) for each in _watched]


def parse(signals: Signals) -> list[signal.Signals]:
    parsed = []
    for each in [signals] if isinstance(signals, int | str) else signals:
        try:
            name = (
                f"SIG{each.upper().removeprefix('SIG')}"
                if isinstance(each, str)
                else signal.Signals(each).name
            )
            parsed.append(signal.Signals[name])
        except (KeyError, ValueError):
            raise ValueError(f"{each!r} is not a signal. Use, say, signal.SIGUSR1 or 'SIGUSR1'.") from None
        if parsed[-1] in (signal.SIGKILL, signal.SIGSTOP):
            raise ValueError(
                f"{parsed[-1].name} cannot be caught. Have the scheduler send another one first."
            )
    return parsed


class Watch:
    """Catches signals for one checkpointer."""

    def __init__(self) -> None:
        self.depth = 0
        self.signalled = False

    def _note(self, *_: object) -> None:
        self.signalled = True

    @contextlib.contextmanager
    def catching(self, signals: list[signal.Signals]) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("Only the main thread gets signals. Call watch() there.")
        before = {each: signal.signal(each, self._note) for each in dict.fromkeys(signals)}
        _watched.extend(before)
        self.depth += 1
        try:
            yield
        except SystemExit as leaving:
            if leaving.code == EXIT_CODE:  # a launcher signals the slower ranks when the first has gone
                for each in before:
                    atexit.register(signal.signal, each, signal.SIG_IGN)
            raise
        finally:
            self.depth -= 1
            self.signalled &= self.depth > 0
            for each, handler in before.items():
                _watched.remove(each)
                signal.signal(each, signal.SIG_DFL if handler is None else handler)


shielding.shield_forks(_watched)
