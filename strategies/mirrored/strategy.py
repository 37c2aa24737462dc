"""The mirrored strategies, on one host and on several."""

from torch import nn
from torch.optim import Optimizer

from torchdist import cluster as clusters
from torchdist.parameters import parameters_of, takes_hooks
from torchdist.sharding import is_partial
from torchdist.strategies import relaunch, settings
from torchdist.strategies.base import Strategy
from torchdist.strategies.common import devices
from torchdist.strategies.common.gradients import overlap
from torchdist.strategies.common.gradients.all_reduce import AllReduceSync
from torchdist.strategies.common.replicas import Replicas, start_replica
from torchdist.strategies.common.replicator import Choices
from torchdist.strategies.common.sharded_updater import ShardedUpdater, check_shardable
from torchdist.strategies.mirrored import compiling
from torchdist.strategies.parts import Parts
from torchdist.strategies.setup import Setup
from torchdist.updater import Updater


class MirroredReplicas(Replicas):
    """Every replica applies the updates: all of them, or with `shard_update` and for tables its own part."""

    def add(self, model: nn.Module, optimizers: tuple[Optimizer, ...], choices: Choices) -> None:
        for optimizer in optimizers if choices.shard_update else ():
            check_shardable(optimizer)
        super().add(model, optimizers, choices)
        if self.gradients.has_channel:
            compiling.cut_graphs(overlap.bucket_bytes(self.device, None), self.setup.patches)
        for optimizer in filter(takes_hooks, optimizers) if self.comm.size > 1 else ():
            updater = self._sharded(optimizer)
            if choices.shard_update:
                updater.shard_update(optimizer)

    def _sharded(self, optimizer: Optimizer) -> ShardedUpdater:
        if not isinstance(updater := self.updaters.get(optimizer), ShardedUpdater):
            updater = self.updaters[optimizer] = ShardedUpdater(optimizer, self.comm, self.setup.patches)
        return updater

    def adopt(self, optimizer: Optimizer) -> None:
        super().adopt(optimizer)
        if takes_hooks(optimizer):
            self._sharded(optimizer)

    def updater(self, optimizer: Optimizer) -> Updater:
        # An optimizer of tables may be saved or loaded before it is prepared or has stepped.
        if (
            optimizer not in self.updaters
            and self.comm.size > 1
            and any(map(is_partial, parameters_of(optimizer)))
        ):
            self._sharded(optimizer)
        return super().updater(optimizer)


class MultiWorkerMirroredStrategy(Strategy):
    """Data parallelism, as with DDP, on any number of hosts. Each rank has one device and the whole model."""

    name = "multi_worker_mirrored"
    _options = (*settings.COMMON, "transport", "replicas_per_worker")
    _spans_hosts = True

    def _build(self, setup: Setup) -> Parts:
        cluster = clusters.resolve()
        relaunch.start_replicas(cluster, setup.settings)
        devices.check_enough_gpus(setup.settings.get("device"), cluster.local_world_size or 1)
        if not self._spans_hosts and cluster.local_world_size not in (None, cluster.world_size):
            raise ValueError(
                f"mirrored is for one host, but only {cluster.local_world_size} of the {cluster.world_size} "
                "ranks are on this one. Use multi_worker_mirrored, or name no strategy."
            )
        setup.connect(cluster)
        device = start_replica(setup)
        gradients = AllReduceSync(setup, device)
        return Parts(setup, device, gradients, MirroredReplicas(setup, device, gradients))


class MirroredStrategy(MultiWorkerMirroredStrategy):
    """The same on one host. Raises ValueError if the launcher says that the ranks are on several."""

    name = "mirrored"
    _spans_hosts = False
