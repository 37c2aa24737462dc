"""Puts the strategy in charge of an optimizer's `step`, and counts the updates."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchdist import gpu
from torchdist.variables import LocalVariableStore


def wrap_step(optimizer: Optimizer, around: Callable[[Optimizer, Callable[..., Any], Any], Any]) -> None:
    """Have `around(optimizer, step, closure)` run in place of this one optimizer's `step`.

    Step hooks will not do: they cannot skip a step, or clean up after one that raises.
    """
    plain = optimizer.step

    # A scheduler made earlier looks for its mark, which `wraps` keeps; a later one needs a bound method.
    @functools.wraps(getattr(plain, "__func__", plain))
    def step(self: Optimizer, closure: Any = None, **options: Any) -> Any:
        return around(self, functools.partial(plain, **options) if options else plain, closure)

    vars(optimizer)["step"] = types.MethodType(step, optimizer)


class StepCounter(LocalVariableStore):
    """`global_step`'s cell. It counts on the host, so that a step costs no tensor operation."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.zeros((), dtype=torch.int64, device="cpu"), torch.device("cpu"))
        self.device = device
        self.counted: Any = 0  # a number, or a tensor where only the device knows; only `step` adds to it
        self._folded = 0

    def update(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        with self._lock:
            counted = int(self.counted)
            self._value, self._folded = self._value + (counted - self._folded), counted
            return super().update(lambda value: function(value.to(self.device)).cpu()).to(self.device)

    def read(self) -> Tensor:
        with self._lock:
            value: Tensor = gpu.to_device(self._value - self._folded, self.device) + self.counted
            return value
