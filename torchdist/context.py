"""The current strategy, as the layers beneath the strategies know it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor


class VariableStore(Protocol):
    """Where a variable's value is kept. Every method is atomic and returns a copy of the value."""

    device: torch.device
    placement: str

    def read(self) -> Tensor: ...
    def write(self, value: Tensor) -> Tensor: ...
    def add(self, amount: Tensor) -> Tensor: ...
    def update(self, function: Callable[[Tensor], Tensor]) -> Tensor: ...


class StrategyLike(Protocol):
    device: torch.device
    _team: Any  # a collectives.team.Communicator of the replicas that step together
    _distributes_variables: bool
    _has_replica_local_variables: bool
    _table_store: Any  # an embedding.shards.Store
    _keeper: Any  # a checkpoint.keeper.Keeper

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...

    def _make_cell(self, value: Tensor, label: str) -> VariableStore:
        """A cell that starts at the chief's value."""

    def _combine(self, amount: Tensor, aggregation: str, label: str, is_update: bool) -> Tensor:
        """The amounts of the replicas that step together, as one."""


_made: list[StrategyLike] = []
# The strategy of the innermost scope or step, and whether that is a scope.
_entered: ContextVar[tuple[StrategyLike | None, bool]] = ContextVar("torchdist_scope", default=(None, False))


def current() -> StrategyLike | None:
    return _entered.get()[0] or (_made[-1] if _made else None)


def make_current(strategy: StrategyLike) -> None:
    forget(strategy)
    _made.append(strategy)


def forget(strategy: StrategyLike) -> None:
    if strategy in _made:
        _made.remove(strategy)


@contextlib.contextmanager
def entered(strategy: StrategyLike, cross_replica: bool) -> Iterator[None]:
    token = _entered.set((strategy, cross_replica))
    try:
        yield
    finally:
        _entered.reset(token)


def has_strategy() -> bool:
    """Whether this process has an open strategy."""
    return current() is not None


def in_cross_replica_context() -> bool:
    """Whether this code is inside `strategy.scope()`, and not inside a `strategy.run` within it."""
    return _entered.get()[1]
