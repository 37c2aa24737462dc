"""The chief hands functions to whichever worker is free, through a queue on the first server."""

import concurrent.futures
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from torchdist.errors import CollectiveTimeoutError, Dismissed, PeerLostError, RemoteTraceback
from torchdist.strategies.base import Strategy
from torchdist.strategies.parameter_server import optimizers
from torchdist.strategies.parameter_server.rpc import wire
from torchdist.strategies.parameter_server.servers import Servers
from torchdist.strategies.parameter_server.strategy import ParameterServerStrategy

Function = Callable[..., Any]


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
    kind = optimizers.find_subclass(Exception, failure["class"])
    try:
        error: BaseException = kind(failure["message"]) if kind else RuntimeError(failure["summary"])
    except Exception:
        error = RuntimeError(failure["summary"])
    error.__cause__ = RemoteTraceback(f"on rank {failure['rank']}\n{failure['traceback'].rstrip()}")
    return error


class _Future(concurrent.futures.Future[Any]):
    is_seen = False

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error


class _Worker:
    def __init__(self, strategy: ParameterServerStrategy, functions: dict[str, Function]) -> None:
        self._strategy, self._functions = strategy, functions
        self._servers, self._crew = strategy._servers, strategy._team

    def work(self) -> None:
        is_fresh = False  # whether the weights came with the update that has just been made
        while (task := self._take()) is not None:
            if task["waited"] or not is_fresh:
                self._strategy._copies.refresh()
            steps = self._strategy._step_calls
            self._run(task)
            is_fresh = self._strategy._step_calls > steps

    def _take(self) -> Any:
        """The first replica asks, and tells the others often enough that they do not give up on it."""
        crew, servers, waited = self._crew, self._servers, False
        seconds = servers.timeout / (1 if crew.size == 1 else 2)
        while True:
            found = _poll(servers, "take", seconds) if crew.rank == 0 else []
            for task in found if crew.size == 1 else crew.broadcast_value(found, "the next function"):
                return task and {**task, "waited": task["waited"] or waited}
            waited = True

    def _run(self, task: dict[str, Any]) -> None:
        try:
            if task["name"] not in self._functions:
                raise ValueError(
                    f"This worker's Coordinator was not given {task['name']}. List it on every task."
                )
            args, kwargs = self._strategy._to_device(task["arguments"])
            with self._servers.running(task["id"], task["floor"]):
                outcome = {"result": self._strategy.run(self._functions[task["name"]], *args, **kwargs)}
            wire.encoder().encode(outcome, task["name"])
        except PeerLostError:
            raise  # no fault of the function, which another worker will run
        except Exception as error:
            failure = {
                "class": optimizers.class_name(type(error)),
                "message": str(error),
                "summary": traceback.format_exception_only(error)[-1].strip(),
                "traceback": traceback.format_exc(),
                "rank": self._servers.rank,
            }
            self._servers.call(0, "complete", task=task["id"], outcome={"failure": failure})
            outcome = {}
        self._crew.barrier(f"the end of {task['name']}")
        if outcome and self._crew.rank == 0:
            self._servers.call(0, "complete", task=task["id"], outcome=outcome)


class Coordinator:
    """On the chief it schedules functions. Every other worker runs them inside this call, and then exits."""

    def __init__(self, strategy: Strategy, functions: Iterable[Function]) -> None:
        if not isinstance(strategy, ParameterServerStrategy) or strategy._consistency == "sync":
            raise ValueError(
                "A Coordinator drives asynchronous servers. Use td.get_strategy('parameter_server', "
                "consistency='async')."
            )
        if strategy.world_size == strategy._team.size:
            raise ValueError("The chief only hands out work, so a Coordinator needs at least two workers.")
        self._strategy, self._servers, self._functions = strategy, strategy._servers, _by_name(functions)
        if strategy.rank >= strategy._team.size:
            with strategy:
                _Worker(strategy, self._functions).work()
            raise Dismissed
        self._servers.call(0, "coordinate")
        self._tickets = strategy._tickets
        self._lock = threading.Lock()
        self._pending: dict[int, _Future] = {}
        self._failed: list[_Future] = []
        self._collector: threading.Thread | None = None  # while anything is pending
        strategy._before_leaving.append(self.join)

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
                self._strategy._team.barrier(f"schedule({name})")  # no replica gets an outcome unawares
                task = {"name": name, "arguments": [args, kwargs], "ticket": ticket}
                self._servers.call(0, "schedule", tag=self._servers.tag("coordinator"), task=task)
            except BaseException:
                self._pending.pop(ticket, None)
                raise
        return future

    def _settle(self, ticket: int, result: Any, error: BaseException | None) -> None:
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
                            self._settle(ticket, outcome.get("result"), failure and _rebuild(failure))
                except Exception as error:
                    for ticket in list(self._pending):
                        self._settle(ticket, None, error)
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
        self._strategy._copies.refresh()
