"""Starts the replicas, collects their results, and leaves none of them behind.

Children are fresh interpreters: forking a process that has used autograd, OpenMP or CUDA is unsafe,
and multiprocessing's spawn would run the caller's main module again.
"""

import contextlib
import os
import pickle
import sys
import time
from collections.abc import Callable
from multiprocessing import connection
from typing import Any, NamedTuple, TypeVar

from torchdist.errors import CollectiveAbortedError, PeerLostError, RemoteTraceback
from torchdist.strategies import factory, settings
from torchdist.strategies.base import accepted_options
from torchdist.strategies.launching import pickling, processes

T = TypeVar("T")

_CHILD_MODULE = "torchdist.strategies.launching.child"
_GRACE_SECONDS = 3.0  # after a failure, for the others to hear of it and clean up
_EXIT_SECONDS = 30.0


class _Failure(NamedTuple):
    """What one replica raised, and when."""

    is_secondary: bool  # of another replica's failure
    when: float
    error: BaseException


class _Child(processes.Process):
    """One replica's or server's process, with the pipe for its work and its result."""

    def __init__(self, rank: int, label: str, variables: dict[str, str]) -> None:
        self.rank, self._label = rank, label
        self.pipe, theirs = connection.Pipe()
        with theirs:
            command = [sys.executable, "-m", _CHILD_MODULE, str(theirs.fileno()), str(os.getpid())]
            super().__init__(command, variables, pass_fds=[theirs.fileno()])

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


def _collect(children: list[_Child]) -> list[Any]:
    outcomes: dict[int, Any] = {}
    failures: list[_Failure] = []
    deadline = float("inf")
    while len(outcomes) < len(children) and time.monotonic() < deadline:
        running = [child for child in children if child.rank not in outcomes]
        ready = connection.wait([child.pipe for child in running], 0.1)
        for child in running:
            if child.pipe in ready or child.has_exited():
                outcomes[child.rank] = outcome = child.outcome()
                if isinstance(outcome, _Failure):
                    failures.append(outcome)
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    _wait_for_exit(children, deadline - time.monotonic() if failures else _EXIT_SECONDS)
    if failures:
        raise min(failures, key=lambda failure: failure[:2]).error
    return [outcomes[child.rank] for child in children]


def launch(
    fn: Callable[..., T], /, *args: Any, replicas: int = 2, strategy: str = "mirrored", **options: Any
) -> list[T]:
    """Call `fn(strategy, *args)` in `replicas` local processes, and return the results by rank.

        losses = td.launch(train, epochs, replicas=4)  # also from a notebook

    `strategy` and `options` are those of `get_strategy`. Raises the first failure, with its traceback as the
    cause, or TypeError if `fn` or `args` cannot be pickled.
    """
    if not callable(fn):
        raise TypeError(f"launch takes a function first, not {type(fn).__name__}.")
    if (
        isinstance(replicas, bool)
        or not isinstance(replicas, int)
        or not 1 <= replicas <= processes.MAX_PROCESSES
    ):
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
    store = processes.host_store()
    children: list[_Child] = []
    try:
        for rank in range(replicas + servers):
            label = f"rank {rank}" if rank < replicas else f"parameter server {rank - replicas}"
            children.append(_Child(rank, label, processes.environment(rank, replicas + servers, store.port)))
        for child in children:
            with contextlib.suppress(OSError):  # it has died already, which is reported below
                child.pipe.send((sys.path, sys.argv))
                child.pipe.send_bytes(work)
        return _collect(children)[:replicas]
    finally:
        for child in children:
            child.end()
        del store
