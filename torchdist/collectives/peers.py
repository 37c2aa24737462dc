"""A communicator whose ranks are connected to each other. This is the usual kind."""

import contextlib
import gc
import numbers
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torchdist import activity
from torchdist.callsite import user_line
from torchdist.collectives import ordering
from torchdist.collectives.calls import Call, Handle, Operation, OrderingToken, join_open_scopes
from torchdist.collectives.communicator import Communicator, Key
from torchdist.collectives.control import job as jobs
from torchdist.collectives.driver import CallDriver
from torchdist.collectives.failures import Loss
from torchdist.collectives.places import Kinship
from torchdist.errors import CollectiveMismatchError

_MAX_KEY_LENGTH = 1024
_MAX_TIMEOUT = 14 * 86400.0
# The communicator that holds each (key, rank) in this process.
_holders: "weakref.WeakValueDictionary[tuple[str, int], PeerCommunicator]" = weakref.WeakValueDictionary()


def check_timeout(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    return min(float(timeout), _MAX_TIMEOUT)


def key_text(key: object) -> str:
    if not isinstance(key, str | numbers.Integral):
        raise TypeError(f"A key must be a string or an integer, not {type(key).__name__}.")
    text = repr(str(key)) if isinstance(key, str) else str(int(key))
    if len(text) > _MAX_KEY_LENGTH + 2:
        raise ValueError(f"A key may have {_MAX_KEY_LENGTH} characters at most. Use a shorter one.")
    return text


class PeerCommunicator(Communicator):
    """Hands each call to a `CallDriver`. It keeps its identity through `td.reset`, and gets a new driver."""

    def __init__(
        self,
        key: Key,
        size: int,
        rank: int,
        transport: str,
        timeout: float | None,
        kinship: Kinship | None = None,
        losses: list[Loss] | None = None,
    ) -> None:
        super().__init__(key, size, rank)
        self.kinship, self.members = kinship, (kinship and kinship.members) or range(size)
        self.relatives: list[PeerCommunicator] = []  # whose transfers on a GPU count as this one's
        self._key, self.transport, self._timeout, self._where = key_text(key), transport, timeout, user_line()
        self.background: ordering.Background | None = None  # each call first has all ranks catch up with it
        # Transfers on a GPU that were aborted after their calls had returned. A family shares the list.
        self.losses: list[Loss] = [] if losses is None else losses
        self._driver: CallDriver | None = None
        self._step: int | None = None  # the strategy.run step under way
        # In `group = Group(...)` the old group is still alive, so claim its rank at the first call.
        if not self._replaces_another():
            self._current_driver()

    def reseat(self, key: str, size: int, rank: int, kinship: Kinship) -> None:
        """Become a member of another group."""
        self.key, self._key, self.kinship = key, key_text(key), kinship
        self.size, self.rank, self.members = size, rank, range(size)
        self.relatives, self.background = [], None

    def _replaces_another(self) -> bool:
        holder = _holders.get((self._key, self.rank), self)
        driver = holder._driver
        is_live = driver is not None and driver.used and driver.generation == driver.job.generation
        return is_live and holder is not self

    def _current_driver(self) -> CallDriver:
        job, driver = jobs.current(), self._driver
        if driver is not None and driver.job is job and driver.generation == job.generation:
            return driver
        if self._replaces_another():
            gc.collect()  # a traceback's cycle may be all that holds the old one
        with job.lock:
            if self._driver is driver:
                job.sweep()
                if driver is not None:
                    self._finalizer.detach()
                timeout = self._timeout or job.timeout
                self._driver = CallDriver(
                    job,
                    self._key,
                    self.size,
                    self.rank,
                    self.transport,
                    timeout,
                    self._where,
                    self.losses,
                    self.kinship,
                )
                self._finalizer: weakref.finalize[Any, Any] = weakref.finalize(self, job.drop, self._driver)
                _holders[self._key, self.rank] = self
            assert self._driver is not None
            return self._driver

    def call(
        self,
        operation: Operation,
        async_op: bool = False,
        key: Key | None = None,
        timeout: float | None = None,
        order: OrderingToken | None = None,
    ) -> Any:
        if self.refusal is not None:
            self.check_allowed(operation.signature)
        if order is not None and not isinstance(order, OrderingToken):
            raise TypeError(f"order must be a td.OrderingToken, not {type(order).__name__}.")
        driver = self._current_driver()
        seconds = driver.timeout if timeout is None else check_timeout(timeout)
        if operation.awaits_nccl or self.background is not None:
            operation = ordering.in_one_order(operation, driver, self.background, async_op)
        call = Call(driver, operation, "" if key is None else key_text(key), seconds)
        call.owner = self
        call.blocks = not (async_op or call.key) and activity.is_training_thread()
        if self._step is not None and key is None:
            call.step = self._step
            call.signature += f" in step {self._step} of run()"
        if order is not None:
            call.order_by(order)
        join_open_scopes(call)
        call.is_firm = not (async_op or call.key or call.scopes or order)
        if operation.awaits_nccl:
            ordering.note_in_flight(call)
        driver.submit(call, in_background=async_op)
        if async_op:
            return Handle(call)
        driver.wait(call)
        return call.outcome()

    def await_gpu(self) -> None:
        """Wait until every transfer so far has completed, or is among the losses."""
        if self._driver is not None:
            self._driver.await_gpu()
        for relative in self.relatives:
            relative.await_gpu()

    def undo_point(self) -> Callable[[], None]:
        """How to forget the loss of later calls' transfers, once their results have been thrown away."""
        start = (-1, 0) if self._driver is None else (self._driver.number, self._driver.completed)

        def forget() -> None:
            self.losses[:] = [each for each in self.losses if (each.member, each.call) < start]

        return forget

    def fail(self, what: str, error: BaseException) -> None:
        _fail(self._current_driver(), what, error, None)

    @contextlib.contextmanager
    def numbered_step(self) -> Iterator[None]:
        """Number the calls made inside, so that they can only match the same step's on other ranks."""
        if self.size == 1 or self.refusal or self._step is not None:
            yield
            return
        driver = self._current_driver()
        self._step = driver.steps = driver.steps + 1
        try:
            yield
        except BaseException as error:
            _fail(driver, f"step {self._step} of run()", error, self._step)
            raise
        finally:
            self._step = None

    def close(self) -> None:
        if self._driver is not None:
            self._finalizer()
            self._driver.job.sweep()


def _fail(driver: CallDriver, what: str, error: BaseException, step: int | None) -> None:
    if type(error) is CollectiveMismatchError:
        driver.fail(error)
    else:
        driver.give_up(what, error, step)
