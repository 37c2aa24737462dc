"""Checkpoints go by way of the host, since on a pod every host must ask the devices for the same things."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchdist.checkpoint.pieces import Same, Spread
from torchdist.strategies.common.keeping import StrategyKeeper

if TYPE_CHECKING:
    from torchdist.strategies.tpu.strategy import TPUStrategy


class XlaKeeper(StrategyKeeper):
    def __init__(self, strategy: "TPUStrategy") -> None:
        super().__init__(strategy, strategy._team)
        self._runtime = strategy._runtime

    def before_saving(self) -> None:
        self._runtime.launch()

    def restored(self) -> None:
        self._runtime.launch()

    def _parameter(self, parameter: Tensor, value: Tensor) -> Same | Spread:
        return Same(value.cpu())

    def module_state(self, module: nn.Module) -> dict[str, Any]:
        state = super().module_state(module)
        return {
            name: Same(value.detach().cpu()) if isinstance(value, Tensor) else value
            for name, value in state.items()
        }

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        whole = super().optimizer_state(optimizer)
        for position, entries in whole["state"].items():
            for value in entries.values() if isinstance(position, int) else ():
                if isinstance(value, Same):
                    value.tensor = value.tensor.cpu()
        return whole
