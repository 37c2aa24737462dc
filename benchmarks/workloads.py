"""The models that are timed, each with one global batch."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    row_shape: tuple[int, ...]
    rows: int  # for each rank
    steps: int  # in each round

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build()

    def batch(self, rank: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(rank)
        return torch.randn(self.rows, *self.row_shape, generator=generator), torch.randint(
            10, (self.rows,), generator=generator
        )


def mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _convnet() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 32, 1), (32, 64, 2), (64, 128, 2), (128, 256, 2), (256, 256, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


def _transformer() -> nn.Module:
    layers = [
        nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True, norm_first=True)
        for _ in range(4)
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 256, 10))


WORKLOADS = {
    "MLP": Workload(lambda: mlp(1024, 2048, 2048, 2048, 10), (1024,), 64, 3),
    "digits MLP": Workload(lambda: mlp(64, 128, 10), (64,), 32, 100),
    "convnet": Workload(_convnet, (3, 32, 32), 16, 3),
    "transformer": Workload(_transformer, (32, 256), 8, 3),
}


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    # A small rate keeps the one batch from being memorised, which would end in slow denormal gradients.
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
