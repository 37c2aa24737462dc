"""Checkpoints of what the servers hold. The chief's crew moves it between them and the disk."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from torchdist.checkpoint.pieces import Same, Spread, Stored
from torchdist.embedding.shards import shard_of
from torchdist.strategies.common.keeping import StrategyKeeper
from torchdist.strategies.parameter_server.variables import RemoteVariableStore
from torchdist.variables import Variable

if TYPE_CHECKING:
    from torchdist.strategies.parameter_server.strategy import ParameterServerStrategy


class ServerKeeper(StrategyKeeper):
    def __init__(self, strategy: "ParameterServerStrategy") -> None:
        super().__init__(strategy, strategy._team)
        self._owner = strategy
        self.rank_offset = strategy.rank - self.team.rank
        self.writes = self.rank_offset == 0
        self._restores = 0
        self._loads = False  # whether this restore reaches the servers

    def before_saving(self) -> None:
        self.team.barrier("checkpointer.save()")  # so that every replica's updates of variables have arrived
        self._owner._copies.refresh()

    def before_restoring(self) -> None:
        """A chief that restarts must not take running servers back to an older checkpoint."""
        self._restores += 1
        is_done = self._owner._servers.call(0, "agree", key=self._mark()) is not None
        self._loads = self.writes and not self.team.broadcast_value(is_done, "checkpointer.restore()")

    def _mark(self) -> str:
        return f"Call {self._restores} of checkpointer.restore()"

    def restored(self) -> None:
        owner = self._owner
        if self._loads:
            owner._copies.refresh()
            self.team.barrier("the end of checkpointer.restore()")
        owner._servers.call(0, "agree", key=self._mark(), value=self._loads or None, waits=True)
        owner._copies.refresh(keeping_edits=False)

    def load_variable(self, variable: Variable, value: Tensor) -> None:
        if not isinstance(variable._cell, RemoteVariableStore):
            super().load_variable(variable, value)
        elif self._loads and self.team.rank == 0:
            variable._cell.set_alone(value.to(variable.dtype))

    def _parameter(self, parameter: Tensor, value: Tensor) -> Same | Spread:
        if not shard_of(parameter):
            return Same(value)
        return self._owner._tables.read(parameter, self.team.rank, self.team.size)

    def _read_parameter(self, parameter: Tensor, stored: Stored) -> Tensor:
        if (shard := shard_of(parameter)) is None:
            # Not in place, so that loading it counts as an edit, which the servers are sent.
            return stored.read()
        if self._loads:
            self._owner._tables.write(shard, stored, self.team.rank, self.team.size)
        shard.place.version = None
        return parameter.detach()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if (remote := self._owner._remote.get(optimizer)) is None:
            return super().optimizer_state(optimizer)
        return remote.state(optimizer, self.team.rank, self.team.size)

    def load_optimizer(self, optimizer: Optimizer, stored: dict[str, Any]) -> None:
        if (remote := self._owner._remote.get(optimizer)) is None:
            super().load_optimizer(optimizer, stored)
            return
        with remote.options_only():
            optimizer.load_state_dict(self.options(optimizer, stored))
        if self._loads:
            remote.send_state(optimizer, stored["state"], self.team.rank, self.team.size)
