"""The interface by which `prepare` puts a model on the replicas, and checkpoints get at it."""

import contextlib
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from torchdist.strategies.common import models
from torchdist.strategies.common.gradients.comm_hooks import CommHook
from torchdist.strategies.setup import Setup
from torchdist.updater import Updater

_LOCAL = Updater()


class Choices(NamedTuple):
    """The arguments of `prepare` that a replicator acts on."""

    shard_update: bool
    sync_batchnorm: bool
    comm_hook: CommHook | None


class Replicator:
    """Places models, and chooses each optimizer's `Updater`. This base class has one replica."""

    precisions: tuple[str, ...] = ("bf16", "fp16")
    takes_comm_hooks = True

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self.setup, self.device = setup, device
        self.updaters: weakref.WeakKeyDictionary[Optimizer, Updater] = weakref.WeakKeyDictionary()

    def add(self, model: nn.Module, optimizers: tuple[Optimizer, ...], choices: Choices) -> None:
        """Prepare them, perhaps not for the first time. `setup.prepared` has what earlier calls did."""
        models.move(model, optimizers, self.device)

    def adopt(self, optimizer: Optimizer) -> None:
        """At the first step of an optimizer that trains a prepared model, and was itself never prepared."""

    def updater(self, optimizer: Optimizer) -> Updater:
        return self.updaters.get(optimizer, _LOCAL)

    def full_state(self, held: Any) -> dict[str, Any]:
        """For `strategy.state_dict`."""
        return self.updater(held).full_state(held) if isinstance(held, Optimizer) else held.state_dict()

    def before_saving(self) -> None:
        """Bring the tensors in this process up to date."""

    def restoring(self) -> contextlib.AbstractContextManager[None]:
        """Around each `checkpointer.restore()`."""
        return contextlib.nullcontext()
