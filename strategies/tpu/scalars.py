"""Turns Python numbers into data on the device. In the program, each new value would mean a compilation."""

import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchdist.strategies.tpu.runtime import Runtime

_BINARY = {"add": "add", "sub": "sub", "mul": "mul", "div": "div", "truediv": "div"}
# By name: the function that does the same without writing, and whether the first operand is written.
_FORMS = {
    **{
        name + end: (name, bool(end))
        for name in ("add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv")
        for end in ("", "_")
    },
    **{f"__{start}{name}__": (plain, bool(start)) for name, plain in _BINARY.items() for start in ("", "i")},
    **{f"__r{name}__": (f"__r{name}__", False) for name in _BINARY},
}


class ScalarsAsData(TorchFunctionMode):
    """A mode in which an optimizer runs unchanged, and the numbers that it computes are sent as data."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._runtime = runtime
        self._sent: dict[tuple[Hashable, float, torch.dtype], Tensor] = {}
        self._sent_before = self._sent

    def afresh(self) -> "ScalarsAsData":
        """For the next step, which keeps the numbers that it uses again."""
        self._sent_before, self._sent = self._sent, {}
        return self

    def _data(self, value: Any, use: Hashable, like: Tensor) -> Any:
        if isinstance(value, Tensor) and (value.dim() or not value.is_cpu):
            return value
        if not isinstance(value, int | float | Tensor):
            return value
        # By the place of use too, so that numbers that happen to be equal once give the same program.
        key = use, float(value), torch.promote_types(like.dtype, torch.float32)
        if key not in self._sent:
            if (sent := self._sent_before.get(key)) is None:
                (sent,) = self._runtime.send([torch.tensor(key[1], dtype=key[2], device="cpu")])
            self._sent[key] = sent
        return self._sent[key]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, writes = _FORMS.get(getattr(func, "__name__", ""), ("", False))
        kwargs = dict(kwargs or {})
        if not (name and args and isinstance(like := args[0], Tensor) and like.device.type == "xla"):
            return func(*args, **kwargs)
        if not like.is_floating_point() or "out" in kwargs:
            return func(*args, **kwargs)
        caller = sys._getframe(1)
        use = id(caller.f_code), caller.f_lasti
        first, *others = [self._data(each, use, like) for each in args]
        for option in kwargs.keys() & {"alpha", "value"} if others else ():
            others[0] = others[0] * self._data(kwargs.pop(option), use, like)
        if name == "lerp" and len(others) == 2:  # XLA has it only for a number
            result = first + (others[0] - first) * others[1]
        else:
            result = getattr(first, name)(*others, **kwargs)
        # Tracing an operation in place runs torch's checks of shapes in Python, which a copy does not.
        return first.copy_(result) if writes else result
