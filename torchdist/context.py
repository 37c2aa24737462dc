"""The current strategy, and how the layers beneath the strategies find its parts without knowing it."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_open: list[Any] = []
_parts: "weakref.WeakKeyDictionary[Any, tuple[object, ...]]" = weakref.WeakKeyDictionary()
# The strategy of the innermost scope or step, and whether that is a scope.
_entered: ContextVar[tuple[Any, bool]] = ContextVar("torchdist_scope", default=(None, False))


def current() -> Any:
    return _entered.get()[0] or (_open[-1] if _open else None)


def make_current(strategy: object) -> None:
    _open.append(strategy)


def forget(strategy: object) -> None:
    _open.remove(strategy)


def provide(strategy: object, *parts: object) -> None:
    _parts[strategy] = parts


def find(kind: type[T], strategy: object = None) -> T | None:
    """The part of that class that this strategy, or else the current one, has provided."""
    owner = current() if strategy is None else strategy
    if owner not in _parts:
        return None
    return next((each for each in _parts[owner] if isinstance(each, kind)), None)


def part(kind: type[T], strategy: object) -> T:
    """`find`, for a part that the strategy must have."""
    found = find(kind, strategy)
    assert found is not None
    return found


@contextlib.contextmanager
def entered(strategy: object, cross_replica: bool) -> Iterator[None]:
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
