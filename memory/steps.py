"""Repeats a whole step that ran out of memory, alone or together with other replicas."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from torchdist.errors import ResourceExhaustedError
from torchdist.memory import allocator, undo
from torchdist.memory.allocator import Failure
from torchdist.memory.operations import RetryingOperations
from torchdist.memory.recovery import Recovery, is_out_of_memory

T = TypeVar("T")

_MOST_REPEATS = 8
_CROWDED = 3  # such steps, after which the copies always go to the host, which is slow
_AGAIN = "The step ran out again when it was repeated."


class RetryGroup:
    """The replicas that repeat a step together. This one is alone."""

    crowded_steps = 0  # that ran out while they kept copies of gradients on the device

    def trained(self) -> Iterable[Tensor]:
        return ()

    def attempt(self, step: Callable[[], T]) -> T:
        """It returns on all replicas, or raises on all."""
        return step()

    def is_secondary(self, error: BaseException) -> bool:
        """Whether this error says that another replica ran out of memory."""
        return False

    def halt(self) -> bool:
        """After a failure: end the calls of the step. True if there were others to make any with."""
        return False

    def agree(self, objection: str | None) -> str | None:
        """After a failure: any replica's reason not to repeat the step."""
        return objection


ALONE = RetryGroup()


def is_needed() -> bool:
    return (allocator.is_present() or "torch_xla" in sys.modules) and undo.current() is None


def _let_go(error: BaseException | None) -> None:
    """Its frames hold the step's activations."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class _Attempts:
    """The attempts at one step, with a recovery after each that fails."""

    def __init__(self, group: RetryGroup) -> None:
        self._group, self._recovery, self._repeats = group, Recovery(), 0
        self._is_cuda = allocator.is_present()
        self._by_operations = False

    def _objection(self, error: Exception, failure: Failure | None, had_copies: bool) -> str | None:
        """Recover, on a replica that ran out. The copies' room is the next attempt's."""
        self._group.crowded_steps += had_copies
        is_hopeless = isinstance(error, ResourceExhaustedError) and self._repeats > 0
        if is_hopeless or self._repeats >= (_MOST_REPEATS if self._is_cuda else 1):
            return _AGAIN
        if self._recovery.advance(failure, until_it_fits=True) or had_copies:
            return None
        if self._by_operations or not self._recovery.has_room_in_all():
            return _AGAIN
        self._by_operations = True
        return None

    def _recover(self, error: Exception, way_back: undo.Undo) -> None:
        """Raises, on every replica, unless all can repeat the step."""
        is_own = is_out_of_memory(error)
        failure = allocator.failure_behind(error) if is_own else None
        _let_go(error)
        had_group = self._group.halt()
        if obstacle := way_back.why_not():
            objection: str | None = f"The step cannot be repeated, since {obstacle}."
        else:
            way_back.rewind(in_place=not had_group)
            objection = self._objection(error, failure, way_back.holds_device_memory) if is_own else None
        if (objection := self._group.agree(objection)) is None:
            return
        if not is_own:
            raise ResourceExhaustedError(objection) from error
        raise self._recovery.give_up(error, failure, objection) from error

    def run(self, step: Callable[[], T], inputs: Any) -> T:
        while True:
            allocator.forget_failures()
            on_host = self._repeats > 0 or self._group.crowded_steps >= _CROWDED
            # What XLA has failed to compute cannot be read, copies included.
            way_back = undo.Undo(self._group.trained, copies=self._is_cuda, on_host=on_host)
            try:
                result = self._group.attempt(functools.partial(self._record, step, inputs, way_back))
            except Exception as error:
                if not (is_out_of_memory(error) or self._group.is_secondary(error)):
                    raise
                self._recover(error, way_back)
                self._repeats += 1
            else:
                self._recovery.log("repeated the step")
                return result

    def _record(self, step: Callable[[], T], inputs: Any, way_back: undo.Undo) -> T:
        # The last resort can move the step's own activations, but makes autograd choose some other formulas.
        retrying = RetryingOperations() if self._by_operations else contextlib.nullcontext()
        with retrying, way_back.recording(inputs):
            return step()


def run_together(group: RetryGroup, step: Callable[[], T], inputs: Any) -> T:
    if allocator.is_present():
        allocator.watch()
    return _Attempts(group).run(step, inputs)


def run(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Return `fn(*args, **kwargs)`. If it runs out of memory, undo it, recover, and call it again.

        loss = memory.run(train_step, x, y)

    Raises `ResourceExhaustedError` if recovery cannot help, or the step cannot be undone.
    """
    if not is_needed():
        return fn(*args, **kwargs)
    return run_together(ALONE, functools.partial(fn, *args, **kwargs), (args, kwargs))
