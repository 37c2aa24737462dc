"""What `prepare` does under the mirrored strategies."""

import functools

from torch import nn
from torch.optim import Optimizer

from torchdist.parameters import parameters_of, takes_hooks
from torchdist.raw import is_dtensor
from torchdist.sharding import is_partial
from torchdist.strategies.common import replication
from torchdist.strategies.common.gradients import overlap
from torchdist.strategies.common.replicas import Replicas
from torchdist.strategies.common.replicator import Choices
from torchdist.strategies.common.sharded import choosing, fsdp, superseded
from torchdist.strategies.common.sharded.replica import share_draws, warn_of_broken_ties
from torchdist.strategies.common.sharded.weights import ShardedWeights
from torchdist.strategies.common.sharded_updater import check_shardable, holds_dtensors
from torchdist.strategies.mirrored import compiling
from torchdist.updater import Updater


class MirroredReplicas(Replicas):
    """Every replica applies the updates: all of them, or its own part of whatever is sharded."""

    takes_dtensors = keeps_steps = True

    @functools.cached_property
    def _weights(self) -> ShardedWeights:
        return ShardedWeights(self.setup, self.device, self.gradients)

    def _shard_group_size(self, model: nn.Module, choices: Choices) -> int | None:
        """The replicas over which this call is to shard the weights, if it is to."""
        replicas, asked = self.setup.mesh.grad.size, choices.shard_weights
        count = choosing.shard_group_size(asked, replicas if replicas > 1 else None)
        is_done = any(map(fsdp.is_unit, model.modules())) or any(
            map(self.gradients.registry.is_sharded, model.parameters())
        )
        will_grow = self.comm.is_elastic and (asked is True or (asked or 1) > 1)
        return count if (count > 1 or will_grow) and not is_done else None

    def check(self, model: nn.Module, optimizers: tuple[Optimizer, ...], choices: Choices) -> None:
        super().check(model, optimizers, choices)
        shards, is_ours = (
            self._shard_group_size(model, choices) is not None,
            self.gradients.registry.is_sharded,
        )
        if (elasticity := self.setup.elasticity) is not None:
            if any(is_dtensor(each) and not is_ours(each) for each in model.parameters()):
                elasticity.refuse("A model that was not sharded by prepare(shard_weights=...)")
            if shards and elasticity.is_running:
                elasticity.refuse("A model that is sharded inside checkpointer.run's function")
            if choices.comm_hook is not None and choices.comm_hook.has_state:
                elasticity.refuse(f"The state of {choices.comm_hook.name}")
        for optimizer in optimizers if choices.shard_update or shards else ():
            check_shardable(optimizer, "shard_weights" if shards else "shard_update=True")
        if choices.comm_hook is not None and (shards or any(map(is_dtensor, model.parameters()))):
            raise ValueError(
                "comm_hook replaces the all-reduce of whole gradients, which a sharded or split model lacks. "
                "Leave it out."
            )
        if shards:
            planned = set().union(*choosing.plan(model, choices.shard_units).values())
            for name, parameter in model.named_parameters():
                if id(parameter) in self.gradients.registry.owners:
                    raise ValueError(
                        f"{name} has been prepared already, whole. Pass shard_weights the first time."
                    )
                if parameter in planned and (
                    parameter._backward_hooks or parameter._post_accumulate_grad_hooks
                ):
                    raise ValueError(
                        f"{name} has a gradient hook, which a sharded weight would never call. "
                        "Change its gradient after strategy.backward instead."
                    )

    def _shard(self, model: nn.Module, optimizers: tuple[Optimizer, ...], choices: Choices) -> None:
        mesh, parameters = self.setup.mesh, list(model.parameters())
        made = set(filter(self.gradients.registry.is_sharded, parameters))
        if mesh.replica_size > 1 and model not in self.setup.prepared:
            warn_of_broken_ties(model)
        if (replicas := self._shard_group_size(model, choices)) is not None:
            replication.compare(model, optimizers, choices.describe(model), self.comm)
            for optimizer in optimizers:
                replication.copy_optimizer_from_chief(optimizer, self.comm)
            self._weights.shard(model, choices, replicas, self.device_mesh)
            parameters = list(model.parameters())
            for optimizer in (*optimizers, *self.setup.prepared.optimizers):
                superseded.repoint(optimizer)
            made = set(filter(self.gradients.registry.is_sharded, parameters))
        elif any(map(fsdp.is_unit, model.modules())):
            self._weights.adopt(model)
        if choices.autocast is not None and any(map(self.gradients.registry.is_sharded, parameters)):
            self._weights.use_precision(model, choices.autocast)
        if any(is_partial(each) and each not in made for each in parameters) and (
            mesh.replica_size > 1 or any(map(is_dtensor, parameters))
        ):
            replication.compare(model, optimizers, choices.describe(model), self.comm)
            replication.copy_parts_from_chiefs([each for each in parameters if each not in made], mesh)

    def add(self, model: nn.Module, optimizers: tuple[Optimizer, ...], choices: Choices) -> None:
        self._shard(model, optimizers, choices)
        for optimizer in filter(holds_dtensors, optimizers):
            self.stateless.add(optimizer)  # each rank's is its own part
        super().add(model, optimizers, choices)
        share_draws(self.setup.mesh.tensor, self.device)
        if self.gradients.has_channel and not any(map(is_dtensor, model.parameters())):
            compiling.cut_graphs(overlap.bucket_bytes(self.device, None), self.setup.patches)
        for optimizer in filter(takes_hooks, optimizers) if self.comm.is_plural else ():
            updater = self.sharded_updater(optimizer)
            if choices.shard_update:
                updater.shard_update(optimizer)

    def adopt(self, optimizer: Optimizer) -> None:
        super().adopt(optimizer)
        if holds_dtensors(optimizer):
            check_shardable(optimizer, "A sharded or split model")
            self.sharded_updater(optimizer).follow_plain_steps(optimizer, self.setup.patches)
        elif takes_hooks(optimizer):
            self.sharded_updater(optimizer)

    def updater(self, optimizer: Optimizer) -> Updater:
        # An optimizer of tables may be saved or loaded before it is prepared or has stepped.
        if (
            optimizer not in self.updaters
            and self.comm.is_plural
            and not holds_dtensors(optimizer)
            and any(map(is_partial, parameters_of(optimizer)))
        ):
            self.sharded_updater(optimizer)
        return super().updater(optimizer)
