"""The monitor's part in `torchdist status`: it asks every rank what it is doing, and names a slow one."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping

from torchdist import activity
from torchdist.callsite import own_line
from torchdist.collectives.control.groups import Process
from torchdist.collectives.control.pace import Pace
from torchdist.collectives.control.wire import Message
from torchdist.status.protocol import PHASES, unknown

ANSWER_SECONDS = 0.6
_JUDGING_SECONDS = 2.0
_STUCK_SECONDS = 0.5

logger = logging.getLogger("torchdist")


def script() -> str:
    return os.path.basename(sys.argv[0]) if sys.argv else ""


def whereabouts() -> Message:
    """This process's, from another thread than the one that trains."""
    now, frame = activity.current, sys._current_frames().get(threading.main_thread().ident or 0)
    steps, rows, *spent = now.totals()
    return {
        "step": steps,
        "phase": PHASES[now.phase],
        "seconds": round(time.perf_counter() - now.since, 3),
        "where": frame and own_line(frame),
        "awaited": now.awaited,
        "spent": dict(zip(PHASES, spent, strict=True)),
        "rows_a_second": round(rows / (sum(spent) or 1), 1),
    }


def _holding_up(ranks: list[Message]) -> int | None:
    """If some have waited a while, the one that is furthest behind among those that do not."""
    if not any(each["phase"] == "waiting" and each["seconds"] > _STUCK_SECONDS for each in ranks):
        return None
    busy = [each for each in ranks if each["phase"] not in ("waiting", "gone")]
    last = min(
        busy, key=lambda each: (each["step"] is not None, each["step"], -(each["seconds"] or 0)), default=None
    )
    return None if last is None else int(last["rank"])


class Census:
    """Any number of askers share one round of questions."""

    def __init__(
        self, size: int, processes: Mapping[int, Process], outlets: Mapping[int, Callable[[Message], None]]
    ) -> None:
        self._size, self._processes, self._outlets, self.pace = size, processes, outlets, Pace()
        self._askers: set[int] = set()
        self._answers: dict[int, Message] = {}
        self._deadline = self._next_judging = 0.0
        self._named: set[int] = set()

    def note_beat(self, rank: int, totals: list[float]) -> None:
        self.pace.note(rank, totals)

    def ask(self, asker: int) -> None:
        is_new = not self._askers
        self._askers.add(asker)
        if is_new:
            self._answers = {}
            for outlet in list(self._outlets.values()):
                outlet({"type": "roll_call"})
            self._deadline = time.monotonic() + ANSWER_SECONDS

    def note_answer(self, rank: int, answer: Message) -> None:
        self._answers[rank] = answer
        if len(self._answers) >= len(self._outlets):
            self._report()

    def tick(self) -> None:
        if (now := time.monotonic()) > self._deadline:
            self._report()
        if now > self._next_judging:
            self._next_judging = now + _JUDGING_SECONDS
            self._warn_of_a_straggler()

    def _warn_of_a_straggler(self) -> None:
        if found := self.pace.straggler(besides=self._named):
            rank, phase, its, usual = found
            self._named.add(rank)
            logger.warning(
                "torchdist: %s is steadily slower than the others, who wait for it. It spends %.1f ms a "
                "step %s, and they %.1f. `torchdist status` shows every rank.",
                *(self._processes[rank].describe(), 1e3 * its, phase, 1e3 * usual),
            )

    def _row(self, rank: int) -> Message:
        process = self._processes.get(rank)
        absence = "not started" if process is None else "not answering" if rank in self._outlets else "gone"
        row = {"rank": rank, "host": process and process.host, **self._answers.get(rank, unknown(absence))}
        if rank in self._answers and rank in self.pace.rows_a_second:
            row["rows_a_second"] = round(self.pace.rows_a_second[rank], 1)
        return row

    def _report(self) -> None:
        askers, self._askers = self._askers, set()
        if askers:
            ranks = list(map(self._row, range(self._size)))
            if (slowest := _holding_up(ranks)) is None and (found := self.pace.straggler(windows=1)):
                slowest = found[0]
            for outlet in filter(None, map(self._outlets.get, askers)):
                outlet({"type": "census", "slowest": slowest, "ranks": ranks})
