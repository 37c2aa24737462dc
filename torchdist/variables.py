"""Tensors that the strategy keeps consistent: counters, metrics and hand-updated weights."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdist import context, gpu
from torchdist.collectives.communicator import Communicator
from torchdist.eager import eager
from torchdist.memory import undo

AGGREGATIONS = ("sum", "mean", "only_first")
SYNCHRONIZATIONS = ("on_write", "on_read")


class VariableStore(ABC):
    """Where a variable's value is kept. Every method is atomic, and returns a copy of the value."""

    device: torch.device
    placement = "local"

    @abstractmethod
    def update(self, function: Callable[[Tensor], Tensor]) -> Tensor: ...

    def read(self) -> Tensor:
        return self.update(lambda value: value)

    def as_int(self) -> int:
        """Without the way round a GPU that `read` may take."""
        return int(self.read())

    def write(self, value: Tensor) -> Tensor:
        return self.update(lambda _: value)

    def add(self, amount: Tensor) -> Tensor:
        return self.update(lambda value: value + amount)

    def restore(self, value: Tensor) -> None:
        """Take a checkpoint's value."""
        self.write(value.to(self.device))


class LocalVariableStore(VariableStore):
    """A value in this process."""

    def __init__(self, value: Tensor, device: torch.device) -> None:
        self.device = device
        self._value = value.to(device, copy=True)
        self._lock = threading.RLock()

    def update(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        with self._lock:
            before, self._value = self._value, function(self._value.clone()).clone()
            undo.on_undo(lambda: setattr(self, "_value", before))
            return self._value.clone()


class StepCounter(LocalVariableStore):
    """The store of `global_step`. It counts on the host, so that a step costs no tensor operation."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.zeros((), dtype=torch.int64, device="cpu"), torch.device("cpu"))
        self.device = device
        self.counted: Any = 0  # a number, or a tensor where only the device knows; only `Step` adds to it
        self._folded = 0

    def update(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        with self._lock:
            counted = int(self.counted)
            self._value, self._folded = self._value + (counted - self._folded), counted
            return super().update(lambda value: function(value.to(self.device)).cpu()).to(self.device)

    def as_int(self) -> int:
        return int(self._value) - self._folded + int(self.counted)

    def read(self) -> Tensor:
        with self._lock:
            value: Tensor = gpu.to_device(self._value - self._folded, self.device) + self.counted
            return value


class VariableHome:
    """Makes and combines one strategy's variables. In this base class every rank keeps a copy of each."""

    is_distributed = has_replica_context = True

    def __init__(self, comm: Communicator, device: torch.device, on_combining: Callable[[], None]) -> None:
        """`comm` has the replicas that step together."""
        self.comm = self.updating = comm  # the amounts of the `updating` replicas make one update
        self.device, self._on_combining = device, on_combining

    def make(self, value: Tensor, label: str) -> VariableStore:
        """A store that starts at the chief's value."""
        return LocalVariableStore(self.combine(value.to(self.device), "only_first", label, True), self.device)

    def combine(self, amount: Tensor, aggregation: str, label: str, is_update: bool) -> Tensor:
        comm = self.updating if is_update else self.comm
        if aggregation == "only_first":
            return amount if comm.size == 1 else comm.broadcast(amount, label)
        self._on_combining()
        return amount if comm.size == 1 else comm.all_reduce(amount, aggregation, label)

    def beside(self, store: VariableStore) -> contextlib.AbstractContextManager[None]:
        """Variables that are made inside are kept where that store is."""
        return contextlib.nullcontext()

    def step_store(self, counter: StepCounter) -> VariableStore:
        return counter

    def global_step(self, counter: StepCounter) -> "Variable":
        variable = Variable.__new__(Variable)
        variable._store = self.step_store(counter)
        like = torch.zeros((), dtype=torch.int64, device="cpu")
        variable._describe(like, "global_step", "only_first", "on_write", self)
        return variable

    def check(self, variable: object, call: str) -> "Variable":
        if not isinstance(variable, Variable):
            raise TypeError(f"{call} takes a td.Variable, not {type(variable).__name__}.")
        if variable._home is not self and self.is_distributed:
            raise ValueError(
                f"{call} was given a Variable of another strategy. Make it after get_strategy()."
            )
        return variable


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
    """A tensor that the strategy keeps consistent: a counter, a metric or a hand-updated weight.

        seen = td.Variable(0)
        seen.assign_add(len(x))  # every replica calls it, and gets the total

    Args:
        value: The first value. All replicas get the chief's, but with "on_read" each keeps its own.
        name: For messages.
        aggregation: How the replicas' amounts make one update: "sum", "mean" or "only_first".
        synchronization: With "on_read", updates stay on this replica, and `read()` combines them.

    An update raises ValueError for another shape, and TypeError for a dtype that would be cut short.
    """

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
        home = context.find(VariableHome)
        self._describe(initial, name, aggregation, synchronization, home)
        self._store: VariableStore
        if home is None or synchronization == "on_read":
            self._store = LocalVariableStore(initial, initial.device if home is None else home.device)
        else:
            self._store = home.make(initial, self._label)

    def _describe(
        self,
        like: Tensor,
        name: str | None,
        aggregation: str,
        synchronization: str,
        home: VariableHome | None,
    ) -> None:
        self.name, self.aggregation, self.synchronization = name, aggregation, synchronization
        self.dtype, self.shape = like.dtype, like.shape
        self._home = home
        self._label = "Variable" if name is None else f"Variable({str(name)[:100]!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy or a pickle holds this replica's value, and belongs to no strategy."""
        state = {key: value for key, value in vars(self).items() if key not in ("_home", "_store")}
        return state | {"_cell": self._store.read()}  # pickles hold the value under this key

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({key: value for key, value in state.items() if key not in ("_cell", "_strategy")})
        self._home, self._store = None, LocalVariableStore(state["_cell"], state["_cell"].device)

    def __repr__(self) -> str:
        return f"<{self._label} {self.dtype} {list(self.shape)} {self.aggregation} {self.synchronization}>"

    @property
    def device(self) -> torch.device:
        return self._store.device

    @property
    def placement(self) -> str:
        return self._store.placement

    @eager
    def read(self) -> Tensor:
        """A copy of the value. For an "on_read" variable every replica must make the call."""
        value = self._store.read()
        return self._combined(value, self.aggregation, "read") if self.synchronization == "on_read" else value

    @eager
    def assign(self, value: Any) -> Tensor:
        """Replace the value by the chief's, or with "on_read" by this replica's own, and return it."""
        return self._store.write(self._agreed(self._conform(value), "only_first", "assign"))

    @eager
    def assign_add(self, amount: Any) -> Tensor:
        """Add the replicas' amounts, combined by `aggregation`, and return the new value."""
        return self._store.add(self._agreed(self._conform(amount), self.aggregation, "assign_add"))

    @eager
    def assign_sub(self, amount: Any) -> Tensor:
        """Subtract the replicas' amounts, combined by `aggregation`, and return the new value."""
        return self._store.add(-self._agreed(self._conform(amount), self.aggregation, "assign_sub"))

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
        return gpu.to_device(tensor.to(self.dtype), self.device if self._home is None else self._home.device)

    def _agreed(self, amount: Tensor, aggregation: str, action: str) -> Tensor:
        """What this replica's store gets of one update."""
        once = context.in_cross_replica_context()
        if self.synchronization == "on_write":
            return self._combined(amount, "only_first" if once else aggregation, action)
        if once and self.aggregation == "sum" and self._home is not None and self._home.comm.rank:
            return torch.zeros_like(amount)  # `read` adds the replicas up, and must see it once
        return amount

    def _combined(self, amount: Tensor, aggregation: str, action: str) -> Tensor:
        if self._home is None:
            return amount
        return self._home.combine(amount, aggregation, f"{self._label}.{action}", action != "read")


def store_of(variable: Variable) -> VariableStore:
    return variable._store


def is_distributed(variable: object) -> bool:
    return isinstance(variable, Variable) and variable._home is not None and variable._home.is_distributed


def update(variable: Variable, function: Callable[[Tensor], Any]) -> Tensor:
    """Replace its value by the first replica's `function(value)`, atomically."""

    def agreed(value: Tensor) -> Tensor:
        new = variable._conform(function(value))
        return (
            new if variable.synchronization == "on_read" else variable._combined(new, "only_first", "update")
        )

    return variable._store.update(agreed)
