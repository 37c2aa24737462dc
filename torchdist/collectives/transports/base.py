"""What a transport does, and what it may ask of the member that it serves."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from torchdist import environment

T = TypeVar("T")

_making = threading.Lock()  # or one back end could be made under another's settings

# On bool, add and mul are "or" and "and".
COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Watchdog(Protocol):
    """Ends a transport's waits when its group fails. Every wait goes through it."""

    completed: int  # calls

    def check(self) -> None:
        """Raise if the call in progress can no longer complete, or is out of time."""

    def wait_until(self, ready: Callable[[], bool]) -> None: ...

    def explain(self, error: Exception) -> NoReturn:
        """Raise the fault behind a broken connection."""

    def blame(self, error: Exception) -> None:
        """Fail the group with that fault, without raising it. For any thread."""

    def give_up(self, what: str, error: BaseException) -> None:
        """Fail the group, for a fault of this member's own."""

    def should_abort(self, call: int, since: float) -> bool:
        """Whether a GPU's transfer will never complete, in which case the group has failed."""

    def note_unfinished(self, call: int) -> None:
        """The GPU's transfers were aborted, from that call's on."""

    def end_turn(self) -> None:
        """This call has launched all its transfers, so other groups' calls may."""


class Transport(Protocol):
    """Moves flat, contiguous tensors between members, who call the same methods in the same order."""

    def all_reduce(self, source: Tensor, result: Tensor, op: str) -> None:
        """`result` may be `source`."""

    def all_gather(self, pieces: list[Tensor]) -> None:
        """Bytes: fill each other rank's piece from that rank's own."""

    def all_to_all(self, source: Tensor, result: Tensor, sizes: list[list[int]]) -> None:
        """Bytes: rank `a` sends `sizes[a][b]` of them to rank `b`."""


def combine(parts: list[Tensor], op: str, out: Tensor | None = None) -> Tensor:
    """Always in the order given, so that every member rounds alike. `out` may be one of the first two."""
    if len(parts) == 1:
        return parts[0].clone() if out is None else out.copy_(parts[0])
    function = COMBINE[op]
    out = function(parts[0], parts[1], out=out)
    for part in parts[2:]:
        function(out, part, out=out)
    return out


@contextlib.contextmanager
def settings_for_torch(variables: dict[str, str]) -> Iterator[None]:
    """torch's back ends read some options only from the environment, as they are made."""
    with _making, environment.setting(variables):
        yield


def off_thread(function: Callable[[], T], watchdog: Watchdog) -> T:
    """Run something that blocks inside torch, while this thread stays free to give up."""
    outcome: list[Any] = []

    def attempt() -> None:
        try:
            outcome.append(function())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=attempt, name="torchdist-connect", daemon=True)
    thread.start()
    try:
        while thread.is_alive():
            watchdog.check()
            time.sleep(0.002)
    finally:
        thread.join(0.2)  # it usually notices the same fault; left inside torch, it could crash the exit
    if isinstance(outcome[0], ValueError | torch.OutOfMemoryError):
        raise outcome[0]
    if isinstance(outcome[0], Exception):
        watchdog.explain(outcome[0])
    result: T = outcome[0]
    return result
