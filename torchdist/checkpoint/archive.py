"""One checkpointer's saves and restores, and how all ranks agree on them."""

import contextlib
import functools
import json
import logging
import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from torchdist import context
from torchdist.callsite import warn
from torchdist.checkpoint import access, choosing, items, manifest
from torchdist.checkpoint.folder import Entry, Folder
from torchdist.checkpoint.frozen import FrozenFiles
from torchdist.checkpoint.manifest import Checkpoint
from torchdist.checkpoint.ownership import Occupied
from torchdist.checkpoint.reading import Damaged
from torchdist.checkpoint.saving import Save
from torchdist.checkpoint.shares import Share
from torchdist.checkpoint.storage import storage_at
from torchdist.checkpoint.tensorfile import Stage
from torchdist.checkpoint.training import Training, default_timeout
from torchdist.checkpoint.writing import Writer
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.relayed import Alone
from torchdist.errors import CheckpointError, CheckpointMismatchError, quote

T = TypeVar("T")

_PATIENCE = 0.8  # of `timeout`, so that stalled storage is named before the rank that waits for it
_FAULTS: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (Damaged, Occupied, CheckpointMismatchError, CheckpointError)
}

logger = logging.getLogger("torchdist")

_latest_to_save: "weakref.WeakValueDictionary[str, Archive]" = weakref.WeakValueDictionary()


class Archive:
    """Some objects, and the directory that they are saved in. Every rank makes every call."""

    def __init__(self, directory: str | os.PathLike[str], keep: int | None, objects: dict[str, Any]) -> None:
        self.folder = Folder(storage := storage_at(directory, default_timeout()))
        self._place = storage.identity()
        self.location = os.fspath(directory) if storage.is_remote else self._place  # for another process
        self._writer, self.items = Writer(self.folder, keep), items.items_for(objects)
        self._stage, self._frozen = Stage(), FrozenFiles()
        self._saving: Save | None = None
        self._is_probed = self._is_alone = self.has_claimed = False
        self.saved_steps: int | None = None  # of the latest unnamed save that these ranks began

    @property
    def _comm(self) -> Communicator:
        return Alone() if self._is_alone else self.training.comm

    @property
    def has_failed(self) -> bool:
        return self._saving is not None and self._saving.fault is not None

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and self._saving.is_under_way

    @functools.cached_property
    def training(self) -> Training:
        """Found at the first use, since the strategy may be made after the checkpointer."""
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        training = context.find(Training) or Training(Alone(), device, default_timeout())
        self.folder.storage.patience = _PATIENCE * training.timeout
        training.register(self)
        return training

    def _together(self, call: str, work: Callable[[], T]) -> T:
        """Do it on every rank. If it fails on one, all raise."""
        comm, fault = self._comm, None
        try:
            result = work()
        except CheckpointError as error:
            fault = [type(error).__name__, str(error)]
        except OSError as error:
            advice = "Check that it exists and answers, and this host's rights or credentials."
            fault = [
                "CheckpointError",
                f"Rank {comm.rank} cannot use {self.folder} ({quote(error)}). {advice}",
            ]
        for kind, message in filter(None, comm.gather_values(fault, call)):
            raise _FAULTS[kind](message)
        return result

    def _by_chief(self, call: str, work: Callable[[], Any]) -> Any:
        comm = self._comm
        return comm.broadcast_value(self._together(call, work if comm.rank == 0 else lambda: None), call)

    def _probe(self, call: str) -> str | None:
        """Why the directory cannot be written, if so."""
        together, training = functools.partial(self._together, call), self.training
        refusal = access.probe(self.folder.storage, self._comm, call, together, training.writes)
        self._is_probed = refusal is None
        return (
            refusal
            and f"{refusal[0].upper()}{refusal[1:]}. Check that it exists, and the rights or credentials."
        )

    # Restoring

    def restore(self, name: str | None, step: int | None, must_write: bool) -> int | None:
        """The steps of the checkpoint that it has loaded, if any."""
        self.wait()
        with self.training.restoring():
            return self._restore(name, step, must_write)

    def _restore(self, name: str | None, step: int | None, must_write: bool) -> int | None:
        call, refusal = "checkpointer.restore()", self._probe("checkpointer.restore()")

        def listing() -> list[Entry]:
            return [
                Entry(*each) for each in self._by_chief(call, lambda: list(map(list, self.folder.entries())))
            ]

        found, is_chief = listing(), self._comm.rank == 0
        if refusal and (must_write or not found):
            raise CheckpointError(refusal)
        if refusal and is_chief:
            warn(f"{refusal} This job can restore from it, but not save.")
        # A named one is often saved in the middle of the code that ends an epoch, so it is the last resort.
        while chosen := sorted(choosing.matching(found, name, step), key=lambda each: bool(each.name)):
            try:
                load = functools.partial(self._load, found, set())
                return self.folder.first_whole(self._by_preference(chosen), load, report=is_chief)
            except CheckpointError:
                if found == (found := listing()):  # or else the job that writes here has rotated them
                    raise
        self._by_chief(call, lambda: choosing.report_fresh_start(self.folder, found, name, step))
        if not found:
            self._writer.seen = set()
        return None

    def _by_preference(self, chosen: list[Entry]) -> Iterator[Entry]:
        """Should the first be damaged, those that the run has gone back past come last."""
        yield chosen[0]
        abandoned = self._by_chief("checkpointer.restore()", lambda: self.folder.abandoned(chosen))
        yield from sorted(chosen[1:], key=lambda each: each.serial in abandoned)

    def _load(self, found: list[Entry], damaged: set[Entry], entry: Entry) -> int:
        call, training = "checkpointer.restore()", self.training

        def verified() -> Checkpoint:
            checkpoint = self.folder.open(entry)
            checkpoint.verify(self._comm.rank, self._comm.size)
            return checkpoint

        def load() -> None:
            for item, state in zip(self.items, stored, strict=True):
                item.load(training, state)

        try:
            checkpoint = self._together(call, verified)
            stored = self._together(call, lambda: [self._fetch(checkpoint, item) for item in self.items])
            self._together(call, load)
        except Damaged:
            damaged.add(entry)
            raise
        steps: int = checkpoint.manifest["steps"]
        if self._comm.rank == 0:
            logger.info("Restored step %d from %s", steps, checkpoint.path)
        self._frozen.learn(checkpoint.manifest)
        self._writer.go_on_from(entry, found, checkpoint.manifest.get("abandoned", []), damaged)
        self.saved_steps = None
        return steps

    def _fetch(self, checkpoint: Checkpoint, item: items.Item) -> Any:
        comm, kind = self._comm, checkpoint.kind(item.name)
        fault: str | None
        if kind == item.kind:
            try:
                stored = item.fetch(
                    checkpoint,
                    items.Seat(self.training.first_rank + comm.rank, comm.size, self.training.replica_size),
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

    def claim(self, call: str) -> None:
        """Make this job the directory's only writer."""
        if not self._is_probed and (refusal := self._probe(call)):
            raise CheckpointError(refusal)
        while not self._by_chief(call, self._writer.claim):
            time.sleep(0.25)
        self.has_claimed = True
        if self._writer.release not in self.training.before_closing:
            self.training.before_closing.insert(0, self._writer.release)

    def save(self, name: str | None, steps: int) -> None:
        self.wait()
        training, comm = self.training, self._comm
        if not training.writes:
            return
        if (other := _latest_to_save.get(self._place)) is not None and other.training is training:
            # Or this save would clear away that one, as left over from a crash.
            other.abandon_save() if self._is_alone else other.wait()
        _latest_to_save[self._place] = self
        if not self._is_alone:
            training.before_saving()
        states = {item.name: (item.kind, item.state(training)) for item in self.items}
        training.confirm([item.held for item in self.items])
        share = Share(states, items.frozen_paths(self.items), comm, training.replica_size)
        self.claim(call := f"checkpointer.save({name!r}) at step {steps}")
        fields, present, topic = self._by_chief(
            call,
            lambda: [
                list(self._writer.begin(steps, name)),
                self._writer.frozen_files(),
                secrets.token_hex(8),
            ],
        )
        saving = Save(self.folder, entry := Entry(*fields), topic, comm, self._writer)
        try:
            saving.start(*self._copy(share, entry, present))
        except BaseException as error:
            saving.give_up(error)
            raise
        self._saving, self.saved_steps = saving, self.saved_steps if name else steps
        self._writer.chiefs.update([entry] * (comm.rank != 0))
        training.before_closing.append(saving.finish_alone)

    def _copy(
        self, share: Share, entry: Entry, present: list[str] | None
    ) -> tuple[dict[str, Any], dict[str, Any], list[bytes] | None]:
        """The contents of this rank's files, its receipt for them, and the indexes that it is to hand in."""
        rank = self._comm.rank
        if present is not None:
            self._frozen.keep_only(present)
        fresh, earlier = share.take_frozen(
            self._frozen, frozen_file := manifest.frozen_file_name(entry.serial, rank)
        )
        indexes = None
        if not self._is_alone and (host := self.training.neighbours()) is not None:
            indexes = host.gather_bytes(json.dumps(share.index).encode(), "a save's index")
            indexes = indexes if host.rank == 0 else []
        files = {manifest.file_name(rank): self._stage.fill(share.tensors)}
        if fresh:
            files[frozen_file] = Stage().fill(fresh)
        facts = {
            "steps": entry.steps,
            "name": entry.name,
            "tensor_parallel": self.training.replica_size,
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        }
        return (
            files,
            {"facts": facts, "items": share.items, "tensors": share.index, "files": earlier},
            indexes,
        )

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is None:
            return
        with contextlib.suppress(ValueError):
            self.training.before_closing.remove(saving.finish_alone)
        if self._comm.refusal:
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

    def newest_steps(self) -> int | None:
        """Of the unnamed checkpoint that `restore` would try first."""

        def look() -> int | None:
            return next((each.steps for each in self.folder.entries() if each.name is None), None)

        steps: int | None = self._by_chief("listing the checkpoints", look)
        return steps

    # When ranks are lost

    def abandon_save(self) -> None:
        """Let the save under way end. A loss may well make it fail, and earlier checkpoints stay whole."""
        saving, self._saving = self._saving, None
        if saving is not None:
            with contextlib.suppress(ValueError):
                self.training.before_closing.remove(saving.finish_alone)
            try:
                saving.finish_alone()
            except CheckpointError as error:
                logger.log(logging.WARNING if saving.name else logging.INFO, "torchdist: %s", error)
                self._stage = Stage()
        self._frozen = FrozenFiles()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Inside, this rank saves everything by itself."""
        self._is_alone = self._is_probed = True
        try:
            yield
        finally:
            self._is_alone = self.has_claimed = False
            self._writer.release()

    def regroup(self, is_runs: bool) -> None:
        """Start afresh, as a joiner must. A joiner has tried the run's own directory already."""
        self._is_probed, self.has_claimed, self.saved_steps = is_runs, False, None
        if self._comm.rank != 0:
            self._writer.release()
        elif is_runs and not self._writer.is_owner and (found := self.folder.entries()):
            self._writer.go_on_from(found[0], found, self.folder.abandoned(found), set())
