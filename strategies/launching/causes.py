"""Tells the failure that ended a job from those that followed from it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from torchdist.checkpoint.preemption import EXIT_CODE
from torchdist.strategies.launching import processes

# Ours, and what torch.distributed says when a peer has gone.
_ECHO = re.compile(
    r"PeerLostError|CollectiveAbortedError|DistNetworkError|Connection (closed|reset) by (remote )?peer"
    r"|ncclRemoteError|remote process exited|membership\.roster\.(Failed|Excluded|Outvoted)"
)
_TRACEBACK = "Traceback (most recent call last)"
_LAST_LINES = 5


class Failure(NamedTuple):
    """A process that did not exit with 0."""

    label: str
    pid: int
    code: int
    stderr: list[tuple[float, str]]  # its last lines, with their times
    ended_at: float
    was_stopped: bool  # by the launcher, after another had failed

    def _trace(self) -> list[tuple[float, str]]:
        """What it raised, unless a signal from elsewhere ended it: a crash is no exception's doing."""
        starts = [number for number, (_, line) in enumerate(self.stderr) if _TRACEBACK in line]
        return self.stderr[starts[-1] :] if starts and (self.code > 0 or self.was_stopped) else []

    def excerpt(self) -> list[str]:
        lines = self._trace() or self.stderr[-_LAST_LINES:] * (self.code > 0)
        return [re.sub(r"^\[rank\d+\]: ", "", line).rstrip() for _, line in lines]  # without torch's own mark

    def precedence(self) -> tuple[int, float]:
        """The least is the cause."""
        trace = self._trace()
        words = [line for line in self.excerpt() if not line.startswith(" ")] if trace else self.excerpt()
        if self.was_stopped and not trace:
            return 3, self.ended_at
        if self.code == EXIT_CODE:
            return 1, self.ended_at
        return 2 * any(map(_ECHO.search, words)), trace[0][0] if trace else self.ended_at

    def __str__(self) -> str:
        is_stuck = self.was_stopped and self.code < 0 and self._trace()
        how = "raised, and then did not exit" if is_stuck else processes.describe_exit(self.code)
        return f"{self.label} (pid {self.pid}) {how}"


def first(failures: Iterable[Failure]) -> Failure:
    return min(failures, key=Failure.precedence)
