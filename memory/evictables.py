"""Costly things that can be built again, and so may be unloaded when memory runs out."""

import gc
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_STILL_HELD = "which frees nothing while your code still holds its value (del it after the with block)"

_handles: "weakref.WeakSet[Evictable[Any]]" = weakref.WeakSet()
_clock = itertools.count()


class Evictable(Generic[T]):
    """`with handle as value:` loads it if need be, and keeps it until the block ends."""

    def __init__(self, load: Callable[[], T], name: str, unload: Callable[[], None] | None = None) -> None:
        self.name, self._load, self._unload = name, load, unload
        self._value: list[T] = []
        self._users, self._last_used = 0, next(_clock)
        self._lock = threading.RLock()
        _handles.add(self)

    def __repr__(self) -> str:
        return f"<evictable {self.name!r}, {'loaded' if self.loaded else 'unloaded'}>"

    @property
    def loaded(self) -> bool:
        return bool(self._value)

    def __enter__(self) -> T:
        with self._lock:
            self._value = self._value or [self._load()]
            self._users += 1
            return self._value[0]

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users, self._last_used = self._users - 1, next(_clock)

    def _evict(self) -> str | None:
        """What was done, or None if it is not idle."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self._users or not self._value:
                return None
            value, self._value = self._value, []
            if self._unload is not None:
                self._unload()
            is_shared = self._unload is None and sys.getrefcount(value[0]) > 2
            try:
                survivor: Callable[[], Any] = weakref.ref(value[0])
            except TypeError:
                survivor = lambda: True  # noqa: E731
            del value
            if is_shared:
                gc.collect()
        finally:
            self._lock.release()
        if is_shared and survivor() is not None:
            return f"unloaded {self.name!r}, {_STILL_HELD}"
        return f"unloaded {self.name!r}"


def evictable(load: Callable[[], T], *, name: str | None = None) -> Evictable[T]:
    """Return a handle to what `load()` builds, which may be unloaded while idle, and is then built again.

        with memory.evictable(build_cache, name="cache") as cache: ...

    Raises TypeError unless `load` is a function.
    """
    if not callable(load):
        raise TypeError(f"evictable takes a function that builds the value, not {type(load).__name__}.")
    return Evictable(load, str(name or getattr(load, "__name__", "evictable")))


def _idle() -> list[Evictable[Any]]:
    """Least recently used first."""
    return sorted(
        (each for each in list(_handles) if each.loaded and not each._users), key=lambda each: each._last_used
    )


def evict_idle() -> Iterator[str]:
    """Unloads one more at each `next`, and says what was done."""
    return filter(None, (handle._evict() for handle in _idle()))


def in_use() -> list[str]:
    return sorted(each.name for each in list(_handles) if each._users)
