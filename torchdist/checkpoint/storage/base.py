"""What checkpoints need of a file system. It is little: no renaming, no locks, no atomic writes."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from torchdist import clock

T = TypeVar("T")


class Contents:
    """A file's bytes, held in several pieces of memory. A slice of it is a copy."""

    def __init__(self, parts: Sequence[bytes | memoryview]) -> None:
        self._parts = [memoryview(part) for part in parts]
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        self.reads = 0  # shows that a write is making progress

    def __len__(self) -> int:
        return self._starts[-1]

    def views(self, start: int, stop: int) -> list[memoryview]:
        self.reads += 1
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        pairs = zip(self._parts[first:last], self._starts[first:last], strict=False)
        return [part[max(start - offset, 0) : stop - offset] for part, offset in pairs]

    def __getitem__(self, span: slice) -> bytes:
        return b"".join(self.views(*span.indices(len(self))[:2]))


class Storage(ABC):
    """A tree of files, named by relative paths. Every fault is an OSError, and a stall a TimeoutError."""

    is_remote: bool

    def __init__(self, shown: str, patience: float) -> None:
        """A call that makes no progress for `patience` seconds is given up."""
        self._shown, self.patience = shown, patience

    def __str__(self) -> str:
        """The location, without any credential."""
        return self._shown

    def patiently(self, work: Callable[[], T], progress: Callable[[], object] = lambda: None) -> T:
        """Do it, unless the storage stalls."""
        return clock.within(self.patience, work, progress)

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """Its files and folders, past any cache that can be got past. Empty if there is no such folder."""

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def read_into(self, path: str, offset: int, out: memoryview) -> None: ...

    @abstractmethod
    def scan(self, path: str, span: range, consume: Callable[[memoryview], object]) -> None:
        """Pass on the file's bytes from the span's start to its stop, in blocks as long as its step."""

    @abstractmethod
    def write(self, path: str, contents: Contents, durable: bool = True) -> None:
        """Make or replace a file, and the folders above it."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """A file, if it is there."""

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """A folder of files, if it is there."""

    def identity(self) -> str:
        """The same for every spelling of one place."""
        return self._shown

    def private_disk(self) -> str | None:
        """Names the directory if it is on a disk of this host's own. None if it may be a network's."""
        return None

    def note(self, path: str, text: str = "") -> None:
        """Write a small file that need not survive a power cut."""
        self.write(path, Contents([text.encode()]), durable=False)
