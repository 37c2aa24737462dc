"""Sharded tables beside TorchRec, and how a step and a rank's memory depend on a table's size."""

import itertools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import torchdist as td
from benchmarks.harness import Row, interleave, megabytes, show, show_ratios
from benchmarks.table_steps import (
    EPS,
    MALLOC,
    RATE,
    SAMPLES,
    Seed,
    draw_ids,
    install_torchrec,
    our_step,
    torchrec_tables,
)

# Tables, width, and ids in a bag. Each pair of values comes once.
SHAPES = [
    (tables, width, (1, 8, 30)[(row + column) % 3])
    for row, tables in enumerate((8, 26, 60))
    for column, width in enumerate((16, 64, 128))
]
MAX_DIFFERENCE = 1e-4


def _torchrec(strategy: td.Strategy, mode: str, rows: dict[str, int], width: int) -> Any:
    import torchrec
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
    from torchrec.distributed.types import ShardingPlan

    tables, sharder, size = torchrec_tables(rows, width), EmbeddingBagCollectionSharder(), strategy.world_size
    if mode == "auto":
        constraints = {name: ParameterConstraints(sharding_types=["table_wise"]) for name in rows}
        planner = EmbeddingShardingPlanner(Topology(size, "cpu"), SAMPLES, constraints=constraints)
        plan = planner.collective_plan(tables, [sharder], torch.distributed.group.WORLD)
    else:
        by_rows = {name: sharding_plan.row_wise() for name in rows}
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


def _race(strategy: td.Strategy, mode: str, count: int, width: int, per_bag: int) -> list[Row]:
    from torchrec import KeyedJaggedTensor

    torch.manual_seed(0)
    rows = {f"table{number}": round(each) for number, each in enumerate(np.geomspace(1e3, 1e6, count))}
    names, options = list(rows), {"pooling": "sum", "mode": mode, "initializer": lambda shard: shard.fill_(1)}
    ours = td.EmbeddingCollection(
        {name: td.ShardedEmbeddingBag(each, width, **options) for name, each in rows.items()}
    )
    ours, optimizer = strategy.prepare(ours, td.optim.RowwiseAdagrad(ours.parameters(), RATE, eps=EPS))
    peer = _torchrec(strategy, mode, rows, width)
    for _, piece in (each for name in names for each in _pieces(peer, name)):
        piece.detach().fill_(1)
    # Each side gets the gradient of its output in the form that it gives the output.
    gradients, ones = list(torch.randn(count, SAMPLES, width)), torch.ones(count, dtype=torch.int64)
    with torch.no_grad():
        order = (
            peer(KeyedJaggedTensor(names, ones, lengths=ones)).wait().keys()
        )  # its columns follow its plan
    joined = torch.cat([gradients[names.index(name)] for name in order], 1)
    halved = [gradient / strategy.world_size for gradient in gradients]
    draw, lengths, results = np.random.default_rng(strategy.rank), torch.full((SAMPLES * count,), per_bag), []
    for spread in ("Zipf", "uniform"):
        batches = [
            [draw_ids(draw, each, SAMPLES * per_bag, spread) for each in rows.values()] for _ in range(6)
        ]
        peers_batches = itertools.cycle([torch.cat(batch) for batch in batches])

        def peers_step(batches: Any = peers_batches) -> None:
            output = peer(KeyedJaggedTensor(names, next(batches), lengths=lengths)).wait()
            Seed.apply([joined], output.values()).backward()

        steps = {"ours": our_step(strategy, ours, optimizer, batches, halved), "peer": peers_step}
        times = interleave(steps, 7, max(2, 200 // (count * per_bag)), strategy.barrier)
        results.append(Row(f"{count} x {width}, {per_bag} ids, {spread}", times["ours"], times["peer"], 1.3))
    difference = moved = 0.0
    for name in names[:: count // 4]:
        whole = ours[name].full_weight()
        moved = max(moved, float((whole - 1).abs().max()))
        difference = max(
            [difference, *(float((piece - whole[at]).abs().max()) for at, piece in _pieces(peer, name))]
        )
    difference = strategy.reduce(difference, "max")
    assert difference < MAX_DIFFERENCE < moved / 100, (
        f"the weights differ by {difference}, and moved by {moved}"
    )
    results[-1].note = f"weights within {difference:.0e}"
    return results


def _one_table(strategy: td.Strategy, rows: int) -> Callable[[], None]:
    table = td.ShardedEmbeddingBag(rows, 64, pooling="sum")
    table, optimizer = strategy.prepare(table, td.optim.RowwiseAdagrad(table.parameters(), RATE))

    def step() -> None:
        optimizer.zero_grad()
        strategy.backward(table(torch.randint(rows, (SAMPLES, 10))).square().mean())
        optimizer.step()

    return step


def _sizes(strategy: td.Strategy) -> list[str]:
    rows = 6 * 10**9 // (4 * 64)
    large = _one_table(strategy, rows)
    for _ in range(50):
        large()
    peak = strategy.reduce(megabytes("VmHWM"), "max") * 2**20 / 1e9
    times = interleave({"large": large, "small": _one_table(strategy, rows // 10)}, 15, 20, strategy.barrier)
    ratio = np.median(np.divide(times["large"], times["small"]))
    return [f"{peak:.2f} GB", *(f"{np.median(times[key]) * 1e3:.1f} ms" for key in times), f"{ratio:.2f}"]


def main() -> None:
    install_torchrec()
    for mode, plan, shapes in (("auto", "table-wise", SHAPES), ("distributed", "row-wise", SHAPES[1:6:2])):
        with mock.patch.dict(os.environ, MALLOC):
            rows = [row for shape in shapes for row in td.launch(_race, mode, *shape, device="cpu")[0]]
        mean = np.exp(np.mean([np.log(np.median(row.ratios)) for row in rows]))
        show_ratios(f"mode={mode!r}, 2 ranks: geometric mean {mean:.2f}", f"TorchRec, {plan}", rows)
    columns = ["a rank's peak resident memory", "step", "step with a tenth of the rows", "ratio"]
    show("One 6 GB table on 2 ranks", columns, [td.launch(_sizes, device="cpu")[0]])
