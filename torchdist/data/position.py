"""How far a loop has got through its loader, in terms that do not depend on the number of replicas."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torchdist import trees
from torchdist.data.reader import Workers

_LOOK_AHEAD = 64  # batches that a loop may fetch before it trains on them


@dataclass(eq=False)
class Progress:
    """One pass, with what it takes to start that pass again."""

    at_start: Any  # the generators at `iter`
    workers: Workers
    launched: bool
    at_first: Any = None  # and at the first `next`
    batches: int = 0  # global ones
    in_epochs: bool = False
    samplers: Any = ()  # what they had changed in themselves by `iter`
    resumed_at: int = 0  # batches
    peeks: int = 0  # passes that were begun just before it, and dropped
    chiefs: dict[str, Any] | None = None  # its latest bookmark in this pass, where the ranks keep a copy
    heard_at: int = 0  # batches, when the chief's generators were last heard of
    recent: deque[tuple[int, list["weakref.ref[Tensor]"]]] = field(default_factory=deque)

    def remember(self, batch: Any) -> None:
        self.recent.append((self.batches, [weakref.ref(tensor) for tensor in trees.tensors(batch)]))
        if len(self.recent) > _LOOK_AHEAD:
            self.recent.popleft()

    def up_to(self, tensor: Tensor | None) -> int | None:
        """The batches up to the one that this tensor came in."""
        wanted = [] if tensor is None else [id(each) for each in (tensor, tensor._base) if each is not None]
        for batches, references in reversed(self.recent):
            if any(id(reference()) in wanted for reference in references):
                return batches
        return None


class Place(NamedTuple):
    """How far the loop has trained. Between passes it has no `progress`."""

    progress: Progress | None
    epoch: int
    batches: int
    drawn: int
    in_epochs: bool

    def fields(self) -> dict[str, Any]:
        """As a bookmark has them."""
        return dict(zip(self._fields[1:], self[1:], strict=True))


class Position:
    """A loader's epoch, its passes under way, and where it is to resume."""

    def __init__(self) -> None:
        self.epoch = self.first_epoch = 0
        self.in_epochs = False
        self.passed = False  # a pass of this epoch is over
        self.tracked = False  # by a checkpointer
        self.under_way: list[Progress] = []
        self.ended: Progress | None = None
        self.bookmark: dict[str, Any] | None = None  # where to resume, until the loop has trained again
        self.peeks = self.loops = 0

    def abandon(self) -> None:
        """Forget the loop that was under way. Its generators may be collected at any later time."""
        self.under_way, self.ended, self.in_epochs, self.passed = [], None, False, False
        self.loops += 1

    def expect_new_loop(self) -> None:
        """An earlier loop has ended, and `epochs` will start again. Bookmarks must say so from now on."""
        if self.bookmark is None and not self.under_way and not self.in_epochs:
            self.epoch, self.passed, self.ended = self.first_epoch, False, None

    def begin(self, progress: Progress) -> None:
        progress.in_epochs, progress.peeks = self.in_epochs, self.peeks
        self.peeks += 1
        self.under_way.append(progress)

    def end(self, progress: Progress, exhausted: bool) -> None:
        if progress not in self.under_way:
            return
        # Passes that are left over from peeks end with the one that ran out.
        self.under_way = [] if exhausted else [each for each in self.under_way if each is not progress]
        if exhausted or (progress.batches > 1 and self.bookmark is None):
            self.passed, self.ended, self.peeks = True, progress, 0

    def bookmark_for_new_pass(self) -> dict[str, Any] | None:
        """A peek must not use up the resumed pass, nor find it empty."""
        mark = self.bookmark
        if mark is None or (mark["in_epochs"] and not self.in_epochs):
            return None
        return None if mark["batches"] == mark["length"] and self.peeks < mark["peeks"] else mark


class Epochs(Sequence[int]):
    """A range that notes in the position which epoch is under way."""

    def __init__(self, stop: int, position: Position, on_resuming: Callable[[], None]) -> None:
        self._stop, self._position, self._on_resuming = stop, position, on_resuming

    @property
    def _epochs(self) -> range:
        return range(self._position.first_epoch, self._stop)

    def __repr__(self) -> str:
        return repr(self._epochs)

    def __eq__(self, other: object) -> bool:
        return self._epochs == (other._epochs if isinstance(other, Epochs) else other)

    def __len__(self) -> int:
        return len(self._epochs)

    def __getitem__(self, index: Any) -> Any:
        return self._epochs[index]

    def __iter__(self) -> Iterator[int]:
        position, loop = self._position, self._position.loops
        try:
            for epoch in self._epochs:
                position.epoch, position.in_epochs, position.passed, position.peeks = epoch, True, False, 0
                if position.bookmark is not None:
                    self._on_resuming()
                yield epoch
                position.passed = True
        finally:
            position.in_epochs &= position.loops != loop
