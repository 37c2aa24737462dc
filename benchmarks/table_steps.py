"""What the benchmarks of tables share: their ids, a step that does nothing else, and TorchRec."""

import importlib.util
import itertools
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchdist as td

SAMPLES, RATE, EPS = 2048, 0.01, 1e-8
# Keeps malloc from returning memory between steps, which helps TorchRec a good deal. Both sides get it.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}


def install_torchrec() -> None:
    if importlib.util.find_spec("torchrec"):
        return
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    subprocess.run(
        [*pip, "tensordict", "torchmetrics==1.0.3", "tqdm", "pyre-extensions", "iopath"], check=True
    )
    # Without --no-deps it would bring the CUDA build of fbgemm.
    subprocess.run([*pip, "--no-deps", "torchrec==1.8.0", "fbgemm-gpu-cpu==1.8.0"], check=True)


def draw_ids(draw: np.random.Generator, rows: int, count: int, spread: str) -> Tensor:
    ids = draw.integers(rows, size=count) if spread == "uniform" else (draw.zipf(1.05, count) - 1) % rows
    return torch.from_numpy(ids)


class Seed(torch.autograd.Function):
    """A loss that costs nothing, and has the given gradients."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


def our_step(
    strategy: td.Strategy,
    tables: td.EmbeddingCollection,
    optimizer: torch.optim.Optimizer,
    batches: Sequence[Sequence[Tensor]],
    gradients: list[Tensor],
) -> Callable[[], None]:
    """A batch has each table's ids, in bags of one length."""
    offsets = torch.arange(
        0, len(batches[0][0]), len(batches[0][0]) // len(gradients[0]), device=strategy.device
    )
    features = itertools.cycle(
        [{name: (ids, offsets) for name, ids in zip(tables, each, strict=True)} for each in batches]
    )

    def step() -> None:
        optimizer.zero_grad()
        strategy.backward(Seed.apply(gradients, *tables(next(features)).values()), reduction="sum")
        optimizer.step()

    return step


def torchrec_tables(rows: dict[str, int], width: int) -> Any:
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward

    configs = [
        torchrec.EmbeddingBagConfig(
            name=name, embedding_dim=width, num_embeddings=count, feature_names=[name]
        )
        for name, count in rows.items()
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, tables.parameters(), {"lr": RATE, "eps": EPS})
    return tables
