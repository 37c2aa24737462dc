"""The interface by which `prepare` puts a model on the replicas, and checkpoints get at it."""

import contextlib
import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from torchdist.raw import is_dtensor
from torchdist.strategies.common import models
from torchdist.strategies.common.gradients.comm_hooks import CommHook
from torchdist.strategies.common.sharded import choosing, dtensors, meshes, states, superseded
from torchdist.strategies.common.sharded_updater import ShardedUpdater, check_shardable, holds_dtensors
from torchdist.strategies.setup import Setup
from torchdist.updater import Updater, in_key_order

_LOCAL = Updater()


class Choices(NamedTuple):
    """The arguments of `prepare` that a replicator acts on."""

    shard_update: bool
    sync_batchnorm: bool
    comm_hook: CommHook | None
    shard_weights: Any = False
    shard_units: list[nn.Module] | None = None
    autocast: torch.dtype | None = None

    def describe(self, model: nn.Module) -> str:
        """What must be the same on every rank."""
        names = {module: name for name, module in model.named_modules()}
        units = self.shard_units and sorted(names[each] for each in self.shard_units)
        words = f"shard_update={self.shard_update}, sync_batchnorm={self.sync_batchnorm}"
        return words + f", shard_weights={self.shard_weights}, shard_units={units}" * bool(self.shard_weights)


class Replicator:
    """Places models, and chooses each optimizer's `Updater`. This base class has one replica."""

    precisions: tuple[str, ...] = ("bf16", "fp16")
    takes_comm_hooks = True
    keeps_steps = False  # whether any rank could save what is replicated without the others
    takes_dtensors = True  # from fully_shard or parallelize_module

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self.setup, self.device = setup, device
        self.updaters: weakref.WeakKeyDictionary[Optimizer, Updater] = weakref.WeakKeyDictionary()
        setup.on_regroup.append(lambda _: vars(self).pop("device_mesh", None))

    def add(self, model: nn.Module, optimizers: tuple[Optimizer, ...], choices: Choices) -> None:
        """Prepare them, perhaps not for the first time. `setup.prepared` has what earlier calls did."""
        models.move(model, optimizers, self.device)
        if any(map(is_dtensor, model.parameters())):
            states.guard(model)
            dtensors.mend(self.setup.patches)
            for optimizer in filter(holds_dtensors, optimizers):
                self.sharded_updater(optimizer)

    def check(self, model: nn.Module, optimizers: tuple[Optimizer, ...], choices: Choices) -> None:
        """Raise for what `add` could not do, before anything is changed."""
        choosing.shard_group_size(choices.shard_weights, None)
        if any(map(is_dtensor, model.parameters())):
            self._check_takes_dtensors("A model from fully_shard or parallelize_module")
        for optimizer in filter(holds_dtensors, optimizers):
            check_shardable(optimizer, "A sharded or split model")

    def _check_takes_dtensors(self, what: str) -> None:
        if not self.takes_dtensors:
            raise ValueError(
                f"{what} needs DTensors, which {self.setup.name} cannot train. Use a mirrored strategy."
            )

    @functools.cached_property
    def device_mesh(self) -> Any:
        self._check_takes_dtensors("device_mesh")
        if not torch.distributed.is_initialized():
            self.setup.mesh.start_default_group("device_mesh", "gloo")
        return meshes.whole(self.setup.mesh, self.device)

    def sharded_updater(self, optimizer: Optimizer) -> ShardedUpdater:
        if not isinstance(updater := self.updaters.get(optimizer), ShardedUpdater):
            updater = self.updaters[optimizer] = ShardedUpdater(
                optimizer, self.setup.mesh.step, self.setup.patches
            )
        return updater

    def adopt(self, optimizer: Optimizer) -> None:
        """At the first step of an optimizer that trains a prepared model, and was itself never prepared."""

    def updater(self, optimizer: Optimizer) -> Updater:
        if optimizer not in self.updaters and self.setup.prepared.has_dtensors:
            superseded.repoint(optimizer)  # it is saved or loaded before its first step
            if holds_dtensors(optimizer):
                check_shardable(optimizer, "A sharded or split model")
                self.sharded_updater(optimizer)
        return self.updaters.get(optimizer, _LOCAL)

    def full_state(self, held: Any, keeps: bool = True) -> dict[str, Any]:
        """For `strategy.state_dict`. A rank that `keeps` nothing only takes part."""
        if isinstance(held, nn.Module) and any(map(is_dtensor, held.parameters())):
            return states.whole(held, keeps)
        if isinstance(held, Optimizer):
            return in_key_order(held, self.updater(held).full_state(held))
        state: dict[str, Any] = held.state_dict()
        return state

    def before_saving(self) -> None:
        """Bring the tensors in this process up to date."""

    def restoring(self) -> contextlib.AbstractContextManager[None]:
        """Around each `checkpointer.restore()`."""
        return contextlib.nullcontext()
