"""`checkpointer.run` with `min_replicas`: calls the function again each time that the ranks change."""

import contextlib
import logging
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeVar

import torch

from torchdist import activity
from torchdist.checkpoint import handover, joining, ownership, shards
from torchdist.checkpoint.archive import Archive
from torchdist.checkpoint.completeness import check_complete
from torchdist.checkpoint.elasticity import Elasticity
from torchdist.checkpoint.keeping import Keeper, spread_item
from torchdist.checkpoint.losses import Losses, chain, is_sign_of_loss
from torchdist.checkpoint.modes import Modes
from torchdist.checkpoint.preemption import EXIT_CODE, Watch
from torchdist.checkpoint.survivors import Report, choose
from torchdist.collectives.membership.membership import NoJob
from torchdist.collectives.membership.roster import Excluded, Failed, Finished, Outvoted
from torchdist.errors import (
    CheckpointError,
    Dismissed,
    name_ranks,
    quote,
)
from torchdist.sharding import is_partial

T = TypeVar("T")

logger = logging.getLogger("torchdist")


class Regroup(BaseException):
    """Takes every rank out of the function at one step, to let ranks join or leave. Let it pass."""

    def __init__(self, leavers: list[int]) -> None:
        self.leavers = leavers


class Stepper(Protocol):
    """The checkpointer."""

    steps: int

    def restore(self) -> bool: ...
    def save(self) -> None: ...
    def wait(self) -> None: ...


class ElasticRun:
    """One call of `run`, in one process."""

    def __init__(
        self, stepper: Stepper, archive: Archive, keeper: Keeper, watch: Watch, every: int | None
    ) -> None:
        self._stepper, self._archive, self._keeper, self._watch, self._every = (
            stepper,
            archive,
            keeper,
            watch,
            every,
        )
        self._training, self._items = archive.training, archive.items
        assert self._training.elasticity is not None
        self._elasticity: Elasticity = self._training.elasticity
        self._membership, self._comm = self._elasticity.membership, self._training.comm
        self._roster = self._membership.roster
        self._is_member = not self._elasticity.is_guest  # and has had the job's state
        self._has_trained = stepper.steps > 0
        self._has_left = False
        self._feeds = [item.held for item in self._items if item.kind == "loader"]
        self._first_epochs = [0] * len(self._feeds)  # of their loops, were nothing to go wrong
        self._modes = Modes(
            [*self._training.models(), *(each.held for each in self._items if each.kind == "module")]
        )
        self._is_unsaved = False  # whether the objects have a state from which no checkpoint leads on
        self._results: list[Any] = []  # of the function's latest call, once that has returned
        self._description: dict[str, Any] = {}  # what a joiner must share
        self._trained_in = self._membership.view
        self._cause: BaseException | None = None  # of the re-forming under way
        self._losses = Losses()
        self._objection: str | None = None  # to going on

    # Before the first call

    def _start(self, restores: bool) -> None:
        self._is_unsaved = not restores
        has_restored = restores and self._stepper.restore()
        self._first_epochs = [each.position.first_epoch for each in self._feeds]
        self._archive.claim("checkpointer.run()")
        if not has_restored:  # so that there is always one to go back to
            for feed in self._feeds:
                feed.position.expect_new_loop()
            self._stepper.save()
            self._stepper.wait()
            self._is_unsaved = False
        self._announce()

    def _join(self) -> None:
        self._elasticity.check_belongs(self._description, self._archive.folder.storage)
        if not self._membership.apply(lambda: self._watch.signalled):
            self._leave()

    # The loop

    def run(self, fn: Callable[[], T], restores: bool, settle: Callable[[], None]) -> T:
        """`settle` is the last call that the ranks make together."""
        try:
            check_complete(self._items, self._training, self._elasticity)
            self._description = joining.describe(
                self._items, self._elasticity.feeds(), self._elasticity.facts()
            )
            with self._elasticity.running(self._description):
                result = self._repeat(fn, restores, settle)
        except NoJob as error:
            print(f"torchdist: {error} before this process could join it.", file=sys.stderr)
            raise Dismissed from None
        except BaseException as error:
            self._end_badly(error)
            raise
        finally:
            self._keeper.end()
            self._keeper.forget()
        for feed, epoch in zip(self._feeds, self._first_epochs, strict=True):
            feed.position.first_epoch = epoch
        self._end()
        self._roster.runs += 1
        return result

    def _repeat(self, fn: Callable[[], T], restores: bool, settle: Callable[[], None]) -> T:
        results: list[T] = self._results
        is_first = True
        while True:
            try:
                was_first, is_first = is_first, False
                if was_first and self._is_member:
                    self._start(restores)
                else:
                    self._recover(self._join if was_first else self._membership.reform)
                self._keeper.begin(self._stepper.steps)
                self._trained_in, self._has_trained, self._cause = self._membership.view, True, None
                if not results:
                    results.append(fn())
                settle()
                return results[0]
            except Finished:
                if not results:
                    raise NoJob("The job has ended") from None
                return results[0]
            except Regroup as regroup:
                if self._comm.rank in regroup.leavers:
                    self._leave()
                self._interrupt(None, regroup.leavers)
            except (Excluded, Outvoted, Failed, NoJob):
                raise
            except Exception as error:
                if not self._is_survivable(error):
                    raise
                self._roster.check_is_wanted()
                self._interrupt(error, [])

    def _is_survivable(self, error: Exception) -> bool:
        if error is self._cause or self._membership.was_aborted_by_user():
            return False
        if isinstance(error, torch.OutOfMemoryError) and self._comm.size < self._elasticity.first_size:
            self._objection = (
                f"with {self._comm.size} of {self._elasticity.first_size} ranks left, the larger slices do "
                f"not fit in memory ({quote(error):.200}). Raise min_replicas to {self._comm.size + 1}, or "
                "accumulate gradients over smaller batches"
            )
            return True
        return is_sign_of_loss(error)

    def _interrupt(self, error: BaseException | None, leavers: list[int]) -> None:
        self._keeper.end()
        self._membership.interrupt(error, leavers)
        self._cause = self._cause or error
        for each in chain(error):
            traceback.clear_frames(each.__traceback__)  # they hold the step's activations, and its loaders
        for archive in self._training.archives():
            archive.abandon_save()
        self._elasticity.let_go()

    def _leave(self) -> NoReturn:
        self._has_left = True
        self._elasticity.launcher.note_left()
        ownership.release_all()
        self._roster.close()
        print(f"torchdist: signalled, so left the job at step {self._stepper.steps}", file=sys.stderr)
        raise SystemExit(EXIT_CODE)

    def _end(self) -> None:
        self._elasticity.launcher.note_over()
        if self._comm.rank == 0 and self._elasticity.takes_joiners and self._archive.has_claimed:
            joining.withdraw(self._archive.folder.storage)

    def _end_badly(self, error: BaseException) -> None:
        """A process that was never admitted, or has been left behind, fails alone."""
        if self._is_member and not self._has_left and not isinstance(error, Outvoted):
            self._roster.fail(f"rank {self._comm.rank} ({self._roster.me}) raised {quote(error)}.")
            if not self._roster.is_excluded:
                self._end()
        elif isinstance(error, Outvoted):
            self._elasticity.launcher.note_over()
        if not self._is_member or isinstance(error, Excluded | Outvoted):
            self._roster.close()

    # At each step

    def check_loaders(self) -> None:
        if any(each.position.under_way and each not in self._feeds for each in self._elasticity.feeds()):
            raise ValueError(
                "A distributed loader is in the middle of a pass at checkpointer.step(), but the "
                "Checkpointer lacks it. Pass it too, or after a loss it would start again from its first row."
            )

    def has_applicants(self) -> bool:
        """On the chief. They wait for a save to end, or else all would."""
        return self._roster.has_knocks and not self._archive.is_saving and bool(self._roster.applicants())

    def plan(self) -> Regroup | None:
        """Once ranks are to join or leave. None if too few would stay, so that all save and exit instead."""
        whole = self._keeper.whole()
        is_whole = whole is not None and whole[0] == self._stepper.steps
        mine = [self._watch.signalled, is_whole, shards.held_here(self._items)]
        leaving, wholes, holdings = zip(*self._comm.gather_values(mine, "checkpointer.step()"), strict=True)
        leavers = [rank for rank, is_leaving in enumerate(leaving) if is_leaving]
        if leavers and self._comm.size - len(leavers) < self._elasticity.min_replicas:
            return None
        if not all(wholes) or not shards.cover_every_shard(
            each for rank, each in enumerate(holdings) if rank not in leavers
        ):
            self._keeper.forget()
            if self._archive.saved_steps != self._stepper.steps:
                self._stepper.save()
        self._stepper.wait()
        return Regroup(leavers)

    # Re-forming

    @activity.shown_as("re-forming", activity.WAITING)
    def _recover(self, meet: Callable[[], None]) -> None:
        meet()
        view, whole, comm = self._membership.view, self._keeper.whole(), self._comm
        holding = shards.held_here(self._items)
        lost = [each for each in self._trained_in.members if each not in view.members]
        self._elasticity.regroup()
        ownership.supersede(self._membership.departed())
        for archive in self._training.archives():
            archive.regroup(is_runs=archive is self._archive)
        mine = Report(
            whole=whole,
            shards=holding,
            steps=self._stepper.steps,
            is_member=self._is_member,
            has_trained=self._has_trained,
            has_returned=bool(self._results),
            is_unsaved=self._is_unsaved,
            objection=self._objection,
        )
        reports = [Report(*each) for each in comm.gather_values(list(mine), "re-forming")]
        self._losses.note(mine.steps, self._cause, bool(lost) or any(each.objection for each in reports))
        is_over = all(each.has_returned for each in reports) and self._keeper.is_replicated()
        is_from_memory = is_over or self._take_state(reports)
        self._is_member, self._is_unsaved = True, False
        self._archive.claim("re-forming")
        self._announce()
        if comm.rank == 0:
            self._report(reports, lost, is_from_memory)
        self._stop_if_need_be(reports, is_from_memory)
        newest, steps = self._archive.newest_steps() or 0, self._stepper.steps
        # The loss may have cut a save short.
        if self._every is not None and steps // self._every > newest // self._every:
            self._stepper.save()

    def _take_state(self, reports: list[Report]) -> bool:
        """False if it had to come from a checkpoint."""
        comm, choice = self._comm, choose(reports)
        self._results.clear()
        self._modes.put_back()
        for feed in self._feeds:
            feed.abandon()
        if choice is None or comm.rank in choice.needy:
            self._keeper.forget()
        if choice is None:
            self._go_back_to_a_checkpoint(reports)
            return False
        steps, source, needy = choice
        if comm.rank not in needy:
            self._keeper.put_back(as_chief=comm.rank == source)
        if needy and comm.rank in (source, *needy):
            handover.to_needy(self._items, self._training, self._elasticity.among([source, *needy]))
        if any(each.shards for each in reports):
            self._keeper.forget()  # a loss in the middle leaves only a checkpoint
            handover.to_new_shards(self._items, self._training, source, comm.rank not in needy)
        handover.to_all(self._items, self._training, source)
        self._stepper.steps = steps
        return True

    def _go_back_to_a_checkpoint(self, reports: list[Report]) -> None:
        is_unsaved = all(each.is_unsaved for each in reports if each.is_member)
        if is_unsaved and self._archive.newest_steps() is not None:
            raise CheckpointError(
                "A rank was lost before checkpointer.run() had saved the state that it began with, and "
                f"the checkpoints in {self._archive.folder} are older. Start the job again."
            )
        self._elasticity.reshard()
        if not self._stepper.restore() and (
            any(each.has_trained for each in reports)
            or any(is_partial(each) for model in self._training.models() for each in model.parameters())
        ):
            raise CheckpointError(
                "The remaining ranks lack the complete state of any one step, and "
                f"{self._archive.folder} has no checkpoint. Start the job again."
            )
        if self._archive.newest_steps() is None:
            self._stepper.save()
            self._stepper.wait()

    def _announce(self) -> None:
        elasticity, archive = self._elasticity, self._archive
        if self._comm.rank == 0 and elasticity.takes_joiners:
            joining.announce(archive.folder.storage, self._membership.view)
        self._comm.barrier("checkpointer.run()")
        elasticity.note_running(archive.location)

    def _report(self, reports: list[Report], lost: list[Any], is_from_memory: bool) -> None:
        ranks = [self._trained_in.members.index(each) for each in lost]
        joined = sum(not each.is_member for each in reports)
        how = "left" if self._cause is None else "lost"
        news = [f"{how} {name_ranks(ranks)} ({', '.join(map(str, lost[:8]))})"] if lost else []
        news += [f"{joined} joined"] * bool(joined)
        words = f"{'; '.join(news) or quote(self._cause or Exception('nobody has come'))}. "
        words += f"Going on with {self._comm.size} ranks from step {self._stepper.steps}"
        if not is_from_memory:
            spread = spread_item(self._items, self._training)
            why = f"{spread} is spread over the ranks" if spread else "no survivor held a whole step"
            repeated = max(each.steps for each in reports) - self._stepper.steps
            words += f", the newest checkpoint, since {why}. That repeats {repeated} steps"
        logger.log(logging.INFO if self._cause is None else logging.WARNING, "torchdist: %s.", words)

    def _stop_if_need_be(self, reports: list[Report], is_from_memory: bool) -> None:
        size, least = self._comm.size, self._elasticity.min_replicas
        why = next(filter(None, (each.objection for each in reports)), None)
        if why is None and size < least:
            why = f"only {size} ranks are left, and min_replicas is {least}"
        is_hopeless = self._comm.agree("re-forming", self._losses.are_too_many)
        if why is None and not is_hopeless:
            return
        if is_from_memory and self._archive.newest_steps() != self._stepper.steps:
            self._stepper.save()
            self._stepper.wait()
        if why is None:
            raise self._losses.error()
        if self._comm.rank == 0:
            with contextlib.suppress(OSError):
                print(
                    f"torchdist: {why}. Saved step {self._stepper.steps} in {self._archive.folder}",
                    file=sys.stderr,
                )
        raise SystemExit(EXIT_CODE)
