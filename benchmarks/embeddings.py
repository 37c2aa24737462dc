"""Sharded tables beside TorchRec, and how a step and a rank's memory depend on a table's size."""

import itertools
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import torchdist as td
from benchmarks.harness import Row, interleave, megabytes, show, show_ratios

ROWS = [round(rows) for rows in np.geomspace(1e3, 1e6, 26)]
NAMES = [f"table{number}" for number in range(len(ROWS))]
WIDTH, SAMPLES, RATE, EPS = 64, 2048, 0.01, 1e-8
WORKLOADS = [("Zipf", 1), ("uniform", 1), ("Zipf", 10), ("uniform", 10)]
# Keeps malloc from returning memory between steps, which helps TorchRec a good deal. Both sides get it.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
MAX_DIFFERENCE = 1e-4


def _install_torchrec() -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    # Without --no-deps it would bring the CUDA build of fbgemm.
    subprocess.run([*pip, "--no-deps", "torchrec==1.8.0", "fbgemm-gpu-cpu==1.8.0"], check=True)
    subprocess.run(
        [*pip, "tensordict", "torchmetrics==1.0.3", "tqdm", "pyre-extensions", "iopath"], check=True
    )


def _ids(draw: np.random.Generator, rows: int, count: int, spread: str) -> Tensor:
    ids = draw.integers(rows, size=count) if spread == "uniform" else (draw.zipf(1.05, count) - 1) % rows
    return torch.from_numpy(ids)


def _torchrec(strategy: td.Strategy, mode: str) -> Any:
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
    from torchrec.distributed.types import ShardingPlan

    configs = [
        torchrec.EmbeddingBagConfig(name=name, embedding_dim=WIDTH, num_embeddings=rows, feature_names=[name])
        for name, rows in zip(NAMES, ROWS, strict=True)
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, tables.parameters(), {"lr": RATE, "eps": EPS})
    sharder, size = EmbeddingBagCollectionSharder(), strategy.world_size
    if mode == "auto":
        constraints = {name: ParameterConstraints(sharding_types=["table_wise"]) for name in NAMES}
        planner = EmbeddingShardingPlanner(Topology(size, "cpu"), SAMPLES, constraints=constraints)
        plan = planner.collective_plan(tables, [sharder], torch.distributed.group.WORLD)
    else:
        by_rows = {name: sharding_plan.row_wise() for name in NAMES}
        options = {"sharder": sharder, "local_size": size, "world_size": size, "device_type": "cpu"}
        plan = ShardingPlan({"": sharding_plan.construct_module_sharding_plan(tables, by_rows, **options)})
    return torchrec.distributed.DistributedModelParallel(
        tables, device=strategy.device, plan=plan, sharders=[sharder]
    )


def _pieces(peer: Any, name: str) -> list[tuple[slice, Tensor]]:
    """TorchRec's rows of a table on this rank."""
    shards = peer.state_dict()[f"embedding_bags.{name}.weight"].local_shards()
    starts = [shard.metadata.shard_offsets[0] for shard in shards]
    return [
        (slice(start, start + len(shard.tensor)), shard.tensor)
        for start, shard in zip(starts, shards, strict=True)
    ]


def _race(strategy: td.Strategy, mode: str, target: float) -> list[Row]:
    from torchrec import KeyedJaggedTensor

    torch.manual_seed(0)
    tables = {
        name: td.ShardedEmbeddingBag(rows, WIDTH, pooling="sum", mode=mode)
        for name, rows in zip(NAMES, ROWS, strict=True)
    }
    ours = td.EmbeddingCollection(tables)
    ours, optimizer = strategy.prepare(ours, td.optim.RowwiseAdagrad(ours.parameters(), RATE, eps=EPS))
    peer, first = _torchrec(strategy, mode), tables[NAMES[0]].full_weight()
    for name, table in tables.items():
        whole = table.full_weight()
        for rows, piece in _pieces(peer, name):
            piece.detach().copy_(whole[rows])
    # Each side gets the gradient of its output in the form that it gives the output.
    gradients = list(torch.randn(len(NAMES), SAMPLES, WIDTH))
    nothing = KeyedJaggedTensor(
        NAMES, torch.zeros(len(NAMES), dtype=torch.int64), lengths=torch.ones(len(NAMES), dtype=torch.int64)
    )
    with torch.no_grad():
        order = peer(nothing).wait().keys()  # its columns follow its plan
    joined = torch.cat([gradients[NAMES.index(name)] for name in order], 1)
    halved = [gradient / strategy.world_size for gradient in gradients]
    draw, results = np.random.default_rng(strategy.rank), []
    for spread, per_bag in WORKLOADS:
        batches = [[_ids(draw, rows, SAMPLES * per_bag, spread) for rows in ROWS] for _ in range(8)]
        offsets, lengths = torch.arange(SAMPLES) * per_bag, torch.full((SAMPLES * len(NAMES),), per_bag)
        our_batches = itertools.cycle(
            [{name: (ids, offsets) for name, ids in zip(NAMES, batch, strict=True)} for batch in batches]
        )
        peers_batches = itertools.cycle([torch.cat(batch) for batch in batches])

        def our_step(batches: Any = our_batches) -> None:
            optimizer.zero_grad()
            strategy.backward(_Seed.apply(halved, *ours(next(batches)).values()), reduction="sum")
            optimizer.step()

        def peers_step(batches: Any = peers_batches, lengths: Tensor = lengths) -> None:
            output = peer(KeyedJaggedTensor(NAMES, next(batches), lengths=lengths)).wait()
            _Seed.apply([joined], output.values()).backward()

        times = interleave({"ours": our_step, "peer": peers_step}, 9, 4, strategy.barrier)
        results.append(Row(f"{mode}, {spread}, {per_bag} ids", times["ours"], times["peer"], target))
    difference = 0.0
    for name, table in tables.items():
        whole = table.full_weight()
        difference = max(
            [difference, *(float((piece - whole[rows]).abs().max()) for rows, piece in _pieces(peer, name))]
        )
    difference, moved = (
        strategy.reduce(difference, "max"),
        (tables[NAMES[0]].full_weight() - first).abs().max(),
    )
    assert difference < MAX_DIFFERENCE < moved / 100, (
        f"the weights differ by {difference}, and moved by {moved}"
    )
    results[-1].note = f"weights within {difference:.0e}"
    return results


class _Seed(torch.autograd.Function):
    """A loss that costs nothing, and has the given gradients."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


def _one_table(strategy: td.Strategy, rows: int) -> Callable[[], None]:
    table = td.ShardedEmbeddingBag(rows, WIDTH, pooling="sum")
    table, optimizer = strategy.prepare(table, td.optim.RowwiseAdagrad(table.parameters(), RATE))

    def step() -> None:
        optimizer.zero_grad()
        strategy.backward(table(torch.randint(rows, (SAMPLES, 10))).square().mean())
        optimizer.step()

    return step


def _sizes(strategy: td.Strategy) -> list[str]:
    rows = 6 * 10**9 // (4 * WIDTH)
    large = _one_table(strategy, rows)
    for _ in range(50):
        large()
    peak = strategy.reduce(megabytes("VmHWM"), "max") * 2**20 / 1e9
    times = interleave({"large": large, "small": _one_table(strategy, rows // 10)}, 15, 20, strategy.barrier)
    ratio = np.median(np.divide(times["large"], times["small"]))
    return [f"{peak:.2f} GB", *(f"{np.median(times[key]) * 1e3:.1f} ms" for key in times), f"{ratio:.2f}"]


def main() -> None:
    _install_torchrec()
    for mode, plan, target in (("auto", "table-wise", 1.2), ("distributed", "row-wise", 1.3)):
        with mock.patch.dict(os.environ, MALLOC):
            rows = td.launch(_race, mode, target, device="cpu")[0]
        mean = np.exp(np.mean([np.log(np.median(row.ratios)) for row in rows]))
        show_ratios(f"26 tables, 2 ranks: geometric mean {mean:.2f}", f"TorchRec, {plan}", rows)
    columns = ["a rank's peak resident memory", "step", "step with a tenth of the rows", "ratio"]
    show("One 6 GB table on 2 ranks", columns, [td.launch(_sizes, device="cpu")[0]])
