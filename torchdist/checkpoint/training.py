"""What a checkpointer asks of the strategy."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchdist import arguments
from torchdist.checkpoint.elasticity import Elasticity
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.control.job import DEFAULT_TIMEOUT
from torchdist.collectives.peers import check_timeout
from torchdist.updater import Updater


def default_timeout() -> float:
    """Of a process with no strategy."""
    text = arguments.variable("TORCHDIST_TIMEOUT")
    try:
        return check_timeout(float(text or DEFAULT_TIMEOUT))
    except ValueError:
        raise ValueError(f"TORCHDIST_TIMEOUT={text!r:.40} must be a number of seconds.") from None


class Training:
    """The run that is being saved. This base class is that of a process with no strategy."""

    keeps_steps = False  # whether each rank has the weights, and so could save them without the others
    elasticity: Elasticity | None = None

    def __init__(self, comm: Communicator, device: torch.device, timeout: float, first_rank: int = 0) -> None:
        """`comm` has the ranks that save together. They write only if they start at the job's rank 0."""
        self.comm, self.device, self.first_rank, self.writes = comm, device, first_rank, first_rank == 0
        self.timeout, self.replica_size = timeout, 1
        self.before_closing: list[Callable[[], None]] = []
        self._archives: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    def register(self, archive: Any) -> None:
        self._archives[archive] = None

    def archives(self) -> list[Any]:
        """Those of the checkpointers that have been used."""
        return list(self._archives)

    def neighbours(self) -> Communicator | None:
        """In a large job, the ranks on this host, if it has several."""
        return None

    def undo_point(self) -> Callable[[], bool]:
        """Returns how to forget a GPU's later faults, which says whether none is left."""
        return lambda: True

    def updater(self, optimizer: Optimizer) -> Updater:
        return Updater()

    def models(self) -> list[nn.Module]:
        """The prepared ones."""
        return []

    def updates(self) -> tuple[int, bool]:
        """How often optimizers have stepped, and whether gradients are waiting for the next step."""
        return 0, False

    def state(self) -> dict[str, Any]:
        """What the strategy itself must remember."""
        return {}

    def load(self, state: dict[str, Any]) -> None:
        """Take what `state` gave, perhaps under another strategy."""

    def before_saving(self) -> None:
        """Bring what this process holds up to date."""

    def confirm(self, objects: list[Any]) -> None:
        """Raise if the values that these objects hold cannot be trusted."""

    def restoring(self) -> contextlib.AbstractContextManager[None]:
        """Around each `restore`, whether or not it finds a checkpoint."""
        return contextlib.nullcontext()
