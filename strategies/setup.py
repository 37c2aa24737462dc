"""What a strategy builds its parts from, and closing all of it again."""

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from torchdist import exiting
from torchdist.checkpoint.elasticity import Elasticity
from torchdist.cluster import Cluster
from torchdist.collectives.control.job import DEFAULT_TIMEOUT
from torchdist.collectives.mesh import Mesh
from torchdist.collectives.world import World
from torchdist.data import SliceTracker
from torchdist.data.feed import Feed
from torchdist.patches import Patches
from torchdist.randomness import RankSeeds
from torchdist.strategies import settings
from torchdist.strategies.common.models import Prepared
from torchdist.strategies.common.soundness import Soundness

Closer = Callable[[BaseException | None], object]  # is given the exception that is ending the job, if any


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


class Setup:
    """One strategy's settings and connection, and the records that its parts share."""

    def __init__(self, name: str, accepted: tuple[str, ...], options: dict[str, Any]) -> None:
        settings.refuse_foreign(name, accepted, options)
        self.name, self.accepted, self.settings = name, accepted, settings.resolve(accepted, options)
        self.timeout: float = self.settings.get("timeout", DEFAULT_TIMEOUT)
        self.tracker, self.prepared, self.patches = SliceTracker(), Prepared(), Patches()
        # Closing runs three lists, each from its end: work that needs the others, leaving, and what is left.
        self.before_leaving: list[Closer] = []
        self.on_close: list[Closer] = [lambda error: None if error else self.tracker.judge_evaluation(False)]
        self.after_leaving: list[Callable[[], object]] = [self.patches.undo]
        # With min_replicas: before the ranks change, and on all the new ones afterwards, given the new term.
        self.elasticity: Elasticity | None = None
        self.on_interruption: list[Callable[[], object]] = []
        self.on_regroup: list[Callable[[int], object]] = []
        self.on_resharding: list[Callable[[int], object]] = []  # later, once the old shards are set aside
        self.feeds: list[Iterable[Feed]] = []
        self.closes_with_uncaught = False  # whether closing at exit is told of an uncaught exception
        self.is_closed, self._pid = False, os.getpid()

    def connect(self, cluster: Cluster, world: World | None = None) -> Mesh:
        """Meet the other ranks, unless they have met in `world` already."""
        if world is None and cluster.servers and cluster.role != "evaluator":
            raise ValueError(
                f"The cluster has parameter servers, which {self.name} cannot use. Remove them from "
                "TF_CONFIG, or use the parameter_server strategy."
            )
        self.cluster, self.seeds = cluster, RankSeeds(cluster.rank)
        world = world or World.join(cluster, self.timeout)
        self.mesh = Mesh(world, self.settings.get("transport", "auto"), self.timeout)
        self.soundness = Soundness(self.mesh.step)
        self.on_close.append(self.mesh.close)
        self.on_regroup.append(lambda _: self.soundness.forget_faults())
        return self.mesh

    def note_group_call(self) -> None:
        """The loop sends tensors on `strategy.group`."""
        self.tracker.note_combining()
        if self.elasticity is not None:
            self.elasticity.note_group_call()

    def finish(self, error: BaseException | None) -> None:
        """Complete what is under way, such as a save."""
        with contextlib.ExitStack() as stack:
            for closer in self.before_leaving:
                stack.callback(closer, error)

    def close(self, error: BaseException | None) -> None:
        if self.is_closed or os.getpid() != self._pid:  # a forked child must leave the job alone
            return
        self.is_closed = True
        atexit.unregister(self.close_at_exit)
        try:
            self.finish(error)
        except BaseException as failure:
            error = error or failure
            raise
        finally:
            with contextlib.ExitStack() as stack:  # one that raises keeps no other from running
                for callback in self.after_leaving:
                    stack.callback(callback)
                while self.on_close:
                    stack.callback(self.on_close.pop(0), error)

    def close_at_exit(self) -> None:
        is_told = self.closes_with_uncaught and not hasattr(sys, "ps1")
        try:
            self.close(getattr(sys, "last_value", None) if is_told else None)
        except BaseException:
            traceback.print_exc()
            exiting.fail()
