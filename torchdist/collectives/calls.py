"""One member's side of one call, and the ways that users hold, order and cancel calls."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from torchdist import clock
from torchdist.callsite import user_line
from torchdist.collectives.control import job as jobs
from torchdist.collectives.matching import Match, Payload
from torchdist.collectives.transports.selection import Transports
from torchdist.errors import cause_of, quote

T = TypeVar("T")


class Operation(NamedTuple):
    """What a call is: what must agree, what to tell the others, and what to do once all have joined.

    An exception that `run` raises fails the group. One that it returns is raised to its caller alone.
    """

    signature: str
    payload: Payload
    run: Callable[[list[Payload], Transports], Any]
    awaits_nccl: bool = False  # a user's call on GPU tensors, which other calls may overlap
    doing: str | None = None  # its name in errors, if that is not the signature
    expected: str | None = None  # what earlier steps did here. If this is the same, it starts with no check


class Driver(Protocol):
    """A `CallDriver`, as its calls need it."""

    key: str

    def wait(self, call: "Call") -> None: ...

    def cancel(self, call: "Call") -> bool: ...


class Call:
    """One member's call, from when it is issued until it has a result."""

    ordinal = 0  # among its member's calls that have no key, in a strategy's group
    blocks = False  # whether the thread that trains waits for it
    is_firm = False  # whether it is matched in order, and nothing can cancel it
    number = -1  # until it is submitted; another thread may cancel it sooner

    def __init__(self, driver: Driver, operation: Operation, key: str, timeout: float) -> None:
        self.driver, self.key, self.timeout = driver, key, timeout
        self.signature, self.payload, self.run, self.awaits_nccl, self.doing, self.expected = operation
        self.is_presumed = self.expected is not None and self.expected == self.doing
        self.where = user_line()
        self.stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self.issued = clock.now()
        self.step: int | None = None  # the strategy.run step that it belongs to
        self.token: OrderingToken | None = None
        self.scopes: tuple[CancelScope, ...] = ()
        self.owner: object = None  # keeps the Group alive, and so in its group, while the call is in flight
        self.match: Match | None = None
        self.cancelled = self.reported = self.done = False
        self.result: Any = None
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def describe(self) -> str:
        return f"{self.doing or self.signature}{f' with key {self.key}' if self.key else ''} at {self.where}"

    def order_by(self, token: "OrderingToken") -> None:
        self.token, token._unstarted[self] = token, None

    def may_start(self) -> bool:
        """Whether the calls that come before it on its token have started."""
        for earlier in [] if self.token is None else list(self.token._unstarted):
            if earlier is self:
                break
            # A group runs its calls in the order matched, so there it is enough to have been matched.
            if earlier.driver.key != self.driver.key or earlier.match is None:
                return False
        return True

    def release_token(self) -> None:
        assert self.token is not None
        self.token._unstarted.pop(self, None)

    def finish(self, result: Any) -> None:
        if self.done:
            return
        self.result, self.done = result, True
        if self.token is not None:
            self.release_token()
        for scope in self.scopes:
            scope._calls.discard(self)
        self.owner = self.match = None
        del self.run, self.payload
        self.unfinished.release()

    def outcome(self) -> Any:
        if isinstance(self.result, BaseException):
            raise self.result
        return self.result


class Handle(Generic[T]):
    """A call made with `async_op=True`. Leave its tensors alone until it is done."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def wait(self) -> T:
        """The call's result, or its error."""
        self._call.driver.wait(self._call)
        result: T = self._call.outcome()
        return result

    def done(self) -> bool:
        return self._call.done

    def cancel(self) -> bool:
        """Withdraw the call. False if it is too late: every member had joined, so it runs to its end."""
        return self._call.driver.cancel(self._call)


class OrderingToken:
    """Calls that are given one token as `order=` start in the order issued, even on different groups."""

    def __init__(self) -> None:
        self._unstarted: dict[Call, None] = {}


_open_scopes: ContextVar[tuple["CancelScope", ...]] = ContextVar("torchdist_cancel_scopes", default=())


class CancelScope:
    """Ends the calls made inside it on `cancel()`, or when an exception leaves it.

        with td.CancelScope() as scope:
            group.all_reduce(t)  # raises CollectiveCancelledError if another thread calls scope.cancel()

    With `on_error="abort"`, such an exception aborts the job instead, if any call is in flight.
    """

    def __init__(self, on_error: str = "cancel") -> None:
        if on_error not in ("cancel", "abort"):
            raise ValueError(f"on_error must be 'cancel' or 'abort', not {on_error!r}.")
        self._on_error = on_error
        self._cancelled = False
        self._calls: set[Call] = set()

    def cancel(self) -> None:
        """Cancel the calls in flight, and those made inside from now on. Safe from any thread."""
        self._cancelled = True
        for call in sorted(self._calls.copy(), key=lambda call: -call.issued):
            call.driver.cancel(call)

    def __enter__(self) -> "CancelScope":
        _open_scopes.set((*_open_scopes.get(), self))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        _open_scopes.set(_open_scopes.get()[:-1])
        if error is not None and self._calls:
            if self._on_error == "abort":
                jobs.current().abort(
                    f"{quote(error)} left a CancelScope with calls in flight", cause_of(error)
                )
            else:
                self.cancel()


def join_open_scopes(call: Call) -> None:
    call.scopes = _open_scopes.get()
    for scope in call.scopes:
        scope._calls.add(call)
        if scope._cancelled:
            call.cancelled = True
