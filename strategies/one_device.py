"""One process and one device: plain PyTorch behind the same calls."""

import dataclasses

import torch

from torchdist import cluster as clusters
from torchdist.strategies.base import Strategy
from torchdist.strategies.common import devices
from torchdist.strategies.common.gradients.sync import GradientSync
from torchdist.strategies.common.replicator import Replicator
from torchdist.strategies.parts import Parts
from torchdist.strategies.setup import Setup


def _plain_parts(setup: Setup, device: torch.device) -> Parts:
    parts = Parts(setup, device, GradientSync(), Replicator(setup, device))
    parts.variables.is_distributed = False
    return parts


class OneDeviceStrategy(Strategy):
    """Trains in this process alone, on `device`. Raises ValueError if the launcher started several."""

    name = "one_device"

    def _build(self, setup: Setup) -> Parts:
        cluster = clusters.resolve()
        if cluster.role == "evaluator":  # it stands outside the training group
            cluster = dataclasses.replace(cluster, rank=0, world_size=1, local_world_size=1)
        if cluster.world_size > 1:
            raise ValueError(
                f"one_device was chosen, but the launcher started {cluster.world_size} processes, and each "
                "would train its own copy. Use the mirrored strategy (or name none), or start the script "
                "with python."
            )
        mesh = setup.connect(cluster)
        device = devices.choose(setup.settings.get("device"), local_rank=0, local_size=1, alone=True)
        if cluster.launcher != "none":
            mesh.start_default_group("get_strategy()", devices.backend(device))
        return _plain_parts(setup, device)


class DefaultStrategy(OneDeviceStrategy):
    """Stands in where a library asks for the current strategy and the program has made none."""

    _becomes_current = False

    def _build(self, setup: Setup) -> Parts:
        setup.connect(clusters.Cluster()).connection.hide()
        return _plain_parts(setup, torch.get_default_device())
