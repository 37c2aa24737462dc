"""`td.Checkpointer`: when to save, what to restore, and how all ranks agree on both."""

import contextlib
import functools
import logging
import numbers
import os
import secrets
import signal
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from torchdist import activity, context
from torchdist.callsite import warn
from torchdist.checkpoint import access, choosing, folder, items, manifest, preemption
from torchdist.checkpoint.folder import Entry, Folder
from torchdist.checkpoint.frozen import FrozenFiles
from torchdist.checkpoint.manifest import Checkpoint
from torchdist.checkpoint.reading import Damaged
from torchdist.checkpoint.saving import Save
from torchdist.checkpoint.shares import Share
from torchdist.checkpoint.storage import storage_at
from torchdist.checkpoint.tensorfile import Stage
from torchdist.checkpoint.training import Training, default_timeout
from torchdist.checkpoint.writing import Writer
from torchdist.collectives.relayed import Alone
from torchdist.eager import eager
from torchdist.errors import CheckpointError, CheckpointMismatchError, quote

T = TypeVar("T")

_LONGEST_ACCUMULATION = 1024  # calls of step()
_PATIENCE = 0.8  # of `timeout`, so that stalled storage is named before the rank that waits for it
_SIGNALLED, _FAILED = 1, 2  # flags
_FAULTS: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (Damaged, CheckpointMismatchError, CheckpointError)
}

logger = logging.getLogger("torchdist")

_latest_to_save: "weakref.WeakValueDictionary[str, Checkpointer]" = weakref.WeakValueDictionary()


def _count(value: Any, name: str) -> int | None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1
    ):
        raise ValueError(f"{name} must be a whole number, at least 1, or None; not {value!r}.")
    return None if value is None else int(value)


class Checkpointer:
    """Saves a run in the background, and restores it on any number of replicas. Every rank makes every call.

        checkpointer = td.Checkpointer("runs/a", model=model, optimizer=optimizer, loader=loader, every=100)
        checkpointer.restore()  # and after each optimizer.step(), checkpointer.step()

    Args:
        directory: One that all hosts share, or an fsspec URL such as "s3://bucket/run".
        every: How many calls of `step()` come between saves.
        keep: How many of the newest unnamed checkpoints stay. None keeps all.
        objects: Variables, loaders, dicts of plain values, and whatever has a `state_dict` to load.

    Raises TypeError for any other object. Its methods raise `CheckpointError` if a save has failed, another
    job is writing there, or what is stored is damaged or does not match.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | None = None,
        keep: int | None = 3,
        **objects: Any,
    ) -> None:
        self._folder = Folder(storage_at(directory, default_timeout()))
        self._place = self._folder.storage.identity()
        self._every, self._writer = _count(every, "every"), Writer(self._folder, _count(keep, "keep"))
        self._items = items.items_for(objects)
        self._loaders = [item.held for item in self._items if isinstance(item, items.LoaderItem)]
        for item in self._items:
            if isinstance(item, items.ModelItem):
                preemption.watchers[item.held] = weakref.WeakMethod(self.watch)
        self.steps = 0
        self._stage, self._frozen, self._watch = Stage(), FrozenFiles(), preemption.Watch()
        self._saving: Save | None = None
        self._is_probed = self._has_claimed = self._due = self._stopping = False
        self._put_off: list[Any] = []  # the count of updates at each step() that a save has waited

    @functools.cached_property
    def _training(self) -> Training:
        """Found at the first use, since the strategy may be made after the checkpointer."""
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        training = context.find(Training) or Training(Alone(), device, default_timeout())
        self._folder.storage.patience = _PATIENCE * training.timeout
        return training

    def _together(self, call: str, work: Callable[[], T]) -> T:
        """Do it on every rank. If it fails on one, all raise."""
        comm, fault = self._training.comm, None
        try:
            result = work()
        except CheckpointError as error:
            fault = [type(error).__name__, str(error)]
        except OSError as error:
            advice = "Check that it exists and answers, and this host's rights or credentials."
            fault = [
                "CheckpointError",
                f"Rank {comm.rank} cannot use {self._folder} ({quote(error)}). {advice}",
            ]
        for kind, message in filter(None, comm.gather_values(fault, call)):
            raise _FAULTS[kind](message)
        return result

    def _by_chief(self, call: str, work: Callable[[], Any]) -> Any:
        comm = self._training.comm
        return comm.broadcast_value(self._together(call, work if comm.rank == 0 else lambda: None), call)

    def _probe(self, call: str) -> str | None:
        """Why the directory cannot be written, if so."""
        together, training = functools.partial(self._together, call), self._training
        refusal = access.probe(self._folder.storage, training.comm, call, together, training.writes)
        self._is_probed = refusal is None
        return (
            refusal
            and f"{refusal[0].upper()}{refusal[1:]}. Check that it exists, and the rights or credentials."
        )

    # Restoring

    @eager
    @activity.shown_as("checkpointer.restore", activity.SAVING)
    def restore(self, name: str | None = None, *, step: int | None = None) -> bool:
        """Load the newest whole checkpoint, or the one with that name or of that step.

        Returns False, and says so, if there is none. Raises `CheckpointError` if `step` is not among those
        kept, or if the directory cannot be used.
        """
        choosing.check(name, step)
        self.wait()
        with self._training.restoring():
            return self._restore(name, step)

    def _restore(self, name: str | None, step: int | None) -> bool:
        call, refusal = "checkpointer.restore()", self._probe("checkpointer.restore()")

        def listing() -> list[Entry]:
            return [
                Entry(*each) for each in self._by_chief(call, lambda: list(map(list, self._folder.entries())))
            ]

        found, is_chief = listing(), self._training.comm.rank == 0
        if refusal and (self._every is not None or not found):
            raise CheckpointError(refusal)
        if refusal and is_chief:
            warn(f"{refusal} This job can restore from it, but not save.")
        # A named one is often saved in the middle of the code that ends an epoch, so it is the last resort.
        while chosen := sorted(choosing.matching(found, name, step), key=lambda each: bool(each.name)):
            try:
                load = functools.partial(self._load, found, set())
                self._folder.first_whole(self._by_preference(chosen), load, report=is_chief)
                return True
            except CheckpointError:
                if found == (found := listing()):  # or else the job that writes here has rotated them
                    raise
        self._by_chief(call, lambda: choosing.report_fresh_start(self._folder, found, name, step))
        if not found:
            self._writer.seen = set()
        return False

    def _by_preference(self, chosen: list[Entry]) -> Iterator[Entry]:
        """Should the first be damaged, those that the run has gone back past come last."""
        yield chosen[0]
        abandoned = self._by_chief("checkpointer.restore()", lambda: self._folder.abandoned(chosen))
        yield from sorted(chosen[1:], key=lambda each: each.serial in abandoned)

    def _load(self, found: list[Entry], damaged: set[Entry], entry: Entry) -> None:
        call, training = "checkpointer.restore()", self._training

        def verified() -> Checkpoint:
            checkpoint = self._folder.open(entry)
            checkpoint.verify(training.comm.rank, training.comm.size)
            return checkpoint

        def load() -> None:
            for item, state in zip(self._items, stored, strict=True):
                item.load(training, state)

        try:
            checkpoint = self._together(call, verified)
            stored = self._together(call, lambda: [self._fetch(checkpoint, item) for item in self._items])
            self._together(call, load)
        except Damaged:
            damaged.add(entry)
            raise
        self.steps, self._due = checkpoint.manifest["steps"], False
        if training.comm.rank == 0:
            logger.info("Restored step %d from %s", self.steps, checkpoint.path)
        self._frozen.learn(checkpoint.manifest)
        self._writer.go_on_from(entry, found, checkpoint.manifest.get("abandoned", []), damaged)

    def _fetch(self, checkpoint: Checkpoint, item: items.Item) -> Any:
        comm, kind = self._training.comm, checkpoint.kind(item.name)
        fault: str | None
        if kind == item.kind:
            try:
                stored = item.fetch(
                    checkpoint,
                    items.Seat(self._training.first_rank + comm.rank, comm.size, self._training.replica_size),
                )
                if (fault := item.fault(stored)) is None:
                    return stored
            except items.Unfit as unfit:
                fault = str(unfit)
        elif kind is None:
            held = [name for name in checkpoint.manifest["items"] if name[0] != "."]
            fault = f"the checkpoint holds only {', '.join(held) or 'the generators'}"
        else:
            fault = f"it is of the kind {kind!r} in the checkpoint but {item.kind!r} here"
        raise CheckpointMismatchError(
            f"{item.name} does not match {checkpoint.path}: {fault}. Nothing was changed. Build it as it "
            "was, leave it out of the Checkpointer, or use another directory."
        )

    # Saving

    def _claim(self, call: str) -> None:
        """Make this job the directory's only writer."""
        if not self._is_probed and (refusal := self._probe(call)):
            raise CheckpointError(refusal)
        while not self._by_chief(call, self._writer.claim):
            time.sleep(0.25)
        if not self._has_claimed:
            self._has_claimed = True
            self._training.before_closing.insert(0, self._writer.release)

    @eager
    @activity.shown_as("checkpointer.save", activity.SAVING)
    def save(self, name: str | None = None) -> None:
        """Copy the state, and write it in the background. A named checkpoint is never rotated away."""
        folder.check_name(name)
        self.wait()
        training, comm = self._training, self._training.comm
        if not training.writes:
            return
        if (other := _latest_to_save.get(self._place)) is not None and other._training is training:
            other.wait()  # or this save would clear away that one, as left over from a crash
        _latest_to_save[self._place] = self
        training.before_saving()
        states = {item.name: (item.kind, item.state(training)) for item in self._items}
        training.confirm([item.held for item in self._items])
        share = Share(states, items.frozen_paths(self._items), comm)
        self._claim(call := f"checkpointer.save({name!r}) at step {self.steps}")
        fields, present, topic = self._by_chief(
            call,
            lambda: [
                list(self._writer.begin(self.steps, name)),
                self._writer.frozen_files(),
                secrets.token_hex(8),
            ],
        )
        saving = Save(self._folder, entry := Entry(*fields), topic, comm, self._writer)
        try:
            saving.start(*self._copy(share, entry, present))
        except BaseException as error:
            saving.give_up(error)
            raise
        self._saving = saving
        training.before_closing.append(saving.finish_alone)

    def _copy(
        self, share: Share, entry: Entry, present: list[str] | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The contents of this rank's files, and its receipt for them."""
        rank = self._training.comm.rank
        if present is not None:
            self._frozen.keep_only(present)
        fresh, earlier = share.take_frozen(
            self._frozen, frozen_file := manifest.frozen_file_name(entry.serial, rank)
        )
        files = {manifest.file_name(rank): self._stage.fill(share.tensors)}
        if fresh:
            files[frozen_file] = Stage().fill(fresh)
        facts = {
            "steps": entry.steps,
            "name": entry.name,
            "tensor_parallel": self._training.replica_size,
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        }
        return files, {"facts": facts, "items": share.items, "tensors": share.index, "files": earlier}

    @eager
    @activity.shown_as("checkpointer.wait", activity.SAVING)
    def wait(self) -> None:
        """Return once the latest save is safely stored, or raise why it failed."""
        saving, self._saving = self._saving, None
        if saving is None:
            return
        with contextlib.suppress(ValueError):
            self._training.before_closing.remove(saving.finish_alone)
        if self._training.comm.refusal:
            self._saving = saving
            saving.finish_alone()
            return
        try:
            saving.finish()
        except BaseException:
            self._stage = Stage()  # a stalled write may still be reading the old one
            self._frozen = FrozenFiles()
            raise
        self._frozen.learn(saving.receipt)

    @eager
    def step(self) -> None:
        """Count a step. Save if it is time, and after a signal inside `watch()`, save and exit."""
        self._training.comm.check_allowed("checkpointer.step()")
        for loader in self._loaders:
            loader.move_on()
        self.steps += 1
        self._due |= self._every is not None and self.steps % self._every == 0
        self._hear_news("checkpointer.step()")
        if not self._has_claimed and self._training.writes and (self._every or self._watch.depth):
            self._claim("checkpointer.step()")  # now, so that a second job is refused before it has trained
        if (self._due or self._stopping) and not self._is_accumulating():
            self._due = False
            self.save()
            self._leave_if_stopping()

    def _hear_news(self, call: str) -> None:
        """One call tells every rank of a signal or a failed write on any."""
        has_failed = self._saving is not None and self._saving.fault is not None
        news = self._training.comm.agree(call, _SIGNALLED * self._watch.signalled | _FAILED * has_failed)
        self._stopping |= bool(news & _SIGNALLED)
        if news & _FAILED:
            self.wait()

    def _is_accumulating(self) -> bool:
        """Gradients are not saved, so a save waits for the update that uses them."""
        updates, waiting = self._training.updates()
        if waiting and self._put_off[-1:] in ([], [updates]) and len(self._put_off) < _LONGEST_ACCUMULATION:
            self._put_off.append(updates)
            return True
        if waiting:
            warn(
                "checkpointer.step() always comes between a backward pass and its optimizer.step(), so those "
                "gradients are lost on resuming. Call it after optimizer.step()."
            )
        self._put_off = []
        return False

    def _leave_if_stopping(self) -> None:
        if self._stopping:
            self._stopping = False
            self.wait()
            if self._training.writes and self._training.comm.rank == 0:
                print(
                    f"torchdist: signalled, so saved step {self.steps} in {self._folder}",
                    file=sys.stderr,
                )
            raise SystemExit(preemption.EXIT_CODE)

    @contextlib.contextmanager
    def watch(self, signals: preemption.Signals = signal.SIGTERM) -> Iterator["Checkpointer"]:
        """Inside, a signal to any rank makes all save at the next `step()`, and exit with code 75."""
        with self._watch.catching(preemption.parse(signals)):
            yield self
            if self._watch.depth == 1 and not self._training.comm.refusal:
                self._hear_news("the end of checkpointer.watch()")
                if self._stopping or self._due:
                    self._due = False
                    self.save()
                self._leave_if_stopping()
                self.wait()
