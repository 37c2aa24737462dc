"""What this process's training thread is doing, and where its time has gone."""

import functools
import re
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar, cast

import torch
from torch.autograd import profiler

from torchdist.status.protocol import PHASES

F = TypeVar("F", bound=Callable[..., Any])

COMPUTING, LOADING, WAITING, SAVING = range(4)  # whatever is none of the others counts as computing
_COUNTED = re.compile(r"batch \d+ of | (at|in) step \d+( of run\(\))?")


class Activity:
    """Only the training thread writes it. Others may read a moment's stale figure."""

    __slots__ = ("awaited", "phase", "rows", "since", "spent", "steps")

    def __init__(self) -> None:
        self.phase, self.since, self.spent = COMPUTING, perf_counter(), [0.0] * len(PHASES)
        self.steps = self.rows = 0
        self.awaited: str | None = None  # a process outside the collectives, which has not answered it

    def switch(self, phase: int) -> int:
        """Returns the phase that it leaves."""
        before, now = self.phase, perf_counter()
        self.spent[before] += now - self.since
        self.phase, self.since = phase, now
        return before

    def totals(self) -> list[float]:
        """Steps, rows, and then the seconds in each phase, with the current one's so far."""
        spent = list(self.spent)
        spent[self.phase] += perf_counter() - self.since
        return [self.steps, self.rows, *(round(each, 4) for each in spent)]


current = Activity()


def is_training_thread() -> bool:
    """The main one, or autograd's, for which that waits."""
    return threading.current_thread() is threading.main_thread() or torch._C._current_graph_task_id() != -1


def is_profiled() -> bool:
    return bool(profiler._is_profiler_enabled)  # a range costs microseconds even when nothing records it


def named_range(name: str) -> Any:
    """What changes at every step is left out of its name, so that `key_averages` can add the steps up."""
    return profiler.record_function(f"torchdist: {_COUNTED.sub('', name)}")


def shown_as(name: str, phase: int | None = None) -> Callable[[F], F]:
    """Make a function a range in torch.profiler, and count its time to that phase."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            before = None if phase is None or not is_training_thread() else current.switch(phase)
            try:
                if not is_profiled():
                    return function(*args, **kwargs)
                with named_range(name):
                    return function(*args, **kwargs)
            finally:
                if before is not None:
                    current.switch(before)

        return cast(F, wrapper)

    return decorate
