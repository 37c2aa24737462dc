"""The passes over one distributed loader, and how to take one up again from a checkpoint."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torchdist import activity, randomness
from torchdist.callsite import user_line, warn
from torchdist.data import agreement, batches, sources, states
from torchdist.data.distributor import Distributor
from torchdist.data.position import Place, Position, Progress
from torchdist.data.reader import Reader
from torchdist.data.slices import Pass, Slice
from torchdist.errors import CheckpointMismatchError

_END = object()


class Feed:
    """Does the work of one `DistributedLoader`."""

    def __init__(self, loader: Any, sharded: bool, distributor: Distributor) -> None:
        self.loader, self.position = loader, Position()
        self.sharded, self._distributor, self._device = sharded, distributor, distributor.device
        self._comm, self._tracker, self._seed_ranks = distributor.comm, distributor.tracker, distributor.seeds
        # A DataLoader pins each batch from a worker anew. With none it may pass on a reused buffer.
        is_fresh = getattr(loader, "pin_memory", False) is True and bool(getattr(loader, "num_workers", 0))
        self._send = functools.partial(distributor.send, is_fresh=is_fresh)
        self._nominal_rows = size if isinstance(size := getattr(loader, "batch_size", 0), int) else 0
        self._slice: Slice | None = None
        self._whole_batch: list[Any] = [()]  # the latest, where batches are not cut
        self._drawn = 0  # over all passes, which is the place in an iterator that never starts again
        self._opened: sources.Source | None = None
        self._samplers: states.SamplerStates | None = None  # once a checkpointer has this loader
        self._name, self._knows_position = "", False
        self._ran_out = False  # whether the latest pass reached its end
        self._may_be_spent = False  # whether the stream has been given a state from between two passes
        self._origin: states.Origin | None = None
        self.on_milestone: Callable[[Feed], None] | None = None  # after a pass's first batch, and at its end
        self.passes = 0  # begun
        if not self._comm.refusal:
            self._open()

    def _open(self) -> sources.Source:
        self._opened = self._distributor.open(self.loader, self.sharded)
        self._distributor.feeds[self] = None
        self._name = f"loader {next(self._distributor.numbers)}"
        self._opened.call = f"next(loader) on {self._name}"
        return self._opened

    def track(self) -> None:
        """From now on, keep what a checkpoint needs."""
        self.position.tracked = True
        self._samplers = self._samplers or states.SamplerStates(Reader(self.loader).samplers())
        if self._comm.is_elastic and self._origin is None:
            self._origin = states.Origin(self._samplers, Reader(self.loader).stateful())

    def _sampler_states(self) -> list[dict[str, Any]]:
        return [] if self._samplers is None else self._samplers.capture()

    @property
    def _source(self) -> sources.Source:
        return self._opened or self._open()

    def __len__(self) -> int:
        lengths = [agreement.length_of(self.loader)]
        if isinstance(self._opened, sources.Sharded) and not self._comm.is_alone:
            lengths = self._opened.lengths
        if None in lengths:
            raise TypeError("This loader has no length, because the iterable that it was made from has none.")
        return max(length or 0 for length in lengths)

    def local_rows(self) -> int:
        if self._slice is None or self._comm.refusal:
            return batches.guess_rows(self._source.bags.marked(self._whole_batch[0]))
        self._slice.rows_seen = True
        return self._slice.rows

    def offset(self) -> int:
        return 0 if self._slice is None or self._comm.refusal or not self._slice.rows else self._slice.offset

    def batches_yielded(self) -> int:
        position, self._knows_position = self.position, True
        if position.under_way:
            return position.under_way[-1].batches
        if position.bookmark is not None:
            return int(position.bookmark["batches"])
        return position.ended.batches if position.passed and position.ended is not None else 0

    def note_length_asked(self) -> None:
        progress = self.position.under_way[-1] if self.position.under_way else None
        if progress is not None and 0 < progress.resumed_at < progress.batches and not self._knows_position:
            self._tracker.warn_once(
                "position",
                f"This pass was resumed after {progress.resumed_at} batches, so enumerate(loader) counts "
                "from 0 and never reaches len(loader). If the loop compares them, use loader.position, "
                "which counts the batches before the resume too.",
            )

    # Passes

    def start(self) -> Iterator[Any]:
        if self._comm.refusal:
            return self._alone(iter(self.loader))
        current = self._tracker.begin(self, user_line()) if self._comm.is_plural else None
        return self._run(current, *self._begin())

    def _alone(self, loaded: Iterator[Any]) -> Iterator[Any]:
        latest = self._whole_batch
        for latest[0] in loaded:
            yield self._send(latest[0])

    def _draws(self) -> dict[str, Any]:
        return randomness.capture(self._source.generators(), self._device)

    def _set_draws(self, state: dict[str, Any]) -> None:
        randomness.restore(state, self._source.generators(), self._device)
        self._seed_ranks()  # a rank that is new to the run was given the chief's

    def _begin(self) -> tuple[Iterator[Any], Progress, Any]:
        """The batches of a new pass, its progress, and the bookmark that it has dealt with."""
        self._seed_ranks()
        self._distributor.begin_pass(self._source.generators())
        position, reader = self.position, self._source.reader
        if (mark := position.bookmark_for_new_pass()) is not None:
            stream, progress = self._resume(mark)
        else:
            progress = Progress(
                self._draws(), dict(reader.workers), reader.launched, samplers=self._sampler_states()
            )
            stream = self._start_source()
        position.begin(progress)
        self.passes += 1
        return stream, progress, position.bookmark

    def _start_source(self) -> Iterator[Any]:
        may_be_spent, self._may_be_spent, self._ran_out = self._may_be_spent, False, False
        stream = self._source.start()
        return self._again_if_empty(stream) if may_be_spent else stream

    def _again_if_empty(self, stream: Iterator[Any]) -> Iterator[Any]:
        """A state from between two passes may mean the end of the last one, or the start of the next."""
        if box := list(itertools.islice(stream, 1)):
            yield box.pop()
        else:
            stream = self._source.start()
        yield from stream

    def _run(
        self, current: Pass | None, stream: Iterator[Any], progress: Progress, mark: Any
    ) -> Iterator[Any]:
        position, exhausted = self.position, False
        try:
            while True:
                if position.bookmark is not None and position.bookmark is not mark:  # restored since `iter`
                    position.end(progress, False)
                    stream, progress, mark = self._begin()
                if progress.at_first is None:
                    progress.at_first = self._draws()
                # No name here may hold a batch: whether the loop still holds one tells if it looks ahead.
                if not (box := self._next(stream, current, progress)):
                    break
                yield box.pop()
            exhausted = self._ran_out = True
        finally:
            self._tracker.named = None
            if exhausted and position.bookmark and position.in_epochs >= position.bookmark["in_epochs"]:
                position.bookmark = None
            position.end(progress, exhausted)
            if current is not None:
                self._tracker.end(current, exhausted)
        if self.on_milestone is not None:
            self.on_milestone(self)

    @activity.shown_as("next(loader)", activity.LOADING)
    def _next(self, stream: Iterator[Any], current: Pass | None, progress: Progress) -> list[Any]:
        if current is not None:
            self._comm.check_allowed("A pass that began outside local()")
            self._seed_ranks()
        loaded: Any = next(stream, _END)
        if progress.batches == progress.resumed_at > 0:
            states.forget_loaded_state(self._source.reader.stateful())
        if loaded is _END:
            return []
        if current is None:
            self._whole_batch[0] = loaded
            activity.current.rows += self._nominal_rows
            batch = self._send(loaded)
        else:
            batch, self._slice = self._send(loaded[0]), loaded[1]
            activity.current.rows += loaded[1].rows
            self._slice.name = f"batch {progress.batches + 1} of {self._name}"
            self._tracker.advance(current, loaded[1], batch)
        progress.batches += 1
        self._drawn += 1
        if self.position.tracked:
            progress.remember(batch)
            if self.on_milestone is not None and progress.batches == progress.resumed_at + 1:
                self.on_milestone(self)
        return [batch]

    # For the checkpointer

    def _describe(self) -> dict[str, Any]:
        """What must stay the same for a place in a pass to mean the same rows."""
        return {
            "length": agreement.length_of(self),
            "batch_size": getattr(self.loader, "batch_size", None),
            "streams": self._comm.size if self.sharded else 1,
        }

    def generators(self) -> list[Any]:
        return self._source.generators()

    @property
    def has_stateful_stream(self) -> bool:
        return self._source.reader.stateful() is not None

    def place(self) -> Place:
        """The part of a bookmark that is the same on every rank. It is cheap enough for every step."""
        position = self.position
        progress = position.under_way[-1] if position.under_way else None
        named = None if self._tracker.named is None else self._tracker.named()
        if progress is None and position.ended is not None and position.ended.up_to(named):
            progress = position.ended  # a loop that looks ahead is still at work on its last batches
        if progress is None:
            return Place(None, position.epoch + position.passed, 0, self._drawn, position.in_epochs)
        used = (named is not None and progress.up_to(named)) or progress.batches
        return Place(
            progress, position.epoch, used, self._drawn - (progress.batches - used), progress.in_epochs
        )

    def bookmark(self) -> dict[str, Any]:
        """Until the loop has moved, it is the one that was restored."""
        return self.position.bookmark or self.mark_here()

    def mark_here(self) -> dict[str, Any]:
        reader, place, now = self._source.reader, self.place(), self._draws()
        progress = place.progress or Progress(
            now, reader.workers, reader.launched, samplers=self._sampler_states()
        )
        used = place.batches
        # A stream's own state would also count the batches that a loop has fetched ahead.
        is_in_step = used == progress.batches and (used > 0 or self._ran_out)
        stream = reader.stateful() if self._source.reads and is_in_step else None
        return {
            **self._describe(),
            "stream": None if stream is None else states.stream_state(stream, between_passes=not used),
            "is_dry": stream is not None and used > 0 and reader.has_run_dry,
            **{key: getattr(progress, key) for key in ("samplers", "at_start", "launched", "peeks")},
            **place.fields(),
            "at_first": progress.at_first,
            "now": now,
            "workers_at_start": progress.workers,
            "workers_now": reader.workers,
            "workers": [self._comm.size, reader.num_workers],
        }

    def moved_on(self, chiefs: dict[str, Any], place: Place | None, heard_at: int) -> dict[str, Any]:
        """The chief's earlier bookmark, brought up to a place. The generators are its own at `heard_at`."""
        mark = {**chiefs, "stream": None} if self.sharded else chiefs
        if place is None:
            return mark
        mark = {**mark, **place.fields(), "now": self._draws()}
        if place.progress is None:
            return {**mark, "at_start": mark["now"], "at_first": None}
        stream_at = chiefs.get("stream_at", chiefs["batches"])
        return {**mark, "stream_at": stream_at, "now_at": max(heard_at, stream_at)}

    def abandon(self) -> None:
        """Before going back to a bookmark in a process that has read beyond it."""
        self.position.abandon()
        self._ran_out = False
        if self._origin is not None:
            self._origin.go_back()

    def go_to(self, mark: dict[str, Any]) -> None:
        changed = [key for key, value in self._describe().items() if mark[key] != value]
        if changed and mark["batches"]:
            what = {"streams": "number of sharded streams"}.get(changed[0], changed[0])
            warn(
                f"The loader's {what} was {mark[changed[0]]} and is now {self._describe()[changed[0]]}, so "
                f"its place in epoch {mark['epoch']} is unknown. That epoch starts again, and repeats some "
                "rows."
            )
            mark = {
                **mark,
                **self._describe(),
                "batches": 0,
                "at_first": None,
                "at_start": mark["now"],
                "stream": None,
            }
        if mark["workers"] != [self._comm.size, self._source.reader.num_workers]:
            mark = {**mark, "workers_at_start": {}, "workers_now": {}}
        position = self.position
        position.bookmark, position.passed, position.peeks = mark, False, 0
        position.epoch = position.first_epoch = mark["epoch"]
        if mark["at_first"] is None:  # now, since the script may go on to call set_epoch
            self._restore_samplers(mark)
            if (stream := self._source.reader.stateful()) is not None and not changed:
                self._may_be_spent = True
                if mark.get("stream") is not None and self._source.reads:
                    stream.load_state_dict(copy.deepcopy(mark["stream"]))

    def _restore_samplers(self, mark: dict[str, Any]) -> None:
        if self._samplers is not None:
            self._samplers.restore(mark.get("samplers", []))

    def move_on(self) -> None:
        """The loop has trained, so a new pass is no longer the restored one."""
        position = self.position
        if position.bookmark is not None and not (position.under_way or position.passed):
            self._wind_reader(position.bookmark, 0)  # an idle loader, such as one for validation
        position.bookmark = None

    def _wind_reader(self, mark: dict[str, Any], batches: int) -> int:
        """Returns how many of the batches need not be read again."""
        if mark["at_first"] is not None:
            self._restore_samplers(mark)
        stream, state = self._source.reader.stateful(), mark.get("stream")
        if batches and stream is not None and self._source.all_agree(state is not None):
            if self._source.reads and mark.get("is_dry"):
                self._source.reader.resume_dry(stream, state)
            elif self._source.reads:
                stream.load_state_dict(copy.deepcopy(state))
            held_at: int = mark.get("stream_at", batches)
            self._drawn = mark["drawn"] - (mark["batches"] - held_at)
            return held_at
        return self._source.reader.wind_to(
            batches, mark["launched"], mark["workers_at_start"], mark["workers_now"]
        )

    def resume_between_passes(self) -> None:
        """The code above the inner loop then draws what it would have drawn."""
        mark = self.position.bookmark
        if mark is not None and mark["at_first"] is None and not isinstance(self.loader, Iterator):
            self._wind_reader(mark, 0)
            self._set_draws(mark["now"])
            self.position.bookmark = None

    def _pass_over(self, stream: Iterator[Any], count: int, mark: dict[str, Any]) -> None:
        for _ in range(count):
            if next(stream, _END) is _END:
                raise CheckpointMismatchError(
                    f"The checkpoint was made after {mark['batches']} batches of a pass, but the loader now "
                    "has fewer. Give it the same data, or restore without it."
                )
            self._drawn += 1

    def _resume(self, mark: dict[str, Any]) -> tuple[Iterator[Any], Progress]:
        """Start the pass as it was started, bring it to where it was, and only then restore the draws."""
        self._set_draws(mark["at_start"])
        now_at = min(mark.get("now_at", mark["batches"]), mark["batches"])
        skipped = self._wind_reader(mark, now_at)
        stream = self._start_source()
        if mark["at_first"] is not None:
            self._set_draws(mark["at_first"])
            self._source.reader.catch_up()
        once = isinstance(self.loader, Iterator)
        behind = mark["drawn"] - self._drawn if once else mark["batches"] - skipped
        since_now = min(mark["batches"] - now_at, behind)
        self._pass_over(stream, behind - since_now, mark)
        if mark["at_first"] is not None:
            self._set_draws(mark["now"])
        self._pass_over(stream, since_now, mark)
        return stream, Progress(
            mark["at_start"],
            mark["workers_at_start"],
            mark["launched"],
            mark["at_first"],
            mark["batches"],
            samplers=mark.get("samplers", []),
            resumed_at=mark["batches"],
        )
