"""Keeps `torchdist run`'s processes: signals, restarts, and the verdict.

They get torchrun's variables and store. Its agent is not used, because it cannot restart one task alone,
loses the exit code 75, and takes any signal that it passes on for an order to stop.
"""

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from torchdist import clock
from torchdist.checkpoint.preemption import EXIT_CODE
from torchdist.cluster import restarts
from torchdist.strategies import settings
from torchdist.strategies.launching import causes, processes, signals
from torchdist.strategies.launching.causes import Failure
from torchdist.strategies.launching.output import Relay

_HEARING_SECONDS = 3.0  # after a failure, for the others to hear of it and exit by themselves
_SINGLE_RESTARTS = 3
_REPLACEMENTS = 10  # with min_replicas
_PR_SET_PDEATHSIG = 1


class _Task(processes.Process):
    """One rank's or server's process, which dies with this one."""

    def __init__(
        self, program: list[str], variables: dict[str, str], label: str, relay: Relay, is_chief: bool
    ) -> None:
        prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

        def die_with_parent() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:  # it died before the kernel was told
                os._exit(1)

        super().__init__(
            program,
            variables,
            is_chief,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=die_with_parent,
        )
        self._label, self._relay = label, relay
        self.was_stopped = self.is_replacement = False
        self._streams = (
            relay.add(self.popen.stdout, label, 1, is_chief),
            relay.add(self.popen.stderr, label, 2),
        )

    def collect(self) -> Failure | None:
        code = self.end()
        for stream in self._streams:
            self._relay.drain(stream)
        facts = list(self._streams[1].tail), time.monotonic(), self.was_stopped
        return Failure(self._label, self.popen.pid, code, *facts) if code else None


class Supervisor:
    """Runs one job to its end, with restarts. `run` returns its exit code."""

    def __init__(
        self,
        program: list[str],
        replicas: int,
        servers: int,
        restarts: int | None,
        grace: float,
        *,
        tags: bool = True,
        log_dir: Path | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """`variables` are added to every process's. By default they hold a new token."""
        self._variables = processes.secret() if variables is None else variables
        self._program, self._replicas, self._servers, self._grace = program, replicas, servers, grace
        self._whole_restarts = restarts or 0
        self._single_restarts = _SINGLE_RESTARTS if restarts is None else restarts
        self._replacements = _REPLACEMENTS if restarts is None else restarts
        self._restarted = 0
        self._relay = Relay(tags, log_dir)
        self._tasks: dict[int, _Task] = {}
        self._ended_by: int | None = None  # the signal that asked this process to end
        self._was_signalled = False
        self._term_at = self._kill_at = math.inf

    def run(self) -> int:
        with signals.queued() as self._signals:
            try:
                while failures := self._attempt():
                    first = causes.first(failures)
                    was_asked = self._ended_by is not None or (
                        self._was_signalled and first.code == EXIT_CODE
                    )
                    if was_asked or self._restarted >= self._whole_restarts:
                        return self._verdict(first)
                    self._restarted += 1
                    self._say(f"{first}. Restarting the job ({self._restarted} of {self._whole_restarts}).")
                return 0
            finally:
                for task in self._tasks.values():
                    task.end()

    def _say(self, text: str) -> None:
        self._relay.end_line()
        with contextlib.suppress(OSError):  # a full log must not end the job
            print(f"torchdist run: {text}", file=sys.stderr, flush=True)

    def _verdict(self, first: Failure) -> int:
        if causes_of_losses := [each for each in self._lost if each.code != EXIT_CODE and each is not first]:
            self._say("\n".join([f"the first loss: {causes_of_losses[0]}", *causes_of_losses[0].excerpt()]))
        if first.code == EXIT_CODE and causes_of_losses:
            self._say(f"stopped, with code {EXIT_CODE}. Run it again to resume.")
        elif first.code == EXIT_CODE:
            self._say(f"stopped by a signal, with code {EXIT_CODE}. Run it again to resume.")
        else:
            self._say("\n".join([f"the first failure: {first}", *first.excerpt()]))
        return first.code if first.code > 0 else 128 - first.code

    def _start(self, rank: int, joins: str = "") -> None:
        variables = processes.environment(rank, self._replicas + self._servers, self._store.port)
        variables |= {**self._variables, "TORCHELASTIC_RESTART_COUNT": str(self._restarted)}
        variables |= {"TORCHDIST_NUM_PS": str(self._servers)} if self._servers else {}
        variables |= {settings.variable("join"): joins} if joins else {}
        label = f"rank {rank}" if rank < self._replicas else f"ps {rank - self._replicas}"
        self._tasks[rank] = _Task(self._program, variables, label, self._relay, rank == 0)
        self._tasks[rank].is_replacement = bool(joins)

    def _attempt(self) -> list[Failure]:
        """One run of the whole job, and its failures in the order seen."""
        self._store = processes.host_store()
        self._term_at = self._kill_at = math.inf
        failures: list[Failure] = []
        self._restarted_after: dict[int, Failure] = {}
        self._lost: list[Failure] = []  # ranks that the job went on without
        has_finished = False
        for rank in range(self._replicas + self._servers):
            self._start(rank)
        while self._tasks:
            self._relay.pump(0.02)
            self._pass_signals_on()
            for rank, task in list(self._tasks.items()):
                if self._tasks.get(rank) is task and task.has_exited():
                    if (failure := self._tasks.pop(rank).collect()) is None:
                        has_finished = True
                    elif not (self._is_survived(rank, task, failure) or self._is_handled(rank, failure)):
                        failures.append(failure)
            self._end_the_unwanted()
            if all(rank >= self._replicas for rank in self._tasks):
                self._stop_in(_HEARING_SECONDS)  # only servers are left
            elif all(rank < self._replicas for rank in self._tasks):
                failures += self._end_the_unserved()
            self._enforce_deadlines()
        return failures or ([] if has_finished else self._lost[:1])

    def _is_survived(self, rank: int, task: _Task, failure: Failure) -> bool:
        """Whether the job goes on without it, as it does with min_replicas. It is replaced if it may be."""
        if rank >= self._replicas:
            return False
        run, was_admitted = restarts.read_run(self._store), restarts.was_admitted(self._store, failure.pid)
        if (was_admitted or not task.is_replacement) and not restarts.is_outlived(self._store, failure.pid):
            return False
        if run.is_on or was_admitted:
            self._lost.append(failure)
        # One that has been refused would be refused again.
        is_worth_it = run.location and self._ended_by is None and (was_admitted or failure.code < 0)
        if is_worth_it and self._restarted < self._replacements and self._tasks:
            self._restarted += 1
            self._say(f"{failure}. Replacing it ({self._restarted} of {self._replacements}).")
            self._start(rank, joins=run.location)
        elif run.is_on:
            self._say(f"{failure}. It is not replaced.")
        return True

    def _end_the_unwanted(self) -> None:
        """Frozen ranks that the job has gone on without, and replacements that have come too late."""
        run = restarts.read_run(self._store)
        for rank, task in list(self._tasks.items()):
            if task.popen.pid in run.lost and not task.has_exited():
                task.signal(signal.SIGKILL)
            elif task.is_replacement and not (
                run.is_on or restarts.was_admitted(self._store, task.popen.pid)
            ):
                self._tasks.pop(rank).collect()

    def _end_the_unserved(self) -> list[Failure]:
        """A restarted worker would wait in vain for servers that have left. Returns their failures."""
        ranks = [
            rank
            for rank in self._restarted_after.keys() & self._tasks.keys()
            if not restarts.is_served(self._store, rank)
        ]
        for rank in ranks:
            self._tasks.pop(rank).collect()
            self._stop_in(_HEARING_SECONDS)
        return [self._restarted_after[rank] for rank in ranks]

    def _is_handled(self, rank: int, failure: Failure) -> bool:
        """Restart a task that the job can do without for a while. After other failures, stop the job."""
        if rank >= self._replicas and all(other >= self._replicas for other in self._tasks):
            return True  # a server that nobody needs any more
        stopping = min(self._term_at, self._kill_at) < math.inf or failure.code == EXIT_CODE
        together = restarts.read(self._store, rank, rank >= self._replicas) if self._servers else None
        # Servers that have left will not be there for a worker that starts again.
        served = all(
            each in self._tasks or each == rank
            for each in range(self._replicas, self._replicas + self._servers)
        )
        if together and served and not stopping and self._restarted < self._single_restarts:
            self._restarted += 1
            self._say(f"{failure}. Restarting it ({self._restarted} of {self._single_restarts}).")
            for each in together:
                if each in self._tasks:
                    self._tasks.pop(each).collect()
            for each in together:
                restarts.note_served(self._store, each, False)
                self._start(each)
            self._restarted_after[rank] = failure
            return True
        if (
            not together
            or rank >= self._replicas
            or failure.code == EXIT_CODE
            or not restarts.is_known(self._store)
        ):
            self._stop_in(
                self._grace if failure.code == EXIT_CODE and not self._servers else _HEARING_SECONDS
            )
        return False

    def _stop_in(self, seconds: float) -> None:
        if self._kill_at == math.inf:
            self._term_at = min(self._term_at, clock.now() + seconds)

    def _enforce_deadlines(self) -> None:
        now = clock.now()
        if now >= self._term_at:
            needed = any(rank < self._replicas for rank in self._tasks)
            self._term_at, self._kill_at = math.inf, now + (min(self._grace, 10) if needed else 1)
            for task in self._tasks.values():
                task.was_stopped = True
            self._signal_all(signal.SIGTERM)
        if now >= self._kill_at:
            self._signal_all(signal.SIGKILL)

    def _signal_all(self, number: int) -> None:
        for task in self._tasks.values():
            task.signal(number)

    def _pass_signals_on(self) -> None:
        while self._signals:
            number, self._was_signalled = self._signals.popleft(), True
            if number in signals.ENDING:
                impatient = number == self._ended_by == signal.SIGINT
                self._kill_at = min(self._kill_at, clock.now() + self._grace * (not impatient))
                self._ended_by = number
            self._signal_all(number)
