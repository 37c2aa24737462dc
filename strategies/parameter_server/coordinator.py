"""The chief hands functions to whichever worker is free, through a queue on the first server."""

import concurrent.futures
import json
import signal
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from torchdist import context, trees
from torchdist.checkpoint.preemption import EXIT_CODE
from torchdist.errors import CollectiveTimeoutError, Dismissed, PeerLostError, RemoteTraceback
from torchdist.strategies.base import Strategy
from torchdist.strategies.parameter_server.replicas import ServerReplicas
from torchdist.strategies.parameter_server.rpc import wire
from torchdist.strategies.parameter_server.servers import Servers
from torchdist.strategies.step import Step

Function = Callable[..., Any]

_LONGEST_TEXT = 1 << 16  # of an exception
_ENVELOPE = " " * 1024  # stands for what each message puts around a result


def _is_from_a_signal(leaving: SystemExit) -> bool:
    """Then it ends the worker, and is no fault of the function that was running."""
    handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.valid_signals()}
    return (isinstance(leaving.code, int) and (leaving.code == EXIT_CODE or leaving.code > 128)) or any(
        frame.f_code in handlers for frame, _ in traceback.walk_tb(leaving.__traceback__)
    )


def _by_name(functions: Iterable[Function]) -> dict[str, Function]:
    named: dict[str, Function] = {}
    for function in functions:
        name = getattr(function, "__name__", "<lambda>")
        if not callable(function) or name == "<lambda>" or named.setdefault(name, function) != function:
            raise ValueError(
                f"Workers find functions by name, but {function!r:.80} has none of its own. Define each with "
                "def, under a different name."
            )
    return named


def _poll(servers: Servers, call: str, seconds: float | None = None, **arguments: Any) -> list[Any]:
    """The result, or nothing if the server has had none for a while."""
    try:
        return [servers.call(0, call, seconds, **arguments)]
    except CollectiveTimeoutError:
        return []


def _rebuild(failure: dict[str, Any]) -> BaseException:
    kind = trees.find_subclass(Exception, failure["class"])
    try:
        error: BaseException = kind(failure["message"]) if kind else RuntimeError(failure["summary"])
    except Exception:
        error = RuntimeError(failure["summary"])
    error.__cause__ = RemoteTraceback(f"on rank {failure['rank']}\n{failure['traceback'].rstrip()}")
    return error


class _Future(concurrent.futures.Future[Any]):
    """A future that notes whether anyone has looked at its outcome."""

    is_seen = False

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error


class _Worker:
    """Takes functions from the queue and runs them, until the chief has left."""

    def __init__(self, strategy: Strategy, replicas: ServerReplicas, functions: dict[str, Function]) -> None:
        self._strategy, self._functions, self._step = strategy, functions, context.part(Step, strategy)
        self._servers, self._comm, self._copies = replicas.servers, replicas.comm, replicas.copies

    def work(self) -> None:
        is_fresh = False  # whether the weights came with the update that has just been made
        while (task := self._take()) is not None:
            if task["waited"] or not is_fresh:
                self._copies.refresh()
            steps = self._step.calls
            self._run(task)
            is_fresh = self._step.calls > steps

    def _take(self) -> Any:
        """The first replica asks, and tells the others often enough that they do not give up on it."""
        comm, servers, waited = self._comm, self._servers, False
        seconds = servers.timeout / (1 if comm.size == 1 else 2)
        while True:
            found = _poll(servers, "take", seconds) if comm.rank == 0 else []
            for task in found if comm.size == 1 else comm.broadcast_value(found, "the next function"):
                return task and {**task, "waited": task["waited"] or waited}
            waited = True

    def _run(self, task: dict[str, Any]) -> None:
        try:
            if task["name"] not in self._functions:
                raise ValueError(
                    f"This worker's Coordinator was not given {task['name']}. List it on every task."
                )
            args, kwargs = trees.map_tensors(lambda each: each.to(self._strategy.device), task["arguments"])
            with self._servers.running(task["id"], task["floor"]):
                outcome: dict[str, Any] = {
                    "result": self._strategy.run(self._functions[task["name"]], *args, **kwargs)
                }
            wire.encoder().encode(outcome, task["name"])  # whose error names the function
            outcome["bytes"] = len(wire.serialise([outcome, _ENVELOPE])[0])
        except PeerLostError:
            raise  # no fault of the function, which another worker will run
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and _is_from_a_signal(error):
                raise
            self._fail(task, error)
            outcome = {}
        self._comm.barrier(f"the end of {task['name']}")
        if outcome and self._comm.rank == 0:
            try:
                self._servers.call(0, "complete", task=task["id"], outcome=outcome)
            except ValueError as error:  # the server cannot read it
                self._fail(task, error)

    def _fail(self, task: dict[str, Any], error: BaseException) -> None:
        failure = {
            "class": trees.class_name(type(error)),
            "message": str(error)[:_LONGEST_TEXT],
            "summary": traceback.format_exception_only(error)[-1].strip()[:_LONGEST_TEXT],
            "traceback": "".join(line[:_LONGEST_TEXT] for line in traceback.format_exception(error)),
            "rank": self._servers.rank,
        }
        self._servers.call(
            0, "complete", task=task["id"], outcome={"failure": failure, "bytes": len(json.dumps(failure))}
        )


class Coordinator:
    """Lets the chief hand `functions` to the other workers, which run them inside this call, and then exit.

        coordinator = td.Coordinator(strategy, [train_step])
        futures = [coordinator.schedule(train_step, x, y) for x, y in batches]
        coordinator.join()

    Raises ValueError unless `strategy` has asynchronous servers and at least two workers.
    """

    def __init__(self, strategy: Strategy, functions: Iterable[Function]) -> None:
        replicas = context.find(ServerReplicas, strategy) if isinstance(strategy, Strategy) else None
        if replicas is None or replicas.servers.consistency == "sync":
            raise ValueError(
                "A Coordinator drives asynchronous servers. Use td.get_strategy('parameter_server', "
                "consistency='async')."
            )
        if strategy.world_size == replicas.comm.size:
            raise ValueError("The chief only hands out work, so a Coordinator needs at least two workers.")
        self._servers, self._comm, self._copies = replicas.servers, replicas.comm, replicas.copies
        self._functions = _by_name(functions)
        if strategy.rank >= replicas.comm.size:
            with strategy:
                _Worker(strategy, replicas, self._functions).work()
            raise Dismissed
        self._servers.call(0, "coordinate")
        self._tickets = replicas.tickets
        self._lock = threading.Lock()
        self._pending: dict[int, _Future] = {}
        self._failed: list[_Future] = []
        self._collector: threading.Thread | None = None  # while anything is pending
        replicas.setup.before_leaving.append(lambda error: None if error else self.join())

    def schedule(self, fn: Function | str, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        """Have some worker call `fn`, with tensors and JSON-like values. It returns at once."""
        name = fn if isinstance(fn, str) else getattr(fn, "__name__", "")
        if name not in self._functions or not (isinstance(fn, str) or self._functions[name] == fn):
            raise ValueError(
                f"{fn!r:.80} is not among this Coordinator's functions: {', '.join(self._functions)}. Add it "
                "to the list."
            )
        wire.encoder().encode({"args": args, **kwargs}, name)
        future = _Future()
        future.set_running_or_notify_cancel()
        with self._servers.lock:
            ticket = next(self._tickets)
            with self._lock:
                self._pending[ticket] = future
                if self._collector is None:
                    self._collector = threading.Thread(
                        target=self._collect, name="torchdist-coordinator", daemon=True
                    )
                    self._collector.start()
            try:
                self._comm.barrier(f"schedule({name})")  # no replica gets an outcome unawares
                task = {"name": name, "arguments": [args, kwargs], "ticket": ticket}
                self._servers.call(0, "schedule", tag=self._servers.tag("coordinator"), task=task)
            except BaseException:
                self._pending.pop(ticket, None)
                raise
        return future

    def _resolve(self, ticket: int, result: Any, error: BaseException | None) -> None:
        if (future := self._pending.get(ticket)) is not None:
            if error is None:
                future.set_result(result)
            else:
                self._failed.append(future)
                future.set_exception(error)
            del self._pending[ticket]  # only now, since a callback may have scheduled more

    def _collect(self) -> None:
        servers = self._servers.twin()
        received: list[int] = []
        try:
            while True:
                with self._lock:
                    if not self._pending:
                        self._collector = None
                        return
                try:
                    for outcomes in _poll(servers, "collect", received=received, patience=servers.timeout):
                        received = list(outcomes)
                        for ticket, outcome in outcomes.items():
                            failure = outcome.get("failure")
                            self._resolve(ticket, outcome.get("result"), failure and _rebuild(failure))
                except Exception as error:
                    for ticket in list(self._pending):
                        self._resolve(ticket, None, error)
        finally:
            servers.close()

    def join(self) -> None:
        """Wait for all that was scheduled, and fetch the weights. Raises a failure not yet looked at."""
        while (collector := self._collector) is not None:
            collector.join()
        failed, self._failed = self._failed, []
        for future in failed:
            if not future.is_seen:
                future.result()
        self._copies.refresh()
