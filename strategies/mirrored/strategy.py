"""The mirrored strategies, on one host and on several."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from torchdist import cluster as clusters
from torchdist.cluster import Cluster
from torchdist.embedding.peers import PeerStore
from torchdist.embedding.shards import TableStore
from torchdist.parameters import parameters_of
from torchdist.sharding import is_partial
from torchdist.strategies import relaunch
from torchdist.strategies.base import Strategy
from torchdist.strategies.common import devices
from torchdist.strategies.common.comm_hooks import CommHook
from torchdist.strategies.mirrored import compiling, overlap, sharding
from torchdist.strategies.mirrored.replicated import ReplicatedStrategy
from torchdist.updater import Updater

T = TypeVar("T")


class MultiWorkerMirroredStrategy(ReplicatedStrategy):
    name = "multi_worker_mirrored"
    _options = (*Strategy._options, "transport", "replicas_per_worker")

    def _resolve_cluster(self) -> Cluster:
        cluster = clusters.resolve()
        relaunch.start_replicas(cluster, self._settings)
        devices.check_enough_gpus(self._settings.get("device"), cluster.local_world_size or 1)
        return cluster

    def _start(self) -> torch.device:
        self._shards: weakref.WeakKeyDictionary[Optimizer, sharding.ShardedUpdater] = (
            weakref.WeakKeyDictionary()
        )
        return super()._start()

    def _prepare(
        self, model: nn.Module, optimizers: tuple[Optimizer, ...], shard_update: bool, sync_batchnorm: bool
    ) -> None:
        for optimizer in optimizers if shard_update else ():
            sharding.check_shardable(optimizer)
        self._replicate(
            model, optimizers, f"shard_update={shard_update}, sync_batchnorm={sync_batchnorm}", sync_batchnorm
        )
        if self._uses_backend:
            compiling.cut_graphs(overlap.bucket_bytes(self.device, None))
        for optimizer in optimizers if self.world_size > 1 else ():
            state = self._sharded_state(optimizer)
            if shard_update:
                state.shard_update(optimizer)

    def _use_comm_hook(self, model: nn.Module, hook: CommHook) -> None:
        if self.world_size > 1:
            self._team.barrier(f"prepare(comm_hook={hook.name})")
            self._gradients.use_hook(model, hook)

    def _adopt_unprepared(self, optimizer: Optimizer) -> None:
        super()._adopt_unprepared(optimizer)
        self._sharded_state(optimizer)

    def _sharded_state(self, optimizer: Optimizer) -> sharding.ShardedUpdater:
        if optimizer not in self._shards:
            self._shards[optimizer] = sharding.ShardedUpdater(optimizer, self._team)
        return self._shards[optimizer]

    def _make_table_store(self) -> TableStore:
        return PeerStore(self.device, self._team, self._gradients.table_factor)

    def _update_weights(
        self, optimizer: Optimizer, step: Callable[..., T], closure: Callable[[], Any] | None
    ) -> Any:
        shards = self._shards.get(optimizer)
        if shards is None or not shards.cuts_everything:
            return super()._update_weights(optimizer, step, closure)
        loss = None if closure is None else self._globalise(optimizer, closure)()
        shards.step(optimizer, step)
        return loss

    def _updater(self, optimizer: Optimizer) -> Updater:
        is_spread = optimizer in self._shards or any(map(is_partial, parameters_of(optimizer)))
        return self._sharded_state(optimizer) if is_spread else Updater()

    def _stop(self) -> None:
        if self._uses_backend:
            compiling.cut_graphs(None)
        super()._stop()

    def _whole_state(self, obj: Any) -> dict[str, Any]:
        if isinstance(obj, Optimizer):
            return self._updater(obj).full_state(obj)
        return super()._whole_state(obj)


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
