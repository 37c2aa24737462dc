"""Checkpoints go by way of the host, since on a pod every host must ask the devices for the same things."""

from typing import TYPE_CHECKING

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
