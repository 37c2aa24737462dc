"""`td.Checkpointer`: when to save, and how all ranks hear of signals, failures and joiners."""

import contextlib
import functools
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torchdist import activity
from torchdist.arguments import is_integer
from torchdist.callsite import warn
from torchdist.checkpoint import choosing, folder, items, preemption, rescue
from torchdist.checkpoint.archive import Archive
from torchdist.checkpoint.elastic import ElasticRun
from torchdist.checkpoint.keeping import Keeper
from torchdist.eager import eager
from torchdist.errors import CollectiveTimeoutError, PeerLostError

T = TypeVar("T")

_LONGEST_ACCUMULATION = 1024  # calls of step()
_SIGNALLED, _FAILED, _APPLICANTS = 1, 2, 4  # flags


def _count(value: Any, name: str) -> int | None:
    if value is not None and (not is_integer(value) or int(value) < 1):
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
        self._every = _count(every, "every")
        self._archive = archive = Archive(directory, _count(keep, "keep"), objects)
        self._loaders = [item.held for item in archive.items if isinstance(item, items.LoaderItem)]
        for item in archive.items:
            if isinstance(item, items.ModelItem):
                preemption.watchers[item.held] = weakref.WeakMethod(self.watch)
        self.steps = 0
        self._watch = preemption.Watch()
        self._run: ElasticRun | None = None
        self._has_begun = self._due = self._stopping = self._admitting = False
        self._put_off: list[Any] = []  # the count of updates at each step() that a save has waited
        self._restored_at: int | None = None  # that count, until the loop has moved on

    @functools.cached_property
    def _keeper(self) -> Keeper:
        return Keeper(self._archive.items, self._archive.training)

    @eager
    @activity.shown_as("checkpointer.restore", activity.SAVING)
    def restore(self, name: str | None = None, *, step: int | None = None) -> bool:
        """Load the checkpoint of that name or step. By default: the newest unnamed one, or else a named one.

        Returns False, and says so, if there is none. Raises `CheckpointError` if `step` is not among those
        kept, or if the directory cannot be used.
        """
        choosing.check(name, step)
        steps, self._has_begun = self._archive.restore(name, step, self._every is not None), True
        if steps is not None:
            self.steps, self._due, self._restored_at = steps, False, self._archive.training.updates()[0]
            if self._keeper.is_active:
                self._keeper.begin(steps)
        return steps is not None

    @eager
    @activity.shown_as("checkpointer.save", activity.SAVING)
    def save(self, name: str | None = None) -> None:
        """Copy the state, and write it in the background. A named checkpoint is never rotated away."""
        folder.check_name(name)
        if self._run is None and self._restored_at not in (None, self._archive.training.updates()[0]):
            self._move_on()  # a loop may train and save, and never call step()
        self._archive.save(name, self.steps)
        if name is not None and self._archive.training.elasticity is not None:
            self.wait()  # or the job might train on through a loss that had cut it short

    @eager
    @activity.shown_as("checkpointer.wait", activity.SAVING)
    def wait(self) -> None:
        """Return once the latest save is safely stored, or raise why it failed."""
        self._archive.wait()

    @eager
    def step(self) -> None:
        """Count a step. Save if it is time, and after a signal inside `watch()`, save and exit."""
        archive, keeper = self._archive, self._keeper
        training = archive.training
        training.comm.check_allowed("checkpointer.step()")
        if self._run is None and training.elasticity is not None:
            training.elasticity.check_may_train("checkpointer.step()")
        self._move_on()
        self.steps, self._has_begun = self.steps + 1, True
        self._due |= self._every is not None and self.steps % self._every == 0
        keeps = keeper.is_active and not training.updates()[1]
        flags = keeper.keep(self.steps) if keeps else 0
        if self._run is not None:
            self._run.check_loaders()
        flags |= _APPLICANTS * (self._run is not None and self._run.has_applicants())
        news = self._hear_news("checkpointer.step()", flags)
        if keeps:
            keeper.hear(news)
        if not archive.has_claimed and training.writes and (self._every or self._watch.depth):
            archive.claim("checkpointer.step()")  # now, so that a second job is refused before it has trained
        if (self._due or self._stopping or self._admitting) and not self._is_accumulating():
            self._act()

    def _move_on(self) -> None:
        self._restored_at = None
        for loader in self._loaders:
            loader.move_on()

    def _hear_news(self, call: str, flags: int = 0) -> int:
        """One call tells every rank of a signal or a failed write on any."""
        flags |= _SIGNALLED * self._watch.signalled | _FAILED * self._archive.has_failed
        news = self._archive.training.comm.agree(call, flags)
        self._stopping |= bool(news & _SIGNALLED)
        self._admitting |= bool(news & _APPLICANTS)
        if news & _FAILED:
            self.wait()
        return news

    def _act(self) -> None:
        was_due, self._due = self._due, False
        if was_due:
            self.save()
        if self._run is not None and (self._stopping or self._admitting) and (regroup := self._run.plan()):
            raise regroup
        if self._stopping and not was_due:
            self.save()
        self._leave_if_stopping()

    def _is_accumulating(self) -> bool:
        """Gradients are not saved, so a save waits for the update that uses them."""
        updates, waiting = self._archive.training.updates()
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
            if self._archive.training.writes and self._archive.training.comm.rank == 0:
                print(
                    f"torchdist: signalled, so saved step {self.steps} in {self._archive.folder}",
                    file=sys.stderr,
                )
            raise SystemExit(preemption.EXIT_CODE)

    def _settle(self) -> None:
        self._hear_news("the end of checkpointer.watch()")
        if self._stopping or self._due:
            self._due = False
            self.save()
        self._leave_if_stopping()
        self.wait()

    @contextlib.contextmanager
    def _keeping(self) -> Iterator[None]:
        training, keeper = self._archive.training, self._keeper
        if self._watch.depth > 1 or not training.keeps_steps or training.comm.is_alone or training.elasticity:
            yield
            return
        try:
            keeper.begin(self.steps)
            yield
        except (PeerLostError, CollectiveTimeoutError):
            keeper.end()
            self.steps = rescue.save_last_step(self._archive, keeper) or self.steps
            raise
        finally:
            keeper.end()
            keeper.forget()

    @contextlib.contextmanager
    def watch(self, signals: preemption.Signals = signal.SIGTERM) -> Iterator["Checkpointer"]:
        """Inside, a signal to any rank makes all save at the next `step()`, and exit with code 75.

        If a rank is lost, a survivor saves the state of the last `step()` before the error leaves the block.
        """
        with self._watch.catching(preemption.parse(signals)), self._keeping():
            yield self
            if self._watch.depth == 1 and not self._archive.training.comm.refusal:
                self._settle()

    def run(self, fn: Callable[[], T], *, signals: preemption.Signals = signal.SIGTERM) -> T:
        """Call `restore()`, unless this has restored or stepped already, and return `fn()` inside `watch()`.

            checkpointer.run(train)

        With `min_replicas`, `fn` is called again whenever ranks are lost, leave or join, with the
        objects put back to the last `step()`. So it must be a loop that resumes correctly. Below
        `min_replicas` the survivors save, and exit with code 75. An exception from `fn` fails the job.
        """
        if not callable(fn):
            raise TypeError(f"run takes the function that trains, not {type(fn).__name__}. Write run(train).")
        if self._archive.training.elasticity is None:
            if not self._has_begun:
                self.restore()
            with self.watch(signals):
                return fn()

        def call_afresh() -> T:
            self._due = self._stopping = self._admitting = False
            self._put_off = []
            return fn()

        with self._watch.catching(preemption.parse(signals)):
            outer, self._run = (
                self._run,
                ElasticRun(self, self._archive, self._keeper, self._watch, self._every),
            )
            try:
                return self._run.run(call_afresh, not self._has_begun, self._settle)
            finally:
                self._run = outer
