"""Every rank's copy of what only the chief knows: its generators, and how its samplers began each pass.

They decide which rows come next, so without them a new chief would shuffle anew in the middle of an epoch.
"""

from typing import Any, NamedTuple

from torchdist import randomness
from torchdist.collectives.communicator import Communicator
from torchdist.data.feed import Feed
from torchdist.data.position import Place

_CALL = "sharing the chief's place in the data"

Mark = dict[str, Any]
_News = tuple[dict[int, Any], dict[int, Mark]]  # by index: generators that have moved, and loaders' bookmarks


class Standing(NamedTuple):
    """The chief's part of one step's state, as far as this rank has heard."""

    draws: list[Any]
    loaders: list[tuple[Place | None, Mark | None, int]]  # no place while a restored bookmark still stands
    is_current: bool  # or else the generators are from a little earlier, and the batches since are run again

    @property
    def is_complete(self) -> bool:
        return all(mark is not None for _, mark, _ in self.loaders)


class Deputy:
    """Follows the chief. Nothing is sent in a step in which it has drawn no random number on the CPU."""

    def __init__(self, feeds: list[Feed], comm: Communicator) -> None:
        """All ranks make it together."""
        self._feeds, self._comm = feeds, comm
        self._generators = randomness.usable([each for feed in feeds for each in feed.generators()])
        self._glimpses: list[Any] = [None] * len(self._generators)
        self._draws: list[Any] = [None] * len(self._generators)
        self._idle: dict[int, tuple[int, Mark]] = {}  # bookmarks from between passes, and after how many
        self._streams = {index for index, feed in enumerate(feeds) if feed.has_stateful_stream}
        self._places: list[Place] = []
        self._news: _News | None = None
        self._share({index: feed.bookmark() for index, feed in enumerate(feeds) if comm.rank == 0}, True)
        for feed in feeds:
            feed.on_milestone = self._on_milestone

    def close(self) -> None:
        for feed in self._feeds:
            feed.on_milestone = None

    def _on_milestone(self, feed: Feed) -> None:
        self._share({self._feeds.index(feed): feed.mark_here()} if self._comm.rank == 0 else {})

    def _share(self, marks: dict[int, Mark], is_first: bool = False) -> None:
        self._places = [feed.place() for feed in self._feeds]
        news = self._compose(marks) if self._comm.rank == 0 else None
        self._take(self._comm.broadcast_value(news, _CALL), is_first)

    def _compose(self, marks: dict[int, Mark]) -> _News:
        glimpses, moved = list(map(randomness.glimpse, self._generators)), {}
        if glimpses != self._glimpses:
            pairs = enumerate(zip(glimpses, self._glimpses, strict=True))
            moved = {index: randomness.state_of(self._generators[index]) for index, (a, b) in pairs if a != b}
            self._glimpses = glimpses
        # The chief's loader workers have streams of their own, which no other rank's may repeat.
        return moved, {
            index: {**mark, "workers_at_start": {}, "workers_now": {}} for index, mark in marks.items()
        }

    def _take(self, news: _News | None, is_first: bool = False) -> None:
        moved, marks = news or ({}, {})
        if moved:
            self._draws = [moved.get(index, state) for index, state in enumerate(self._draws)]
        for index, mark in marks.items():
            feed, progress = self._feeds[index], self._places[index].progress
            if progress is None or (is_first and feed.position.bookmark is not None):
                self._idle[index] = feed.passes, mark
            else:
                progress.chiefs = mark
        for place in self._places:
            if place.progress is not None:
                place.progress.heard_at = place.batches

    def _is_stale(self, index: int, place: Place) -> bool:
        if place.progress is not None:
            return place.progress.chiefs is None or index in self._streams
        return index not in self._idle or self._idle[index][0] != self._feeds[index].passes

    def standing(self, is_current: bool) -> Standing:
        loaders: list[tuple[Place | None, Mark | None, int]] = []
        for index, place in enumerate(self._places):
            if self._feeds[index].position.bookmark is not None:
                loaders.append((None, self._idle[index][1], 0))
            elif place.progress is None:
                loaders.append((place, self._idle[index][1] if index in self._idle else None, 0))
            else:
                loaders.append((place, place.progress.chiefs, place.progress.heard_at))
        return Standing(self._draws, loaders, is_current)

    # At each step

    def look(self) -> bool:
        """Before the ranks meet. True on a chief that has news for the others."""
        self._places = places = [feed.place() for feed in self._feeds]
        if self._comm.rank != 0:
            return False
        stale = [index for index, place in enumerate(places) if self._is_stale(index, place)]
        self._news = news = self._compose({index: self._feeds[index].mark_here() for index in stale})
        self._take(news)
        return any(news)

    def hear(self, has_news: bool) -> None:
        """After they have."""
        news = self._comm.broadcast_value(self._news, _CALL) if has_news else None
        if self._comm.rank != 0:
            self._take(news)

    # After a loss

    def take_chiefs_place(self, standing: Standing) -> None:
        """Give this process the generators and the loaders' places that the chief had."""
        for generator, state in zip(self._generators, standing.draws, strict=True):
            randomness.set_state(generator, state)
        for feed, (place, mark, heard_at) in zip(self._feeds, standing.loaders, strict=True):
            assert mark is not None
            feed.go_to(feed.moved_on(mark, place, heard_at))
