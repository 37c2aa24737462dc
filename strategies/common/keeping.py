"""What a checkpoint holds of the strategy itself."""

from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from torchdist.checkpoint.keeper import Keeper
from torchdist.collectives.communicator import Communicator
from torchdist.updater import Updater

if TYPE_CHECKING:
    from torchdist.strategies.base import Strategy


class StrategyKeeper(Keeper):
    def __init__(self, strategy: "Strategy", team: Communicator) -> None:
        super().__init__(team, strategy.device)
        self._strategy = strategy

    def updates(self) -> tuple[Any, bool]:
        strategy = self._strategy
        return strategy._step_calls, strategy._unapplied and bool(strategy._optimizers)

    def updater(self, optimizer: Optimizer) -> Updater:
        return self._strategy._updater(optimizer)

    def confirm(self, objects: list[Any]) -> None:
        self._strategy._soundness.confirm(*objects)

    def own_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"global_step": int(self._strategy.global_step.read())}
        if (scaler := self._strategy._scaler) is not None:
            state["loss_scale"] = {"scale": float(scaler.scale), "good_steps": int(scaler.good_steps)}
        return state

    def load_own_state(self, state: dict[str, Any]) -> None:
        strategy = self._strategy
        self.load_variable(
            strategy.global_step, strategy.global_step.read().new_tensor(state.get("global_step", 0))
        )
        strategy._restored_scale = state.get("loss_scale", {})
        if strategy._scaler is not None:
            strategy._scaler.resume(**strategy._restored_scale)
