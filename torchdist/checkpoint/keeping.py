"""The state of the last `checkpointer.step()`, in memory, for when a rank is lost.

Weights and moments are not copied: they are still that step's until the next update begins.
"""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from torchdist.callsite import warn
from torchdist.checkpoint import alike, copies, items
from torchdist.checkpoint.deputy import Deputy, Standing
from torchdist.checkpoint.draws import MOST_RANKS, Draws
from torchdist.checkpoint.training import Training
from torchdist.errors import quote
from torchdist.sharding import Block, Sharding, sharding_of

# Without min_replicas the copies are a courtesy, which ends if they keep taking this long, and this share.
_SLOW_SECONDS, _SLOW_SHARE, _SLOW_STEPS = 0.002, 0.02, 8
_CHIEFS_NEWS, _DREW = 64, 128  # flags, which share a byte with the checkpointer's

logger = logging.getLogger("torchdist")


def spread_item(held: list[items.Item], training: Training, moves_shards: bool = False) -> str | None:
    """The name of an object whose state no single rank has. With `moves_shards`, sharded weights pass."""

    def is_spread(shardings: Iterable[Sharding]) -> bool:
        return any(each.is_partial and not (moves_shards and isinstance(each, Block)) for each in shardings)

    def owns_state(optimizer: Optimizer) -> bool:
        updater = training.updater(optimizer)
        return updater.owns_state(optimizer) and (
            not moves_shards or is_spread(updater.state_shardings(optimizer).values())
        )

    for item in held:
        if (
            (item.kind == "module" and is_spread(map(sharding_of, item.held.parameters())))
            or (item.kind == "optimizer" and owns_state(item.held))
            or (item.kind == "variable" and item.held.synchronization == "on_read")
            or (item.kind == "loader" and item.held.sharded and item.held.has_stateful_stream)
        ):
            return item.name
    return None


@dataclass
class _Kept:
    """One step's state."""

    steps: int
    updates: int
    put_backs: list[copies.PutBack]
    checks: list[Callable[[], bool]]  # emptied once they have passed, since putting back would fail them
    standing: Standing


class Keeper:
    """Keeps one checkpointer's objects, between `begin` and `end`."""

    def __init__(self, held: list[items.Item], training: Training) -> None:
        self._items, self._training = held, training
        self._feeds = [item.held for item in held if isinstance(item, items.LoaderItem)]
        self._deputy: Deputy | None = None
        self._copiers: list[copies.Copier] | None = None
        self._kept: _Kept | None = None
        self._seals, self._slow_steps, self._latest = copies.Seals(), 0, 0.0
        self.draws: Draws | None = None  # only without min_replicas, where the same ranks will resume
        self.differing: str | None = None  # an object that has been seen to differ between ranks
        self._steps_since_start = 0
        self.is_active = False

    def _can_keep(self) -> bool:
        training = self._training
        return (
            training.keeps_steps
            and spread_item(self._items, training, training.elasticity is not None) is None
        )

    def is_replicated(self) -> bool:
        """Whether each rank has all the state."""
        return self._training.keeps_steps and spread_item(self._items, self._training) is None

    def begin(self, steps: int) -> None:
        """On all ranks together."""
        self.end()
        if self._can_keep():
            self._seals, self._steps_since_start = copies.Seals(), 0
            self._deputy, self.is_active = Deputy(self._feeds, self._training.comm), True
            self._copiers, self._kept = copies.copiers_for(self._items), None
            if self._training.elasticity is None and self._training.comm.size <= MOST_RANKS:
                self.draws = Draws(self._training.comm, self._training.device)
            if not self._training.updates()[1]:
                self._keep(steps, self._deputy.standing(is_current=True))

    def end(self) -> None:
        """What it has kept stays."""
        self.is_active = False
        if self._deputy is not None:
            self._deputy.close()

    def forget(self) -> None:
        self._kept = None

    def _keep(self, steps: int, standing: Standing) -> None:
        if self._copiers is None:
            return
        start, uncopied, training = time.perf_counter(), list[Tensor](), self._training
        try:
            put_backs = [take(uncopied) for take in self._copiers]
            checks = [self._seals.seal(uncopied), training.undo_point()]
        except Exception as error:
            if training.elasticity is not None:
                raise
            return self._give_up(quote(error))
        self._kept = _Kept(steps, training.updates()[0], put_backs, checks, standing)
        now = time.perf_counter()
        is_slow = now - start > _SLOW_SECONDS and now - start > _SLOW_SHARE * (now - self._latest)
        self._slow_steps, self._latest = (self._slow_steps + 1) * is_slow, now
        if self._slow_steps == _SLOW_STEPS and training.elasticity is None:
            self._give_up("it takes too long")

    def _give_up(self, why: str) -> None:
        self._copiers = self._kept = None
        logger.info(
            "No longer copying the small state at each step (%s). A loss goes back to a checkpoint", why
        )

    # At each step

    def keep(self, steps: int) -> int:
        """Before the ranks meet. Returns the flags for the news that this rank has for them."""
        assert self._deputy is not None
        has_news = self._deputy.look()
        self._keep(steps, self._deputy.standing(is_current=self._training.comm.rank == 0))
        return _CHIEFS_NEWS * has_news | _DREW * (self.draws is not None and self.draws.look())

    def hear(self, flags: int) -> None:
        """After they have."""
        assert self._deputy is not None
        self._deputy.hear(bool(flags & _CHIEFS_NEWS))
        if self._kept is not None and not self._kept.standing.is_current:
            self._kept.standing = self._deputy.standing(is_current=True)
        if self.draws is not None:
            self.draws.hear(bool(flags & _DREW))
        self._steps_since_start += 1
        if alike.is_due(self._steps_since_start):
            self._compare()

    def _compare(self) -> None:
        found = alike.differing(alike.own_items(self._items, self._training), self._training)
        if found and not self.differing and self._training.elasticity and self._training.comm.rank == 0:
            warn(
                f"{found} differs between ranks. With min_replicas a lost rank's is gone, and a joiner gets "
                "a member's. Update it alike on every rank, with values from strategy.reduce or gather."
            )
        self.differing = self.differing or found

    # After a loss

    def whole(self) -> tuple[int, bool] | None:
        """The step that this rank can go back to, and whether it had heard the chief's part of that."""
        kept, training = self._kept, self._training
        if (
            kept is None
            or kept.updates != training.updates()[0]
            or not kept.standing.is_complete
            or not self._can_keep()
            or not all(check() for check in kept.checks)
        ):
            return None
        return kept.steps, kept.standing.is_current

    def put_back(self, as_chief: bool) -> None:
        """Only once `whole` has said that it can. `as_chief` also sets the loaders and the generators."""
        assert self._kept is not None and self._deputy is not None
        self._kept.checks = []
        for put_back in self._kept.put_backs:
            put_back()
        if as_chief:
            self._deputy.take_chiefs_place(self._kept.standing)
