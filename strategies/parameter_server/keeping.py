"""Checkpoints of what the servers hold. The chief's crew moves it between them and the disk."""

from typing import TYPE_CHECKING

from torch import Tensor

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

    def before_saving(self) -> None:
        self.team.barrier("checkpointer.save()")  # so that every replica's updates of variables have arrived
        self._owner._copies.refresh()

    def before_restoring(self) -> None:
        """A chief that restarts must not take running servers back to an older checkpoint."""
        self._restores += 1
        is_done = self._owner._servers.call(0, "agree", key=self._mark()) is not None
        self._owner._servers.takes_restore = self.writes and not self.team.broadcast_value(
            is_done, "checkpointer.restore()"
        )

    def _mark(self) -> str:
        return f"Call {self._restores} of checkpointer.restore()"

    def restored(self) -> None:
        owner = self._owner
        if self._owner._servers.takes_restore:
            owner._copies.refresh()
            self.team.barrier("the end of checkpointer.restore()")
        owner._servers.call(
            0, "agree", key=self._mark(), value=self._owner._servers.takes_restore or None, waits=True
        )
        owner._copies.refresh(keeping_edits=False)

    def load_variable(self, variable: Variable, value: Tensor) -> None:
        if not isinstance(variable._cell, RemoteVariableStore):
            super().load_variable(variable, value)
        elif self._owner._servers.takes_restore and self.team.rank == 0:
            variable._cell.set_alone(value.to(variable.dtype))
