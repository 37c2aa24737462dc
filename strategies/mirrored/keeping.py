"""Checkpoints of optimizers whose state is spread over the replicas."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchdist.checkpoint.pieces import Region
from torchdist.collectives.communicator import Communicator
from torchdist.strategies.base import Strategy
from torchdist.strategies.common.keeping import StrategyKeeper
from torchdist.strategies.mirrored.sharding import ShardedState


class MirroredKeeper(StrategyKeeper):
    def __init__(
        self, strategy: Strategy, team: Communicator, find: Callable[[Optimizer], ShardedState | None]
    ) -> None:
        super().__init__(strategy, team)
        self._find = find

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        shards = self._find(optimizer)
        return super().optimizer_state(optimizer) if shards is None else shards.spread_state(optimizer)

    def _regions(self, optimizer: Optimizer) -> dict[Tensor, Region]:
        shards = self._find(optimizer)
        return {} if shards is None else shards.regions(optimizer)

    def load_optimizer(self, optimizer: Optimizer, stored: dict[str, Any]) -> None:
        if (shards := self._find(optimizer)) is None:
            super().load_optimizer(optimizer, stored)
        else:
            with shards.handling_shares():
                super().load_optimizer(optimizer, stored)
