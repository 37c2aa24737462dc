"""Tensors that the strategy keeps consistent: counters, metrics and hand-updated weights."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdist import context, gpu
from torchdist.eager import eager
from torchdist.memory import undo

AGGREGATIONS = ("sum", "mean", "only_first")
SYNCHRONIZATIONS = ("on_write", "on_read")


class LocalVariableStore:
    """A value in this process."""

    placement = "local"

    def __init__(self, value: Tensor, device: torch.device) -> None:
        self.device = device
        self._value = value.to(device, copy=True)
        self._lock = threading.RLock()

    def read(self) -> Tensor:
        return self.update(lambda value: value)

    def write(self, value: Tensor) -> Tensor:
        return self.update(lambda _: value)

    def add(self, amount: Tensor) -> Tensor:
        return self.update(lambda value: value + amount)

    def update(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        with self._lock:
            before, self._value = self._value, function(self._value.clone()).clone()
            undo.on_undo(lambda: setattr(self, "_value", before))
            return self._value.clone()


def _as_tensor(value: Any, float_dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(value, Variable):
        return value.read()
    if isinstance(value, Tensor):
        return value.detach()
    try:
        tensor = torch.as_tensor(value, device="cpu")
        if float_dtype is not None and tensor.is_floating_point() and not isinstance(value, np.ndarray):
            return torch.as_tensor(value, dtype=float_dtype, device="cpu")  # not by way of float32
        return tensor
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"A Variable holds numbers, but was given {type(value).__name__}: {error}") from None


class Variable:
    """A tensor that the strategy keeps consistent. docs/variables.md has the rules."""

    def __init__(
        self,
        value: Any,
        *,
        name: str | None = None,
        aggregation: str = "sum",
        synchronization: str = "on_write",
    ) -> None:
        for argument, given, accepted in (
            ("aggregation", aggregation, AGGREGATIONS),
            ("synchronization", synchronization, SYNCHRONIZATIONS),
        ):
            if given not in accepted:
                raise ValueError(f"Unknown {argument} {given!r}. Use one of: {', '.join(accepted)}.")
        initial = _as_tensor(value)
        if aggregation == "mean" and not (initial.is_floating_point() or initial.is_complex()):
            raise ValueError(
                f"aggregation='mean' cannot be kept in {initial.dtype}. Start from a float, such as 0.0."
            )
        self._describe(initial, name, aggregation, synchronization, context.current())
        self._cell: context.VariableStore
        if self._strategy is None or synchronization == "on_read":
            self._cell = LocalVariableStore(
                initial, initial.device if self._strategy is None else self._strategy.device
            )
        else:
            self._cell = self._strategy._make_cell(initial, self._label)

    def _describe(
        self,
        like: Tensor,
        name: str | None,
        aggregation: str,
        synchronization: str,
        strategy: context.StrategyLike | None,
    ) -> None:
        self.name, self.aggregation, self.synchronization = name, aggregation, synchronization
        self.dtype, self.shape = like.dtype, like.shape
        self._strategy = strategy
        self._label = "Variable" if name is None else f"Variable({str(name)[:100]!r})"

    @classmethod
    def _in_cell(
        cls, cell: context.VariableStore, name: str, aggregation: str, strategy: context.StrategyLike
    ) -> "Variable":
        variable = cls.__new__(cls)
        variable._describe(cell.read(), name, aggregation, "on_write", strategy)
        variable._cell = cell
        return variable

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy or a pickle holds this replica's value, and belongs to no strategy."""
        return {**vars(self), "_strategy": None, "_cell": self._cell.read()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _cell=LocalVariableStore(state["_cell"], state["_cell"].device))

    def __repr__(self) -> str:
        return f"<{self._label} {self.dtype} {list(self.shape)} {self.aggregation} {self.synchronization}>"

    @property
    def device(self) -> torch.device:
        return self._cell.device

    @property
    def placement(self) -> str:
        return self._cell.placement

    @eager
    def read(self) -> Tensor:
        """A copy of the value. For an "on_read" variable every replica must make the call."""
        value = self._cell.read()
        return self._combined(value, self.aggregation, "read") if self.synchronization == "on_read" else value

    @eager
    def assign(self, value: Any) -> Tensor:
        """Replace the value by the first replica's, and return it."""
        return self._cell.write(self._agreed(self._conform(value), "only_first", "assign"))

    @eager
    def assign_add(self, amount: Any) -> Tensor:
        """Add the replicas' amounts, combined by `aggregation`, and return the new value."""
        return self._cell.add(self._agreed(self._conform(amount), self.aggregation, "assign_add"))

    @eager
    def assign_sub(self, amount: Any) -> Tensor:
        """Subtract the replicas' amounts, combined by `aggregation`, and return the new value."""
        return self._cell.add(-self._agreed(self._conform(amount), self.aggregation, "assign_sub"))

    def _update(self, function: Callable[[Tensor], Any]) -> Tensor:
        def agreed(value: Tensor) -> Tensor:
            new = self._conform(function(value))
            return new if self.synchronization == "on_read" else self._combined(new, "only_first", "update")

        return self._cell.update(agreed)

    def _conform(self, value: Any) -> Tensor:
        tensor = _as_tensor(value, torch.float64)
        if not torch.can_cast(tensor.dtype, self.dtype):
            raise TypeError(
                f"{self._label} holds {self.dtype}, which would cut {tensor.dtype} short. "
                "Start it from a float, such as 0.0, or convert the amount."
            )
        try:
            tensor = tensor.expand(self.shape)
        except RuntimeError:
            raise ValueError(
                f"{self._label} has shape {list(self.shape)}, but was given {list(tensor.shape)}."
            ) from None
        return gpu.to_device(
            tensor.to(self.dtype), self.device if self._strategy is None else self._strategy.device
        )

    def _agreed(self, amount: Tensor, aggregation: str, action: str) -> Tensor:
        """What this replica's cell gets of one update."""
        once = context.in_cross_replica_context()
        if self.synchronization == "on_write":
            return self._combined(amount, "only_first" if once else aggregation, action)
        if once and self.aggregation == "sum" and self._strategy is not None and self._strategy._team.rank:
            return torch.zeros_like(amount)  # `read` adds the replicas up, and must see it once
        return amount

    def _combined(self, amount: Tensor, aggregation: str, action: str) -> Tensor:
        if self._strategy is None:
            return amount
        return self._strategy._combine(amount, aggregation, f"{self._label}.{action}", action != "read")
