"""What a transport does, and what it may ask of the member that it serves."""

import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# On bool, add and mul are "or" and "and".
COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Watch(Protocol):
    """Every wait goes through here, which is why every wait ends."""

    def check(self) -> None:
        """Raise if the call in progress can no longer complete, or is out of time."""

    def wait_until(self, ready: Callable[[], bool]) -> None: ...

    def explain(self, error: Exception) -> NoReturn:
        """Raise the fault behind a broken connection."""

    def gpu_is_stuck(self, since: float) -> bool: ...


class Transport(Protocol):
    """Tensors are flat and contiguous. Members call the same methods in the same order."""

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


def off_thread(function: Callable[[], T], watch: Watch) -> T:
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
            watch.check()
            time.sleep(0.002)
    finally:
        thread.join(0.2)  # it usually notices the same fault; left inside torch, it could crash the exit
    if isinstance(outcome[0], Exception):
        watch.explain(outcome[0])
    result: T = outcome[0]
    return result
