"""Starts the replicas, collects their results, and leaves none of them behind.

Children are fresh interpreters: forking a process that has used autograd, OpenMP or CUDA is unsafe,
and multiprocessing's spawn would run the caller's main module again.
"""

import contextlib
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from multiprocessing import connection
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from torchdist.arguments import is_integer
from torchdist.checkpoint import saving
from torchdist.checkpoint.preemption import EXIT_CODE
from torchdist.cluster import restarts
from torchdist.errors import CollectiveAbortedError, PeerLostError, RemoteTraceback
from torchdist.strategies import factory, settings
from torchdist.strategies.base import accepted_options
from torchdist.strategies.launching import pickling, processes, signals

T = TypeVar("T")

_CHILD_MODULE = "torchdist.strategies.launching.child"
_GRACE_SECONDS = 3.0  # after a failure, for the others to hear of it and clean up
_EXIT_SECONDS = 30.0


class _Failure(NamedTuple):
    """What one replica raised, and when."""

    is_secondary: bool  # of another replica's failure
    when: float
    error: BaseException

    @property
    def is_preemption(self) -> bool:
        return isinstance(self.error, SystemExit) and self.error.code == EXIT_CODE


class _Child(processes.Process):
    """One replica's or server's process, with the pipe for its work and its result."""

    def __init__(self, rank: int, label: str, variables: dict[str, str], ignored: list[int]) -> None:
        self.rank, self._label = rank, label
        self.pipe, theirs = connection.Pipe()
        with theirs, signals.held_back(ignored):
            command = [sys.executable, "-m", _CHILD_MODULE, str(theirs.fileno()), str(os.getpid())]
            super().__init__([*command, *map(str, ignored)], variables, rank == 0, pass_fds=[theirs.fileno()])

    def end(self) -> int:
        self.pipe.close()
        return super().end()

    def outcome(self) -> Any:
        """Its result, or a _Failure."""
        try:
            if not self.pipe.poll():
                raise EOFError
            succeeded, data, when, trace = pickle.loads(self.pipe.recv_bytes())
        except (EOFError, OSError):
            _wait_for_exit([self], 1.0)
            how = processes.describe_exit(self.end())
            error = PeerLostError(
                f"{self._label} (pid {self.popen.pid}) {how} before it returned.", [self.rank]
            )
            return _Failure(False, time.monotonic(), error)
        if succeeded:
            return pickle.loads(data)
        try:
            raised: BaseException = pickle.loads(data)
        except Exception:
            raised = RuntimeError(trace.strip().splitlines()[-1])
        raised.__cause__ = RemoteTraceback(f"on {self._label}\n{trace.rstrip()}")
        secondary = (
            isinstance(raised, PeerLostError | CollectiveAbortedError) and self.rank not in raised.ranks
        )
        return _Failure(secondary, when, raised)


def _wait_for_exit(children: list[_Child], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if all(child.has_exited() for child in children):
            return
        time.sleep(0.01)


def _collect(
    children: list[_Child], replicas: int, store: dist.Store, pass_signals_on: Callable[[], None]
) -> list[Any]:
    """A replica that the job outlives, as it may with min_replicas, has the result None."""
    outcomes: dict[int, Any] = {}
    failures: list[_Failure] = []
    losses: list[_Failure] = []
    deadline = float("inf")
    while len(outcomes) < len(children) and time.monotonic() < deadline:
        pass_signals_on()
        running = [child for child in children if child.rank not in outcomes]
        ready = connection.wait([child.pipe for child in running], 0.1)
        given_up = restarts.read_run(store).lost
        for child in running:
            if child.popen.pid in given_up and not child.has_exited():  # it is frozen
                child.signal(signal.SIGKILL)
            if child.pipe in ready or child.has_exited():
                outcomes[child.rank] = outcome = child.outcome()
                if not isinstance(outcome, _Failure):
                    continue
                if child.rank < replicas and restarts.is_outlived(store, child.popen.pid):
                    outcomes[child.rank] = None
                    losses.append(outcome)
                    failures += losses * (len(losses) == replicas)
                else:
                    failures.append(outcome)
                    seconds = _EXIT_SECONDS if outcome.is_preemption else _GRACE_SECONDS
                    deadline = min(deadline, time.monotonic() + seconds)
    _wait_for_exit(children, deadline - time.monotonic() if failures else _EXIT_SECONDS)
    if failures:
        raise min(
            failures, key=lambda failure: (failure.is_secondary, failure.is_preemption, failure.when)
        ).error
    return [outcomes[child.rank] for child in children]


def _run(
    work: bytes, replicas: int, servers: int, caught: deque[int], passed: list[int], ignored: list[int]
) -> list[Any]:
    """Signals move from `caught` to `passed` as the children get them."""
    store, secret = processes.host_store(), processes.secret()
    children: list[_Child] = []

    def pass_signals_on() -> None:
        while caught:
            if (number := caught.popleft()) == signal.SIGINT and number in passed:
                raise KeyboardInterrupt  # the second Ctrl-C does not wait
            passed.append(number)
            for child in children:
                child.signal(number)

    try:
        for rank in range(replicas + servers):
            label = f"rank {rank}" if rank < replicas else f"parameter server {rank - replicas}"
            children.append(
                _Child(
                    rank, label, processes.environment(rank, replicas + servers, store.port) | secret, ignored
                )
            )
        for child in children:
            with contextlib.suppress(OSError):  # it has died already, which is reported below
                child.pipe.send((sys.path, sys.argv))
                child.pipe.send_bytes(work)
        return _collect(children, replicas, store, pass_signals_on)[:replicas]
    finally:
        for child in children:
            child.end()
        del store


def _deliver(passed: list[int], were_handled: bool) -> None:
    """Give this process's own handlers their turn. A signal that the replicas died of ends it too."""
    for number in dict.fromkeys(passed):
        handler = signal.getsignal(number)
        if not were_handled or (callable(handler) and handler is not signal.default_int_handler):
            signal.raise_signal(number)


def launch(
    fn: Callable[..., T], /, *args: Any, replicas: int = 2, strategy: str = "mirrored", **options: Any
) -> list[T]:
    """Call `fn(strategy, *args)` in `replicas` local processes, and return the results by rank.

        losses = td.launch(train, epochs, replicas=4)  # also from a notebook

    `strategy` and `options` are those of `get_strategy`. Raises the first failure, with its traceback as the
    cause, or TypeError if `fn` or `args` cannot be pickled. Signals are passed on to the replicas; if they
    save and stop, as inside `checkpointer.watch()`, it raises `SystemExit(75)`.
    """
    if not callable(fn):
        raise TypeError(f"launch takes a function first, not {type(fn).__name__}.")
    if not is_integer(replicas) or not 1 <= replicas <= processes.MAX_PROCESSES:
        raise ValueError(
            f"replicas must be a whole number from 1 to {processes.MAX_PROCESSES}, not {replicas!r}."
        )
    kind = factory.choose(strategy, options)
    servers = settings.resolve(accepted_options(kind) if kind else ("num_ps",), options).get("num_ps", 0)
    if replicas + servers > processes.MAX_PROCESSES:
        raise ValueError(f"replicas and num_ps together may be {processes.MAX_PROCESSES} at most.")
    try:
        work = pickling.dumps((fn, args, strategy, options))
    except Exception as error:
        raise TypeError(
            f"The function or its arguments cannot be sent to other processes ({error}). "
            "Make files, locks and connections inside the function."
        ) from error
    saving.finish_and_release()  # the replicas may go on from this process's checkpoints
    passed: list[int] = []
    caught: deque[int] = deque()
    were_handled, ignored = True, signals.harmless()
    try:
        with signals.queued() as caught:
            return _run(work, replicas, servers, caught, passed, ignored)
    except (PeerLostError, KeyboardInterrupt) as error:
        were_handled = isinstance(error, KeyboardInterrupt)
        raise
    finally:
        _deliver(passed, were_handled)
        _deliver(list(caught), were_handled=False)  # these came too late for the replicas
