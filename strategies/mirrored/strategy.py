"""The mirrored strategies, on one host and on several."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchdist import cluster as clusters
from torchdist.checkpoint.keeper import Keeper
from torchdist.cluster import Cluster
from torchdist.eager import eager
from torchdist.embedding.peers import PeerStore
from torchdist.embedding.shards import Store, partial_shard_of, shard_of
from torchdist.parameters import parameters_of
from torchdist.strategies import replicating
from torchdist.strategies.base import Strategy
from torchdist.strategies.common import combining, devices, models, tables, weighting
from torchdist.strategies.common.batchnorm import GlobalBatchNorm
from torchdist.strategies.common.replication import (
    copy_model_from_chief,
    copy_optimizer_from_chief,
    refuse_divergent_modules,
)
from torchdist.strategies.common.weighting import Count, Weight
from torchdist.strategies.mirrored import sharding
from torchdist.strategies.mirrored.keeping import MirroredKeeper
from torchdist.strategies.mirrored.synchroniser import Synchroniser

T = TypeVar("T")


class MultiWorkerMirroredStrategy(Strategy):
    name = "multi_worker_mirrored"
    _options = (*Strategy._options, "transport", "replicas_per_worker")

    def _resolve_cluster(self) -> Cluster:
        cluster = clusters.resolve()
        replicating.start_replicas(cluster, self._settings)
        devices.check_enough_gpus(self._settings.get("device"), cluster.local_world_size or 1)
        return cluster

    def _start(self) -> torch.device:
        hosts, transport = self._world.hosts, self._settings.get("transport", "auto")
        local_size = self.cluster.local_world_size or hosts.count(hosts[self.rank])
        device = devices.choose(
            self._settings.get("device"), self.local_rank, local_size, self.world_size == 1
        )
        if device.type not in ("cpu", "cuda") or transport == {"cpu": "nccl", "cuda": "shm"}[device.type]:
            raise ValueError(
                f"transport={transport!r} cannot carry a model on {device}. Use transport='auto', on a CPU "
                "or a CUDA GPU."
            )
        signature = f"get_strategy({self.name!r}, device={device.type!r})"
        self._world.start_default_group(
            self._team, signature, devices.backend(device, transport), self._timeout
        )
        self._gradients = Synchroniser(self._team, self._passes, self._diverge, lambda: self._syncing)
        self._batch_norm = GlobalBatchNorm(self._team, self._passes)
        self._shards: weakref.WeakKeyDictionary[Optimizer, sharding.ShardedState] = (
            weakref.WeakKeyDictionary()
        )
        self._last_weight: Weight = 1 / self.world_size
        self._step_hook = (
            register_optimizer_step_pre_hook(self._before_any_step) if self.world_size > 1 else None
        )
        return device

    def _prepare(
        self, model: nn.Module, optimizers: tuple[Optimizer, ...], shard_update: bool, sync_batchnorm: bool
    ) -> None:
        if self.world_size > 1:
            refuse_divergent_modules(model)
        if shard_update:
            for optimizer in optimizers:
                sharding.check_shardable(optimizer)
        copy_model_from_chief(
            model, optimizers, f"shard_update={shard_update}, sync_batchnorm={sync_batchnorm}", self._team
        )
        self._gradients.add(model)
        if sync_batchnorm and self.world_size > 1:
            self._batch_norm.install(model)
        for optimizer in optimizers:
            if optimizer not in self._optimizers:
                copy_optimizer_from_chief(optimizer, self._team)
                self._gradients.watch_learning_rates(optimizer)
            if self.world_size > 1:
                state = self._sharded_state(optimizer)
                if shard_update:
                    state.shard_update(optimizer)

    def _sharded_state(self, optimizer: Optimizer) -> sharding.ShardedState:
        if optimizer not in self._shards:
            self._shards[optimizer] = sharding.ShardedState(optimizer, self._team)
        return self._shards[optimizer]

    def _trains(self, parameter: Tensor) -> bool:
        shard = shard_of(parameter)
        return self._gradients.owns(parameter) if shard is None else shard.store is self._table_store

    def _make_table_store(self) -> Store:
        return PeerStore(self.device, self._team, self._gradients.table_factor)

    @eager
    def _backward(
        self,
        loss: Tensor,
        count: Count,
        reduction: str,
        batch: Any,
        scale: Tensor | None,
        options: dict[str, Any],
    ) -> None:
        self._diverge()
        if self._has_sharded_tables:
            tables.check_only_looked_up(loss)
        part = self._slice_for("backward", batch, weighs=count is None and reduction == "mean", trains=True)
        if reduction == "sum":
            weight: Weight = float(not weighting.is_stand_in(part))
        else:
            weight = weighting.share(count, part, self._team, self.device, "backward", of_nothing=0.0)
        self._last_weight = weight
        # A replica with nothing to learn from may well return a constant.
        constant = not loss.requires_grad and (isinstance(weight, Tensor) or weight == 0)
        with self._batch_norm.during_backward(part), self._gradients.collecting(loss, options):
            if not constant:
                with weighting.guarding_weightless(loss, weight):
                    weighting.run_backward(loss, weight if scale is None else weight * scale, options)
        if scale is None:  # the loss scaler changes them too
            self._gradients.note_addends()

    @eager
    def _settle_gradients(self, parameters: Iterable[Tensor], stepping: Optimizer | None = None) -> bool:
        return self._gradients.settle(parameters, stepping)

    def _globalise(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """An optimizer may branch on the loss, as LBFGS does, so all replicas must see the same."""

        def global_closure() -> Any:
            self._last_weight = 1 / self.world_size
            with torch.enable_grad():
                loss = closure()
            self._settle_gradients(parameters_of(optimizer))
            return (
                None
                if loss is None
                else combining.reduce_weighted(loss, "mean", self._last_weight, self._team)
            )

        return global_closure

    def _update_weights(
        self, optimizer: Optimizer, step: Callable[..., T], closure: Callable[[], Any] | None
    ) -> Any:
        shards = self._shards.get(optimizer)
        if shards is None or not shards.cuts_everything:
            return step() if closure is None else step(self._globalise(optimizer, closure))
        loss = None if closure is None else self._globalise(optimizer, closure)()
        shards.step(optimizer, step)
        return loss

    @eager
    def _before_any_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Keeps the replicas together under an optimizer made after `prepare`, as is usual with DDP."""
        if optimizer in self._optimizers:
            return None
        parameters = list(parameters_of(optimizer))
        if not any(map(self._trains, parameters)):
            if not self._team.refusing and any(map(self._gradients.is_loose, parameters)):
                self._passes.warn_once("loose", str(models.stranger(parameters[0])))
            return None
        self._team.check_allowed("optimizer.step()")
        if optimizer not in self._shards:
            tables.adopt_optimizer(optimizer)
            self._sharded_state(optimizer)
            self._gradients.watch_learning_rates(optimizer)
        if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
            self._settle_gradients(parameters)
            return None
        return args[:1], {**kwargs, "closure": self._globalise(optimizer, closure)}

    def _spread(self, optimizer: Optimizer) -> sharding.ShardedState | None:
        """None if every replica has all of its state."""
        cut = optimizer in self._shards and self._shards[optimizer].cuts_everything
        return (
            self._sharded_state(optimizer)
            if cut or any(map(partial_shard_of, parameters_of(optimizer)))
            else None
        )

    def _make_keeper(self) -> Keeper:
        return MirroredKeeper(self, self._team, self._spread)

    def _whole_state(self, obj: Any) -> dict[str, Any]:
        if isinstance(obj, Optimizer) and (shards := self._spread(obj)):
            return shards.whole_state(obj)
        state = super()._whole_state(obj)
        if isinstance(obj, nn.Module) and self.world_size > 1 and not self._team.refusing:
            # Without sync_batchnorm each replica keeps statistics of its own. As in DDP, the chief's count.
            names = [name for name in self._batch_norm.unsynchronised_buffers(obj) if name in state]
            if names:
                state = copy.copy(state)
                state.update({name: state[name].clone() for name in names})
                self._team.copy_from_chief(
                    [state[name] for name in names], f"state_dict({len(names)} buffers)"
                )
        return state

    @contextlib.contextmanager
    def local(self) -> Iterator[None]:
        with super().local(), self._gradients.set_aside():
            yield

    def _stop(self) -> None:
        self._gradients.close()
        if self._step_hook is not None:
            self._step_hook.remove()


class MirroredStrategy(MultiWorkerMirroredStrategy):
    name = "mirrored"

    def _resolve_cluster(self) -> Cluster:
        cluster = super()._resolve_cluster()
        if cluster.local_world_size not in (None, cluster.world_size):
            raise ValueError(
                f"mirrored is for one host, but only {cluster.local_world_size} of the {cluster.world_size} "
                "ranks are on this one. Use multi_worker_mirrored, or name no strategy."
            )
        return cluster
