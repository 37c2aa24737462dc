"""How models and optimizers give up and take back their state. A strategy that spreads it subclasses this."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchdist.collectives.communicator import Communicator
from torchdist.updater import Updater
from torchdist.variables import Variable


class Keeper:
    """`team` is the ranks that save together."""

    writes = True  # False for a worker whose saves the chief makes
    rank_offset = 0  # of the team's first rank in the job

    def __init__(self, team: Communicator, device: torch.device) -> None:
        self.team, self.device = team, device
        self.before_closing: list[Callable[[], None]] = []

    def updates(self) -> tuple[Any, bool]:
        """Something that changes with each update, and whether gradients are waiting for the next."""
        return None, False

    def own_state(self) -> dict[str, Any]:
        return {}

    def load_own_state(self, state: dict[str, Any]) -> None:
        """What `own_state` gave, perhaps under another strategy."""

    def before_saving(self) -> None:
        """Bring what this process holds up to date."""

    def confirm(self, objects: list[Any]) -> None:
        """Raise if the values that these objects hold cannot be trusted."""

    def before_restoring(self) -> None:
        """At each `restore`, whether or not there is a checkpoint."""

    def restored(self) -> None:
        """Everything has been loaded, or there was nothing to load."""

    def load_variable(self, variable: Variable, value: Tensor) -> None:
        variable._cell.write(value.to(variable.device, variable.dtype))

    def updater(self, optimizer: Optimizer) -> Updater:
        return Updater()
