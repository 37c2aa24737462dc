"""How many collective calls a steady step makes. Each is a wait for the slowest rank."""

import contextlib

import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.gpu.marks import NCCL, gpus


def calls_in_a_step(strategy, kind):
    norm = nn.BatchNorm1d(4) if kind == "batch norm" else nn.Identity()
    first = td.ShardedEmbedding(8, 4) if kind == "table" else nn.Embedding(8, 4)
    model = nn.Sequential(first, norm, nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    strategy.prepare(
        model, optimizer, shard_update=kind == "shard_update", precision={"fp16": "fp16"}.get(kind)
    )
    driver, counts = strategy._mesh.step._driver, []
    for ids in strategy.distribute(torch.utils.data.DataLoader(torch.arange(16) % 8, 4)):
        optimizer.zero_grad()
        with strategy.no_sync() if kind == "no_sync" else contextlib.nullcontext():
            loss = (
                nn.functional.cross_entropy(model(ids), ids % 2)
                if kind == "cross entropy"
                else model(ids).mean()
            )
            strategy.backward(loss, count=2 if kind == "count" else None)
        strategy.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        counts.append(driver.completed)
    return counts[-1] - counts[-2]


# One is the loader's, and one ends the backward pass.
CALLS = {
    "plain": 2,
    "cross entropy": 2,
    "no_sync": 2,
    "fp16": 2,
    "count": 3,
    "shard_update": 3,
    "batch norm": 4,
    "table": 6,
}


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("kind", CALLS)
def test_calls_in_a_step(kind, transport):
    assert pool.run(calls_in_a_step, kind, transport=transport, device="cpu") == [CALLS[kind]] * 2


@pytest.mark.parametrize("setup", [{"device": "cpu"}, pytest.param(NCCL, marks=gpus(2))], ids=str)
@pytest.mark.parametrize("gives_count", [False, True])
def test_the_loss_that_backward_had_is_reduced_by_its_tokens(setup, gives_count):
    def work(strategy):
        torch.manual_seed(0)
        model, x = strategy.prepare(torch.nn.Linear(3, 4)), torch.randn(5, 3)
        even, uneven = torch.tensor([0, 1, 2, 3, 0]), torch.tensor([0, -100, -100, 3, 1])
        batches, pairs = [(x, y) for y in (even, even, uneven, uneven)], []
        for (part, labels), (_, y) in zip(strategy.distribute(batches), batches, strict=True):
            model.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(part), labels)
            strategy.backward(loss, count=(labels >= 0).sum() if gives_count else None)
            whole = torch.nn.functional.cross_entropy(model(x.to(strategy.device)), y.to(strategy.device))
            pairs += [(strategy.reduce(each).item(), whole.item()) for each in (loss, loss.detach())]
        return pairs

    for pairs in pool.run(work, **setup):
        assert all(found == pytest.approx(wanted, rel=1e-6) for found, wanted in pairs)
