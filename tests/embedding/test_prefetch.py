"""Routing a later batch's ids while this step computes."""

import pytest
import torch
from torch import nn

import torchdist as td
from tests import pool
from tests.gpu.marks import TWO_RANKS


def train(strategy, prefetches):
    torch.manual_seed(0)
    strategy.global_step.assign(0)
    tables = td.EmbeddingCollection(
        {
            "users": td.ShardedEmbedding(None, 8, max_rows=40),
            "tags": td.ShardedEmbeddingBag(50, 8, dtype=torch.float64),
        }
    )
    head = nn.Sequential(nn.Linear(8, 2000), nn.Linear(2000, 600))  # large enough to be summed in backward
    model = nn.ModuleList([tables, head])
    model, optimizer = strategy.prepare(model, td.optim.Adam(model.parameters(), 0.01))
    draw = torch.Generator().manual_seed(strategy.rank)
    batch = {
        "users": torch.empty(9, dtype=torch.int64, device=strategy.device),
        "tags": torch.empty(9, 3, dtype=torch.int64),
    }

    def fetch():
        for ids in batch.values():  # the tensors are reused, as a loader's pinned ones may be
            ids.copy_(torch.randint(50, ids.shape, generator=draw))
        return tables.prefetch(batch) if prefetches else {name: ids.clone() for name, ids in batch.items()}

    upcoming = fetch()
    for _ in range(6):
        current, upcoming = upcoming, fetch()
        found = tables(current)
        optimizer.zero_grad()
        strategy.backward(head(found["users"] + found["tags"].float()).square().mean())
        optimizer.step()
    return {name: value.cpu() for name, value in strategy.state_dict(model).items()}


@pytest.mark.parametrize("setup", [{"transport": "shm"}, {"transport": "gloo"}, *TWO_RANKS], ids=str)
def test_it_changes_no_bit_of_the_result(setup):
    for found, expected in pool.run(
        lambda strategy: (train(strategy, True), train(strategy, False)), **setup
    ):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_it_does_not_wait_for_the_other_ranks():
    def work(strategy):
        tables, others = (
            td.EmbeddingCollection({"a": td.ShardedEmbedding(9, 2)}),
            td.Group("others", 2, strategy.rank),
        )
        expected, features = tables["a"].full_weight(), {"a": torch.arange(9)}
        if strategy.rank:
            others.barrier()
        upcoming = tables.prefetch(features)
        if not strategy.rank:
            others.barrier()
        assert dict(upcoming) == features and torch.equal(tables(upcoming)["a"], expected)

    pool.run(work)


@pytest.mark.parametrize("setup", [{}, *TWO_RANKS], ids=str)
def test_bad_ids_raise_on_every_rank_when_they_are_used(setup):
    def work(strategy):
        tables = td.EmbeddingCollection({"a": td.ShardedEmbeddingBag(9, 2)})
        ids, offsets = torch.arange(4, device=strategy.device), torch.arange(2, device=strategy.device)
        for bad, error in [
            ((ids + 7, offsets), IndexError),
            ((ids / 2, offsets), TypeError),
            ((ids, offsets * 9), ValueError),
        ]:
            upcoming = tables.prefetch({"a": bad if strategy.rank else (ids, offsets)})
            tables({"a": (ids, offsets)})
            with pytest.raises(error, match="Table 'a' on rank 1"):
                tables(upcoming)

    pool.run(work, **setup)
