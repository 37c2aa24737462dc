"""One process and one device: plain PyTorch behind the same calls."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchdist import cluster as clusters
from torchdist.cluster import Cluster
from torchdist.strategies.base import Strategy
from torchdist.strategies.common import devices
from torchdist.strategies.common.weighting import Count, run_backward


class OneDeviceStrategy(Strategy):
    name = "one_device"
    _distributes_variables = False

    def _resolve_cluster(self) -> Cluster:
        cluster = clusters.resolve()
        if cluster.role == "evaluator":  # it stands outside the training group
            return dataclasses.replace(cluster, rank=0, world_size=1, local_world_size=1)
        if cluster.world_size > 1:
            raise ValueError(
                f"one_device was chosen, but the launcher started {cluster.world_size} processes, and each "
                "would train its own copy. Use the mirrored strategy (or name none), or start the script "
                "with python."
            )
        return cluster

    def _start(self) -> torch.device:
        device = devices.choose(self._settings.get("device"), local_rank=0, local_size=1, alone=True)
        if self.cluster.launcher != "none":
            self._mesh.start_default_group("get_strategy()", devices.backend(device))
        return device

    def _prepare(
        self, model: nn.Module, optimizers: tuple[Optimizer, ...], shard_update: bool, sync_batchnorm: bool
    ) -> None:
        """One replica holds everything already."""

    def _backward(
        self,
        loss: Tensor,
        count: Count,
        reduction: str,
        batch: Any,
        scale: Tensor | None,
        options: dict[str, Any],
    ) -> None:
        if scale is None:
            loss.backward(**options)
        else:
            run_backward(loss, scale, options)


class DefaultStrategy(OneDeviceStrategy):
    """Stands in where a library asks for the current strategy and the program has made none."""

    def _resolve_cluster(self) -> Cluster:
        return Cluster()

    def _start(self) -> torch.device:
        return torch.get_default_device()

    def _announce(self) -> None:
        """It must not count as the program's own."""
