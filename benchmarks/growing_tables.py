"""Tables that grow: beside fixed ones and TorchRec's managed collisions; and their memory."""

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
    MALLOC,
    RATE,
    SAMPLES,
    Seed,
    draw_ids,
    install_torchrec,
    our_step,
    torchrec_tables,
)

TABLES, WIDTH, ROWS = 8, 64, 250_000
NAMES = [f"table{number}" for number in range(TABLES)]
ODD = 0x2545F4914F6CDD1D  # spreads row numbers over all 64 bits

Batches = list[list[Tensor]]


def _raw(ids: Tensor) -> Tensor:
    return (ids * ODD) & (1 << 62) - 1  # TorchRec takes no negative id


def _prepared(strategy: td.Strategy, tables: dict[str, Any]) -> tuple[Any, torch.optim.Optimizer]:
    collection = td.EmbeddingCollection(tables)
    return strategy.prepare(collection, td.optim.RowwiseAdagrad(collection.parameters(), RATE))


def _learn(strategy: td.Strategy, tables: Any, optimizer: torch.optim.Optimizer, keys: Tensor) -> None:
    optimizer.zero_grad()
    outputs = tables(dict.fromkeys(tables, keys[:, None]))
    strategy.backward(sum(each.sum() for each in outputs.values()))
    optimizer.step()


def _filled(
    strategy: td.Strategy, names: list[str], rows: int, width: int
) -> tuple[Any, torch.optim.Optimizer]:
    """Growing tables that have the raw ids of that many rows."""
    prepared = _prepared(
        strategy, {name: td.ShardedEmbeddingBag(None, width, pooling="sum") for name in names}
    )
    for start in range(0, rows, 50_000):
        _learn(
            strategy,
            *prepared,
            _raw(torch.arange(start + strategy.rank, start + 50_000, strategy.world_size)),
        )
    return prepared


def _managed_collisions(
    strategy: td.Strategy, rows: int, batches: Batches, gradients: list[Tensor]
) -> Callable[[], None]:
    import torchrec
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.modules import mc_modules
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

    tables, size = torchrec_tables(dict.fromkeys(NAMES, rows), WIDTH), strategy.world_size
    options = {"eviction_policy": mc_modules.LRU_EvictionPolicy(), "eviction_interval": 10}
    maps = {
        name: mc_modules.MCHManagedCollisionModule(
            rows, torch.device("meta"), input_hash_size=1 << 62, **options
        )
        for name in NAMES
    }
    model = ManagedCollisionEmbeddingBagCollection(
        tables, mc_modules.ManagedCollisionCollection(maps, tables.embedding_bag_configs())
    )
    sharder = ManagedCollisionEmbeddingBagCollectionSharder()
    plan = sharding_plan.construct_module_sharding_plan(
        model, {name: sharding_plan.row_wise() for name in NAMES}, sharder, size, size, "cpu"
    )
    peer = torchrec.distributed.DistributedModelParallel(
        model, device=strategy.device, plan=ShardingPlan({"": plan}), sharders=[sharder]
    )
    # Clearing an evicted row has no CPU kernel, so the peer is spared that work.
    peer.module._evict = lambda *_: None
    ids, joined = itertools.cycle([torch.cat(batch) for batch in batches]), torch.cat(gradients, 1)
    lengths = torch.full((SAMPLES * TABLES,), len(batches[0][0]) // SAMPLES)

    def step() -> None:
        output = peer(torchrec.KeyedJaggedTensor(NAMES, next(ids), lengths=lengths))[0].wait()
        Seed.apply([joined], output.values()).backward()

    return step


def _race(strategy: td.Strategy) -> tuple[list[Row], list[Row]]:
    fixed = _prepared(strategy, {name: td.ShardedEmbeddingBag(ROWS, WIDTH, pooling="sum") for name in NAMES})
    growing, draw = _filled(strategy, NAMES, ROWS, WIDTH), np.random.default_rng(strategy.rank)
    gradients, beside_fixed, beside_managed = list(torch.randn(TABLES, SAMPLES, WIDTH)), [], []
    for per_bag, spread in itertools.product((1, 10), ("Zipf", "uniform")):
        batches = [[draw_ids(draw, ROWS, SAMPLES * per_bag, spread) for _ in NAMES] for _ in range(10)]
        raw, case = [list(map(_raw, batch)) for batch in batches], f"{per_bag} ids, {spread}"
        ours = our_step(strategy, *growing, raw, gradients)
        steps = {"ours": ours, "peer": our_step(strategy, *fixed, batches, gradients)}
        beside_fixed.append(Row(case, *interleave(steps, 11, 10, strategy.barrier).values(), 0.8))
        steps = {"ours": ours, "peer": _managed_collisions(strategy, ROWS, raw, gradients)}
        beside_managed.append(Row(case, *interleave(steps, 3, 10, strategy.barrier).values(), 5))
    for per_bag in (1, 10):  # no batch comes twice, so new keys keep arriving
        raw = [[_raw(draw_ids(draw, 1 << 40, SAMPLES * per_bag, "Zipf")) for _ in NAMES] for _ in range(60)]
        options = {"pooling": "sum", "max_rows": 4 * ROWS}
        empty = _prepared(strategy, {name: td.ShardedEmbeddingBag(None, WIDTH, **options) for name in NAMES})
        steps = {
            "ours": our_step(strategy, *empty, raw, gradients),
            "peer": _managed_collisions(strategy, 4 * ROWS, raw, gradients),
        }
        case = f"{per_bag} ids, Zipf, new keys, {4 * ROWS:,} rows"
        beside_managed.append(Row(case, *interleave(steps, 5, 10, strategy.barrier).values(), 5))
    return beside_fixed, beside_managed


def _sizes(strategy: td.Strategy) -> list[str]:
    """The first table comes first, so that what a step allocates is not counted."""
    keys, width, draw, steps = 10_000_000, 16, np.random.default_rng(strategy.rank), {}
    small = _filled(strategy, NAMES[:1], keys // 10, width)
    before = megabytes("VmRSS")
    large = _filled(strategy, NAMES[:1], keys, width)
    overhead = strategy.reduce(megabytes("VmRSS") - before, "sum") * 2**20 / keys - 4 * (width + 1)
    for rows, prepared in ((keys, large), (keys // 10, small)):
        batches = [[_raw(draw_ids(draw, rows, SAMPLES * 10, "uniform"))] for _ in range(200)]
        steps[str(rows)] = our_step(strategy, *prepared, batches, [torch.randn(SAMPLES, width)])
    times = list(interleave(steps, 11, 50, strategy.barrier).values())
    return [
        f"{overhead:.1f}",
        *(f"{np.median(each) * 1e3:.2f} ms" for each in times),
        f"{np.median(np.divide(*times)):.2f}",
    ]


def _churn(strategy: td.Strategy) -> list[str]:
    """Each step brings 64 keys for the first time, and 64 for the second, which admits them."""
    prepared = _prepared(strategy, {"table": td.ShardedEmbeddingBag(None, 16, max_rows=100_000, min_count=2)})
    resident = []
    for step in range(1, 100_001):
        _learn(strategy, *prepared, _raw(torch.arange(64 * step, 64 * step + 128)))
        if step in (10_000, 50_000, 100_000):
            resident.append(f"{megabytes('VmRSS'):.1f} MB")
    return resident


def _bandwidth(strategy: td.Strategy) -> list[str]:
    """A step reads each row twice and writes it once. Nothing can do that faster than a plain copy of it."""
    rows, width, ids = 4_000_000, 128, SAMPLES * 30
    prepared = _prepared(strategy, {"table": td.ShardedEmbeddingBag(rows, width, pooling="sum")})
    draw = np.random.default_rng(strategy.rank)
    batches = [[draw_ids(draw, rows, ids, "uniform")] for _ in range(20)]
    pieces = itertools.cycle(torch.ones(20, ids * width))
    steps = {
        "step": our_step(strategy, *prepared, batches, [torch.randn(SAMPLES, width)]),
        "stream": lambda: (next(pieces).sum(), next(pieces).add_(1)),
    }
    for _ in batches:  # its state takes memory at the first touch
        steps["step"]()
    times = list(interleave(steps, 11, 10, strategy.barrier).values())
    return [
        *(f"{np.median(each) * 1e3:.1f} ms" for each in times),
        f"{np.median(np.divide(*times[::-1])):.2f}",
    ]


def main() -> None:
    install_torchrec()
    with mock.patch.dict(os.environ, MALLOC):
        fixed, managed = td.launch(_race, device="cpu")[0]
    show_ratios(f"{TABLES} growing tables of {ROWS:,} x {WIDTH}, 2 ranks", "fixed tables", fixed)
    show_ratios("The same", "TorchRec, managed collisions", managed)
    columns = ["bytes a key beyond its row and state", "step", "step with a tenth of the keys", "ratio"]
    show("10 million keys on 2 ranks", columns, [td.launch(_sizes, device="cpu")[0]])
    columns = ["step", "streaming its rows' bytes", "share of that limit"]
    show("A fixed table of 4,000,000 x 128, 30 ids", columns, [td.launch(_bandwidth, device="cpu")[0]])
    columns = [f"after {steps:,} steps" for steps in (10_000, 50_000, 100_000)]
    show("Resident memory under eviction", columns, td.launch(_churn, replicas=1, device="cpu"))
