"""The mirrored strategies, on one host and on several."""

from torchdist import cluster as clusters
from torchdist.randomness import RankSeeds
from torchdist.strategies import relaunch, settings
from torchdist.strategies.base import Strategy
from torchdist.strategies.common import devices
from torchdist.strategies.common.elastic import Elastic
from torchdist.strategies.common.gradients.all_reduce import AllReduceSync
from torchdist.strategies.common.replicas import start_replica
from torchdist.strategies.common.sharded.replica import ReplicaDistributor
from torchdist.strategies.mirrored.replicas import MirroredReplicas
from torchdist.strategies.parts import Parts
from torchdist.strategies.setup import Setup


class MultiWorkerMirroredStrategy(Strategy):
    """Data parallelism, as with DDP, on any number of hosts. Each rank has one device."""

    name = "multi_worker_mirrored"
    _options = (
        *settings.COMMON,
        "transport",
        "replicas_per_worker",
        "tensor_parallel",
        "min_replicas",
        "join",
    )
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
        size = setup.settings.get("tensor_parallel", 1) if cluster.world_size > 1 else 1
        if cluster.world_size % size:
            raise ValueError(
                f"tensor_parallel={size} does not divide the {cluster.world_size} ranks. Start a multiple "
                "of it."
            )
        if settings.is_elastic(setup.settings):
            Elastic(setup, cluster)
        else:
            setup.connect(cluster)
        mesh, distributor = setup.mesh, None
        device = start_replica(setup)
        if size > 1:
            mesh.divide(size)
            setup.seeds = RankSeeds(mesh.batch.rank)
            distributor = ReplicaDistributor(setup, device)
        gradients = AllReduceSync(setup, device)
        return Parts(
            setup, device, gradients, MirroredReplicas(setup, device, gradients), distributor=distributor
        )


class MirroredStrategy(MultiWorkerMirroredStrategy):
    """The same on one host. Raises ValueError if the launcher says that the ranks are on several."""

    name = "mirrored"
    _spans_hosts = False
