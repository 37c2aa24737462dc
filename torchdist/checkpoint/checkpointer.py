"""`td.Checkpointer`: when to save, what to restore, and how all ranks agree on both."""

import contextlib
import functools
import numbers
import os
import secrets
import signal
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from torchdist import context
from torchdist.callsite import warn
from torchdist.checkpoint import folder, items, preemption
from torchdist.checkpoint.folder import Entry, Folder
from torchdist.checkpoint.manifest import Checkpoint, Damaged
from torchdist.checkpoint.saving import Save
from torchdist.checkpoint.shares import Share
from torchdist.checkpoint.tensorfile import Stage
from torchdist.checkpoint.training import Training
from torchdist.collectives.relayed import Alone
from torchdist.eager import eager
from torchdist.errors import CheckpointError, CheckpointMismatchError, name_ranks, quote

T = TypeVar("T")

_VISIBLE_WITHIN = 5.0  # seconds, for a network file system to show a new file
_LONGEST_ACCUMULATION = 1024  # calls of step()
_SIGNALLED, _FAILED = 1, 2  # flags
_FAULTS: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (Damaged, CheckpointMismatchError, CheckpointError)
}

_latest_to_save: "weakref.WeakValueDictionary[Path, Checkpointer]" = weakref.WeakValueDictionary()


def _count(value: Any, name: str) -> int | None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1
    ):
        raise ValueError(f"{name} must be a whole number, at least 1, or None; not {value!r}.")
    return None if value is None else int(value)


class Checkpointer:
    """Saves a run in the background, and restores it on any number of replicas.

        checkpointer = td.Checkpointer("runs/a", model=model, optimizer=optimizer, loader=loader, every=100)
        checkpointer.restore()  # and after each optimizer.step(), checkpointer.step()

    Args:
        directory: One that all hosts share. Every rank makes every call.
        every: How many calls of `step()` come between saves.
        keep: How many of the newest unnamed checkpoints stay. None keeps all.
        objects: Variables, loaders, dicts of plain values, and whatever has a `state_dict` to load.

    Raises TypeError for any other object. Its methods raise `CheckpointError` if a save has failed, or what
    is stored is damaged or does not match.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | None = None,
        keep: int | None = 3,
        **objects: Any,
    ) -> None:
        self._folder = Folder(directory)
        if self._folder.path.is_file():
            raise NotADirectoryError(f"{self._folder.path} is a file. Give the Checkpointer a directory.")
        self._every, self._keep = _count(every, "every"), _count(keep, "keep")
        self._items = [items.item_for(name, held) for name, held in objects.items()]
        self._loaders = [item.held for item in self._items if isinstance(item, items.LoaderItem)]
        for item in self._items:
            if isinstance(item, items.ModelItem):
                preemption.watchers[item.held] = weakref.WeakMethod(self.watch)
        self._items.append(items.RunItem(".run", None))
        self.steps = 0
        self._stage, self._watch = Stage(), preemption.Watch()
        self._saving: Save | None = None
        self._since: int | None = None  # the first serial that is this run's to rotate away
        self._damaged: set[Entry] = set()
        self._due = self._stopping = False
        self._put_off: list[Any] = []  # the count of updates at each step() that a save has waited

    @functools.cached_property
    def _training(self) -> Training:
        """Found at the first use, since the strategy may be made after the checkpointer."""
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        return context.find(Training) or Training(Alone(), device)

    def _together(self, call: str, work: Callable[[], T]) -> T:
        """Do it on every rank. If it fails on one, all raise."""
        comm, fault = self._training.comm, None
        try:
            result = work()
        except CheckpointError as error:
            fault = [type(error).__name__, str(error)]
        except OSError as error:
            fault = ["CheckpointError", f"Rank {comm.rank} cannot use {self._folder.path} ({quote(error)})."]
        for kind, message in filter(None, comm.gather_values(fault, call)):
            raise _FAULTS[kind](message)
        return result

    def _by_chief(self, call: str, work: Callable[[], Any]) -> Any:
        comm = self._training.comm
        return comm.broadcast_value(self._together(call, work if comm.rank == 0 else lambda: None), call)

    def _check_shared(self, call: str, name: str) -> None:
        """That every rank sees this entry of the directory, which the chief does."""
        deadline = time.monotonic() + _VISIBLE_WITHIN
        while not (seen := name in (os.listdir(self._folder.path) if self._folder.path.is_dir() else ())):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        if blind := [
            rank for rank, sees in enumerate(self._training.comm.gather_values(seen, call)) if not sees
        ]:
            raise CheckpointError(
                f"The directory {self._folder.path} is not shared: {name_ranks(blind)} cannot see what rank "
                "0 has there. Give every rank the same directory, on a file system that all hosts share."
            )

    # Restoring

    @eager
    def restore(self, name: str | None = None) -> bool:
        """Load the newest whole checkpoint, or the one with that name. False if the directory has none."""
        folder.check_name(name)
        self.wait()
        with self._training.restoring():
            return self._restore(name)

    def _restore(self, name: str | None) -> bool:
        call, comm = "checkpointer.restore()", self._training.comm
        entries = [
            Entry(*each) for each in self._by_chief(call, lambda: list(map(list, self._folder.entries())))
        ]
        if name is None or any(each.name == name for each in entries):
            self._since = 0  # this run goes on from what is there, and may rotate it away
        # A named one is often saved in the middle of the code that ends an epoch, so it is the last resort.
        entries = sorted(
            (each for each in entries if name in (None, each.name)), key=lambda each: bool(each.name)
        )
        if not entries:
            self._probe(call)
            return False
        self._check_shared(call, str(entries[0]))
        checkpoint = folder.first_whole(self._folder.path, entries, self._open, report=comm.rank == 0)
        stored = self._together(call, lambda: [self._fetch(checkpoint, item) for item in self._items])

        def load() -> None:
            for item, state in zip(self._items, stored, strict=True):
                item.load(self._training, state)

        self._together(call, load)
        self.steps, self._due = checkpoint.manifest["steps"], False
        return True

    def _probe(self, call: str) -> None:
        """Learn now, and not at the first save, that the hosts do not share the directory."""

        def leave_mark() -> str | None:
            with contextlib.suppress(OSError):  # a job that only reads needs no right to write
                (mark := self._folder.path / f".probe-{secrets.token_hex(8)}").mkdir(parents=True)
                return mark.name
            return None

        if self._training.comm.size > 1 and (name := self._by_chief(call, leave_mark)):
            try:
                self._check_shared(call, name)
            finally:
                if self._training.comm.rank == 0:
                    (self._folder.path / name).rmdir()

    def _open(self, entry: Entry) -> Checkpoint:
        def verified() -> Checkpoint:
            checkpoint = Checkpoint(self._folder.path / str(entry))
            checkpoint.verify(self._training.comm.rank, self._training.comm.size)
            return checkpoint

        try:
            return self._together("checkpointer.restore()", verified)
        except Damaged:
            self._damaged.add(entry)
            raise

    def _fetch(self, checkpoint: Checkpoint, item: items.Item) -> Any:
        comm, kind = self._training.comm, checkpoint.kind(item.name)
        if kind == item.kind:
            stored = item.fetch(checkpoint, self._training.first_rank + comm.rank, comm.size)
            if (fault := item.fault(stored)) is None:
                return stored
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

    @eager
    def save(self, name: str | None = None) -> None:
        """Copy the state, and write it in the background. A named checkpoint is never rotated away."""
        folder.check_name(name)
        self.wait()
        training = self._training
        if not training.writes:
            return
        if (other := _latest_to_save.get(self._folder.path)) is not None and other._training is training:
            other.wait()  # or this save would clear away that one, as left over from a crash
        _latest_to_save[self._folder.path] = self
        training.before_saving()
        states = {item.name: (item.kind, item.state(training)) for item in self._items}
        training.confirm([item.held for item in self._items])
        share, call = Share(states, training.comm), f"checkpointer.save({name!r}) at step {self.steps}"
        entry = Entry(*self._by_chief(call, lambda: list(self._begin(name))))
        self._check_shared(call, self._folder.partial(entry).name)
        self._since = entry.serial if self._since is None else self._since
        rotate = functools.partial(self._folder.rotate, entry, self._keep, self._since, self._damaged)
        self._saving = Save(self._folder, entry, share, self._stage, training.comm, rotate)
        training.before_closing.append(self._saving.finish_alone)

    def _begin(self, name: str | None) -> Entry:
        if self._since is None and any(entry.name is None for entry in self._folder.entries()):
            warn(
                f"{self._folder.path} holds another run's checkpoints, and restore() was not called. They "
                "are kept, but this run's now count as the newest. Call restore() to go on from them."
            )
        return self._folder.begin(self.steps, name)

    @eager
    def wait(self) -> None:
        """Return once the latest save is safe on the disk, or raise why it failed."""
        saving, self._saving = self._saving, None
        if saving is not None:
            with contextlib.suppress(ValueError):
                self._training.before_closing.remove(saving.finish_alone)
            if self._training.comm.refusal:
                self._saving = saving
                saving.finish_alone()
            else:
                saving.finish()

    @eager
    def step(self) -> None:
        """Count a step. Save if it is time, and after a signal inside `watch()`, save and exit."""
        self._training.comm.check_allowed("checkpointer.step()")
        for loader in self._loaders:
            loader.move_on()
        self.steps += 1
        self._due |= self._every is not None and self.steps % self._every == 0
        self._hear_news("checkpointer.step()")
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
                    f"torchdist: signalled, so saved step {self.steps} in {self._folder.path}",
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
