"""Tables on one real GPU, beside `nn.EmbeddingBag` and, if it is installed, FBGEMM's fused tables."""

import importlib.util
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

import torchdist as td
from benchmarks.harness import Row, interleave
from benchmarks.table_steps import RATE, Seed, draw_ids, our_step

Step = Callable[[], None]
Batches = list[list[Tensor]]


def _stock(rows: int, batches: Batches, gradients: list[Tensor], offsets: Tensor) -> Step:
    width, upcoming = gradients[0].shape[1], itertools.cycle(batches)
    tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum", sparse=True) for _ in gradients).cuda()
    optimizer = torch.optim.SGD(tables.parameters(), RATE)

    def step() -> None:
        optimizer.zero_grad()
        outputs = [table(ids, offsets) for table, ids in zip(tables, next(upcoming), strict=True)]
        Seed.apply(gradients, *outputs).backward()
        optimizer.step()

    return step


def _fbgemm(rows: int, batches: Batches, gradients: list[Tensor], offsets: Tensor) -> Step:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fused

    table = (rows, gradients[0].shape[1], fused.EmbeddingLocation.DEVICE, fused.ComputeDevice.CUDA)
    tables = fused.SplitTableBatchedEmbeddingBagsCodegen([table] * len(gradients), learning_rate=RATE)
    upcoming, joined = itertools.cycle([torch.cat(batch) for batch in batches]), torch.cat(gradients, 1)
    per_bag = len(batches[0][0]) // len(offsets)
    edges = torch.arange(len(offsets) * len(gradients) + 1, device="cuda") * per_bag
    return lambda: Seed.apply([joined], tables(next(upcoming), edges)).backward()


def _waited(step: Step, count: int) -> Step:
    def run() -> None:
        for _ in range(count):
            step()
        torch.cuda.synchronize()

    return run


def compare(strategy: td.Strategy, is_toy: bool) -> list[Row]:
    """With SGD, which all of them have."""
    count, rows, width, samples, rounds, steps = (
        (2, 50, 8, 4, 1, 2) if is_toy else (26, 10**6, 64, 8192, 11, 10)
    )
    peers = {"nn.EmbeddingBag": _stock} | (
        {"FBGEMM": _fbgemm} if importlib.util.find_spec("fbgemm_gpu") else {}
    )
    draw, results = np.random.default_rng(0), []
    gradients = list(torch.randn(count, samples, width, device="cuda"))
    for size, per_bag in itertools.product((rows, None), (1, 10)):
        batches = [
            [draw_ids(draw, rows, samples * per_bag, "Zipf").cuda() for _ in gradients] for _ in range(steps)
        ]
        offsets = torch.arange(samples, device="cuda") * per_bag
        tables = td.EmbeddingCollection(
            {f"table{number}": td.ShardedEmbeddingBag(size, width, pooling="sum") for number in range(count)}
        )
        prepared = strategy.prepare(tables, td.optim.SGD(tables.parameters(), RATE))
        contenders = {"ours": our_step(strategy, *prepared, batches, gradients)}
        contenders |= {name: make(rows, batches, gradients, offsets) for name, make in peers.items()}
        times = interleave({name: _waited(step, steps) for name, step in contenders.items()}, rounds, 1)
        times = {name: [each / steps for each in laps] for name, laps in times.items()}
        case = f"{count} {'fixed' if size else 'growing'} tables, {per_bag} ids"
        results += [Row(f"{case}, {name}", times["ours"], times[name]) for name in peers]
    return results
